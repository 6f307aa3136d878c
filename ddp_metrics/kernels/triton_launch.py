"""Builds, checks and launches a Triton kernel.

After its first use a variant is launched directly, since Triton's ordinary launch spends most of its time working out
which variant to take.
"""

import inspect
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any, Final

import torch
import triton
from torch import Tensor
from triton.runtime import JITFunction, driver

from ddp_metrics.inputs import Operand
from ddp_metrics.kernels.devices import is_capturing
from ddp_metrics.kernels.paths import PLAIN_TORCH_VARIABLE, BuildError, DeclinedError, OldCardError
from ddp_metrics.kernels.reference import float_bits
from ddp_metrics.kernels.trial import Trial

# The atomic that orders the programs of one launch needs this compute capability.
OLDEST_CARD: Final = 70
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
    names = [parameter.name for parameter in parameters if parameter.annotation is not triton.language.constexpr]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


def pointer_and_bits(operand: Operand) -> tuple[Tensor | None, int]:
    """An operand as `triton_operands.read` takes it."""
    return (None, float_bits(operand)) if isinstance(operand, float) else (operand, 0)


def dtype_of(operand: object) -> torch.dtype | None:
    return operand.dtype if isinstance(operand, Tensor) else None


class Launcher:
    """Launches an `unspecialised` kernel. Only its first argument may be a tuple, of 16-byte aligned tensors.

    Args:
        check: Runs a variant on a device, and raises if a result is wrong. No variant sees a user's data before it has
            passed. It is None for a kernel that always follows another, whose check then runs both.
        fuse: Whether the compiler may fuse a multiplication with an addition, which changes the last bit.
    """

    def __init__(self, kernel: Any, check: Callable[[torch.device, Any], None] | None, *, fuse: bool) -> None:
        self.kernel, self._check, self._fuse = kernel, check, fuse
        self.is_compiled = isinstance(kernel, JITFunction)
        self.passed: set[tuple[torch.device, Hashable]] = set()
        self._built: dict[Hashable, tuple[Any, ...]] = {}

    def __call__(self, device: torch.device, variant: Hashable, programs: int, warps: int, *arguments: Any) -> None:
        """`variant` must differ wherever `warps`, a tensor's dtype, a None or a constant among the arguments does."""
        # Given a tensor, the launcher would ask the driver about its address.
        direct = (tuple(map(_address, arguments[0])), *arguments[1:]) if type(arguments[0]) is tuple else arguments
        if self.relaunch(device, variant, programs, direct):
            return
        if (trial := Trial.current()) is not None:
            trial.launched.add((self, variant))
            # A check caches its build under another key, so that no update finds the variant before it has passed.
            variant = Trial, variant
            if self.relaunch(device, variant, programs, direct):
                return
        elif (device, variant) not in self.passed:
            self._require_pass(device, variant)
        self._launch_through_triton(device, variant, programs, warps, arguments)

    def relaunch(self, device: torch.device, variant: Hashable, programs: int, arguments: tuple[Any, ...]) -> bool:
        """The direct launch, where a tensor may be given by its address. False if the ordinary one is needed."""
        if (built := self._built.get((device, variant))) is None:
            return False
        run, function, metadata, built_on, current_device, current_stream, knobs, _ = built
        # Profilers add to these chains of hooks, or replace them. Only the ordinary launch calls hooks.
        has_hooks = getattr(knobs.launch_enter_hook, "calls", True) or getattr(knobs.launch_exit_hook, "calls", True)
        if has_hooks or current_device() != built_on:
            return False
        try:
            run(programs, 1, 1, current_stream(built_on), function, metadata, None, None, None, *arguments)
        except Exception as error:
            raise _launch_error(error) from error
        return True

    def _launch_through_triton(
        self, device: torch.device, variant: Hashable, programs: int, warps: int, arguments: tuple[Any, ...]
    ) -> None:
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            try:
                compiled = self.kernel[(programs,)](*arguments, num_warps=warps, enable_fp_fusion=self._fuse)
            except Exception as error:
                if Trial.current() is not None:
                    raise
                raise _launch_error(error) from error
            if self.is_compiled and IS_DIRECT:
                active = driver.active
                self._built[device, variant] = (
                    *(compiled.run, compiled.function, compiled.packed_metadata, active.get_current_device()),
                    *(active.get_current_device, active.get_current_stream, triton.knobs.runtime),
                    # Keep the compiled kernel alive, since freeing it would unload the function.
                    compiled,
                )

    def _require_pass(self, device: torch.device, variant: Hashable) -> None:
        if is_capturing(device):
            # The check must read its results, which a capture forbids.
            raise DeclinedError
        trial = Trial(device, partial(self._build_and_check, device, variant))
        try:
            trial.wait()
        except Exception as error:
            # Running out of memory is no fault of the kernel's, and the next update may find room.
            if isinstance(error, MemoryError) or "out of memory" in str(error):
                raise
            raise BuildError from error
        for launcher, launched in trial.launched:
            launcher.passed.add((device, launched))
        if (device, variant) not in self.passed:
            raise BuildError("The check has run another variant than the one that it was given.")

    def _build_and_check(self, device: torch.device, variant: Hashable) -> None:
        if self.is_compiled:
            target = driver.active.get_current_target()
            if target.backend == "cuda" and target.arch < OLDEST_CARD:
                raise OldCardError
        assert self._check is not None
        self._check(device, variant)


def _launch_error(cause: Exception) -> RuntimeError:
    return RuntimeError(
        f"A Triton kernel of ddp_metrics could not be launched: {cause}\nAn earlier fault on the GPU can show here "
        f"too. To rule out these kernels, set {PLAIN_TORCH_VARIABLE}=1."
    )
