"""Says what this rank is waiting for, when it has waited long and when the wait fails.

A watchdog thread checks, because the caller may be stuck anywhere: in a collective, in DDP's backward pass or in
a read from the GPU.
"""

from __future__ import annotations

import atexit
import logging
import os
from collections.abc import Callable
from math import inf
from threading import Event, Thread
from time import monotonic, sleep
from typing import Final

import torch

from ddp_metrics.sync.errors import SyncError

WARN_AFTER_SECONDS = 30.0
LOOK_EVERY_SECONDS: Final = 0.25
_SHORTEST_PAUSE_SECONDS: Final = 1e-4
_LONGEST_PAUSE_SECONDS: Final = 0.05

UNEVEN_RANKS: Final = (
    "If the ranks have unequal numbers of batches, loop over `ddp_metrics.lockstep(batches)`; DDP's `Join` does not "
    "cover this call."
)

log: Final = logging.getLogger("ddp_metrics")


def poll(is_over: Callable[[], bool], until: float = inf) -> bool:
    """Ask again and again, so that Ctrl-C gets through. False if the clock has reached `until` first.

    The pauses grow with the wait, and add an eighth to it at most.
    """
    began = monotonic()
    while not is_over():
        if (now := monotonic()) >= until:
            return False
        if (pause := min((now - began) / 8, _LONGEST_PAUSE_SECONDS, until - now)) > _SHORTEST_PAUSE_SECONDS:
            sleep(pause)
    return True


class Wait:
    """A wait for the other ranks. It lasts for a `with` block, or from `begin` until `end` or until it `is_over`."""

    def __init__(self, title: str, is_over: Callable[[], bool] = lambda: False) -> None:
        self.title, self.is_over, self.since = title, is_over, monotonic()

    def begin(self) -> None:
        _WATCHDOG.add(self)

    def end(self) -> None:
        _WATCHDOG.remove(self)

    def __enter__(self) -> None:
        self.begin()

    def __exit__(self, *error: object) -> None:
        self.end()


class CollectiveWait(Wait):
    """A block that starts a collective or waits for one. The backend's errors leave it as a `SyncError`."""

    def __exit__(self, *error: object) -> None:
        self.end()
        cause = error[1]
        if isinstance(cause, RuntimeError) and not isinstance(cause, (SyncError, torch.OutOfMemoryError)):
            raise SyncError(
                f"The collective of {self.title} failed: another rank has died, or never started it. {UNEVEN_RANKS} "
                "Otherwise see the other ranks' logs. Restart the job, for the process group may be unusable. "
                f"Cause: {cause}"
            ) from cause


class _Watchdog:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        # Oldest first. Each operation on a dict is atomic, so the two threads need no lock.
        self._waits: dict[Wait, None] = {}
        self._thread: Thread | None = None
        self._stopped = Event()

    def add(self, wait: Wait) -> None:
        self._waits[wait] = None
        if self._thread is None:
            self._thread = Thread(target=self._watch, name="ddp_metrics watchdog", daemon=True)
            self._thread.start()

    def remove(self, wait: Wait) -> None:
        self._waits.pop(wait, None)

    def stop(self) -> None:
        """A thread that is inside torch while the interpreter shuts down would abort the process."""
        self._stopped.set()
        if self._thread is not None:
            self._thread.join(1)

    def _watch(self) -> None:
        told = None
        while not self._stopped.wait(LOOK_EVERY_SECONDS):
            told = self._look(told)

    def _look(self, told: Wait | None) -> Wait | None:
        """One line for each stall, about its oldest wait: the later ones are only queued behind that."""
        for wait in self._waits.copy():
            if wait.is_over():
                self.remove(wait)
        if told in self._waits:
            return told
        oldest = next(iter(self._waits.copy()), None)
        if oldest is None or monotonic() - oldest.since < WARN_AFTER_SECONDS:
            return None
        log.warning(
            "%s has waited %g s for the other ranks, of which some have not started the same collective. %s Otherwise "
            "they are slow, stuck in another collective, or dead. Still waiting.",
            oldest.title,
            WARN_AFTER_SECONDS,
            UNEVEN_RANKS,
        )
        return oldest


_WATCHDOG: Final = _Watchdog()
atexit.register(_WATCHDOG.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_WATCHDOG.forget)
