"""Triton where it works, and a quiet or once-warned retreat where it does not."""

import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Final

import torch

PLAIN_TORCH_VARIABLE: Final = "DDP_METRICS_PLAIN_TORCH"


class LazyKernel:
    """A launcher that is imported at its first use, and retired at its first failure."""

    device_type = "cuda"
    _has_warned = False

    def __init__(self, module: str, function: str) -> None:
        self._path = f"{__package__}.{module}", function
        self._launch: Any = None
        self._usable: bool | None = None

    def launch(self, device: torch.device, *args: object) -> bool:
        """Run the kernel. False means that nothing was written, and the caller must use plain torch."""
        if self._usable is None:
            self._usable = os.environ.get(PLAIN_TORCH_VARIABLE, "0") in ("", "0") and find_spec("triton") is not None
        if not self._usable or device.type != self.device_type:
            return False
        try:
            if self._launch is None:
                self._launch = getattr(import_module(self._path[0]), self._path[1])
            # Triton launches on the current device, wherever the tensors are.
            if device.index is None or device.index == torch.cuda.current_device():
                self._launch(*args)
            else:
                with torch.cuda.device(device):
                    self._launch(*args)
        except Exception as error:
            self._usable = False
            self._warn_once(error)
            return False
        return True

    @classmethod
    def _warn_once(cls, error: Exception) -> None:
        if not cls._has_warned:
            cls._has_warned = True
            warnings.warn(
                "ddp_metrics could not run a Triton kernel and uses plain torch, which gives the same results more "
                f"slowly. Set {PLAIN_TORCH_VARIABLE}=1 to skip the attempt. Cause: {type(error).__name__}: {error}",
                RuntimeWarning,
                stacklevel=1,
            )
