"""The time that training has taken."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class Stopwatch:
    def __init__(self) -> None:
        self._paused_at: float | None = None
        self._paused_for = 0.0

    def now(self) -> float:
        """In seconds. It stands still during a pause."""
        return (perf_counter() if self._paused_at is None else self._paused_at) - self._paused_for

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._paused_at is not None:
            yield
            return
        self._paused_at = paused_at = perf_counter()
        try:
            yield
        finally:
            self._paused_at, self._paused_for = None, self._paused_for + perf_counter() - paused_at
