"""Launches a compiled Triton kernel directly. The ordinary launch spends most of its time working out which to take."""

import inspect
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, Final

import torch
import triton
from torch import Tensor
from triton.runtime import JITFunction, driver

from ddp_metrics.kernels.devices import is_capturing
from ddp_metrics.kernels.paths import BuildError

# The direct launch calls Triton's launcher as its `JITFunction.run` does. These versions are tested to agree.
DIRECT_VERSIONS: Final = ("3.6", "3.7", "3.8", "3.9")
IS_DIRECT = triton.__version__.rpartition(".")[0] in DIRECT_VERSIONS

_address: Final = Tensor.data_ptr


def unspecialised(function: Callable[..., None]) -> Any:
    """`triton.jit`, with no variant for an integer that is 1 or a multiple of 16, nor for an aligned pointer.

    So a variant depends on dtypes and constants alone, and no batch of a new shape stalls training to compile one.
    That needs each integer to be annotated `tl.int64`, and none to be in a tuple, where Triton specialises regardless.
    """
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.annotation is not triton.language.constexpr]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


class Launcher:
    """Launches an `unspecialised` kernel. Only its first argument may be a tuple, of 16-byte aligned tensors."""

    def __init__(self, kernel: Any, *, fuse: bool) -> None:
        self.kernel, self._fuse = kernel, fuse
        self.is_compiled = isinstance(kernel, JITFunction)
        self._built: dict[Hashable, tuple[Any, ...]] = {}

    def __call__(self, device: torch.device, variant: Hashable, programs: int, warps: int, *arguments: Any) -> None:
        """`variant` must differ wherever `warps`, a tensor's dtype, a None or a constant among the arguments does."""
        # Given a tensor, the launcher would ask the driver about its address.
        direct = (tuple(map(_address, arguments[0])), *arguments[1:]) if type(arguments[0]) is tuple else arguments
        if self.relaunch(device, variant, programs, direct):
            return
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            options = {"num_warps": warps, "enable_fp_fusion": self._fuse}
            compiled = self._build(device, arguments, options) if self.is_compiled else None
            self.kernel[(programs,)](*arguments, **options)
            if compiled is not None and IS_DIRECT:
                active = driver.active
                self._built[device, variant] = (
                    *(compiled.run, compiled.function, compiled.packed_metadata, active.get_current_device()),
                    *(active.get_current_device, active.get_current_stream),
                    triton.knobs.runtime.launch_enter_hook.calls,
                    # Freeing it would unload the function.
                    compiled,
                )

    def relaunch(self, device: torch.device, variant: Hashable, programs: int, arguments: tuple[Any, ...]) -> bool:
        """The direct launch, where a tensor may be given by its address. False if the ordinary one is needed."""
        if (built := self._built.get((device, variant))) is None:
            return False
        run, function, metadata, built_on, current_device, current_stream, profilers, _ = built
        if current_device() != built_on or profilers:
            return False
        run(programs, 1, 1, current_stream(built_on), function, metadata, None, None, None, *arguments)
        return True

    def _build(self, device: torch.device, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Compile and load, apart from the launch, so that only a failure here retires the kernel."""
        try:
            compiled = self.kernel.warmup(*arguments, grid=(1,), **options)
            # Indexing by a grid loads it onto the device.
            compiled[1, 1, 1]
        except Exception as error:
            if isinstance(error, MemoryError) or "out of memory" in str(error):
                raise
            # Loading may be forbidden during a capture, and work at any other time.
            if is_capturing(device):
                raise ValueError(
                    "A kernel had to be built during the capture of a CUDA graph. Make the same update once before it."
                ) from error
            raise BuildError from error
        return compiled
