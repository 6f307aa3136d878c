"""Runs a kernel's check apart from the user's program, and compares its results."""

from collections.abc import Callable, Hashable
from threading import Thread, current_thread
from typing import Any

import numpy as np
import torch
from torch import Tensor


class WrongResultError(Exception):
    """A kernel disagrees with plain torch."""


class Trial(Thread):
    """One run of a check.

    It has a thread of its own, because torch keeps its modes for each thread. So autocast, `inference_mode`, a default
    device, a profiler's dispatch mode and the memory pool of a CUDA graph do not reach it.
    """

    def __init__(self, device: torch.device, check: Callable[[], None]) -> None:
        super().__init__(name="ddp_metrics kernel check")
        self._device, self._check = device, check
        self._error: BaseException | None = None
        self.launched: set[tuple[Any, Hashable]] = set()
        """Each launcher that the check has used, with its variant."""

    @staticmethod
    def current() -> "Trial | None":
        return thread if isinstance(thread := current_thread(), Trial) else None

    def wait(self) -> None:
        """Run the check to its end, and raise what it raised."""
        # This one setting spans all threads. It would raise an error when the check reads its results.
        sync_debug_mode = torch.cuda.get_sync_debug_mode() if self._device.type == "cuda" else 0
        if sync_debug_mode:
            torch.cuda.set_sync_debug_mode(0)
        try:
            self.start()
            self.join()
        finally:
            if sync_debug_mode:
                torch.cuda.set_sync_debug_mode(sync_debug_mode)
        if self._error is not None:
            raise self._error

    def run(self) -> None:
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            # Triton's interpreter works in NumPy, which would warn of the checks' NaNs.
            # And `torch.set_default_tensor_type` spans all threads.
            with np.errstate(all="ignore"), torch.device("cpu"):
                self._check()
        except BaseException as error:
            self._error = error


def compare(what: str, found: Tensor, expected: Tensor, *, relative: float = 1e-9, absolute: float = 1e-12) -> None:
    """Raise unless a kernel's result is close to the reference's, which is on the CPU."""
    found = found.cpu()
    differs = ~torch.isclose(found, expected, rtol=relative, atol=absolute, equal_nan=True)
    if differs.any():
        raise WrongResultError(
            f"in its check, the kernel for {what} gave {found[differs][0].item()!r} where plain torch gives "
            f"{expected[differs][0].item()!r}."
        )
