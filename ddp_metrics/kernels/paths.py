"""Which path a device's work takes: the CPU's own, a Triton kernel, or plain torch."""

import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Final

import torch

PLAIN_TORCH_VARIABLE: Final = "DDP_METRICS_PLAIN_TORCH"
KERNELS: Final = "Triton kernels"

# The device type that the kernels run on, and whether the CPU has a path of its own.
kernel_device_type = "cuda"
has_cpu_path = True


def treat_cpu_as_accelerator() -> None:
    """Send CPU tensors down a GPU's path, for Triton's interpreter or a stub driver. Call it first."""
    global kernel_device_type, has_cpu_path
    kernel_device_type, has_cpu_path = "cpu", False


class BuildError(Exception):
    """A kernel cannot be built here, or has failed its check. No state was changed."""


class OldCardError(BuildError):
    """The card lacks an instruction that the kernels need. The user can do nothing about that, and is not warned."""


class DeclinedError(Exception):
    """Plain torch must do this one update. No state was changed."""


class LazyKernel:
    """A module of kernels that is imported at its first use, and retired if one cannot be built or is wrong."""

    _has_warned = False

    def __init__(self, module: str) -> None:
        self._name = f"{__package__}.{module}"
        self.module: Any = None
        self._is_tried = False

    def on(self, device: torch.device) -> Any:
        """The module, or None where plain torch must do the work."""
        if device.type != kernel_device_type:
            return None
        if not self._is_tried:
            self._is_tried = True
            if os.environ.get(PLAIN_TORCH_VARIABLE, "0") in ("", "0") and find_spec("triton") is not None:
                try:
                    self.module = import_module(self._name)
                except Exception as error:
                    self._retire(error)
        return self.module

    def launch(self, function: str, *arguments: object) -> bool:
        """Call a function of the module that `on` gave. False means that plain torch must do the work after all."""
        if self.module is None:
            return False
        try:
            getattr(self.module, function)(*arguments)
        except DeclinedError:
            return False
        except BuildError as error:
            self._retire(error.__cause__ or error)
            return False
        return True

    def _retire(self, cause: BaseException) -> None:
        self.module = None
        if not LazyKernel._has_warned and not isinstance(cause, OldCardError):
            LazyKernel._has_warned = True
            warnings.warn(
                "ddp_metrics cannot use a Triton kernel here and uses plain torch, which gives the right results more "
                f"slowly. Set {PLAIN_TORCH_VARIABLE}=1 to skip the attempt. Cause: {type(cause).__name__}: {cause}",
                RuntimeWarning,
                stacklevel=1,
            )


ACCUMULATE: Final = LazyKernel("triton_accumulate")
SEGMENTS: Final = LazyKernel("triton_segments")
LOGITS: Final = LazyKernel("triton_logits")
MODULES: Final = (ACCUMULATE, SEGMENTS, LOGITS)


def describe_path(device: torch.device) -> str:
    """What runs the updates on `device`, as far as the kernels have been tried."""
    if device.type == "cpu" and has_cpu_path:
        return "the CPU path"
    return KERNELS if all(module.on(device) for module in MODULES) else "plain torch"
