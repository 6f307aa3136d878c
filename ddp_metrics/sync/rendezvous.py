"""A meeting of all ranks through the group's key-value store. It is no collective, so a rank can give up on it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from time import monotonic
from typing import Any, Final

# Rounds reuse a ring of slots, so the store never grows. Whoever is first in round n knows that all have left
# round n - 2, and wipes that slot for round n + 2.
_SLOTS: Final = 4

Decide = Callable[[dict[int, str]], str]


class Absent(Exception):
    """This rank gave up waiting for `ranks`, and has withdrawn."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks


class Rendezvous:
    """Each rank hands in one line, and all get the verdict that the last to arrive draws from those lines.

    The round's log of arrivals and withdrawals is the only truth: the round is complete at the first moment when all
    are present. The counter merely spares all but the last rank from reading the log. A withdrawal does not end the
    round, so the ranks stay in step however often one of them times out.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        # Kept in the store, because a restarted job may inherit that along with the slots' contents.
        self._round_key = f"ddp_metrics/round/{rank}"
        self._round = store.add(self._round_key, 0)
        # A wait holds its client's lock, which would stall every other thread that uses the store. A store that is
        # written in Python may have no second client to give.
        with suppress(RuntimeError):
            self._store = store.clone()

    def meet(
        self, line: str, decide: Decide, timeout: float, patience: float, warn: Callable[[list[int]], None]
    ) -> str:
        """Wait for all ranks. Call `warn` with the absent ones after `patience`, and raise `Absent` after `timeout`."""
        deadline = monotonic() + timeout
        log, counter, verdict_key = self._keys(self._round)
        self._store.append(log, f"{self._rank} {line}\n")
        arrivals = self._store.add(counter, 1)
        if arrivals == 1:
            self._wipe(self._round + 2)
        verdict = self._conclude(decide)[0] if arrivals >= self._size else None
        try:
            if verdict is None and patience < timeout and (verdict := self._wait(verdict_key, patience)) is None:
                verdict, absent = self._conclude(decide)
                if verdict is None:
                    warn(absent)
            if verdict is None:
                verdict = self._wait(verdict_key, deadline - monotonic())
        finally:
            # Also after an interrupt: a rank that has left must not count as present.
            if verdict is None:
                self._store.append(log, f"{self._rank}\n")
                verdict, absent = self._conclude(decide)
        if verdict is None:
            raise Absent(absent)
        self._round += 1
        self._store.set(self._round_key, str(self._round))
        return verdict

    def _keys(self, round_number: int) -> tuple[str, str, str]:
        slot = f"ddp_metrics/{round_number % _SLOTS}"
        return f"{slot}/log", f"{slot}/arrivals", f"{slot}/verdict"

    def _wipe(self, round_number: int) -> None:
        log, counter, verdict_key = self._keys(round_number)
        self._store.multi_set([log, counter], ["", "0"])
        self._store.delete_key(verdict_key)

    def _conclude(self, decide: Decide) -> tuple[str | None, list[int]]:
        """Replay the log. Publish and return the verdict if the round is complete, else name the absent ranks."""
        log, _, verdict_key = self._keys(self._round)
        present: dict[int, str] = {}
        for entry in self._read(log).split("\n")[:-1]:
            rank, arrived, line = entry.partition(" ")
            if arrived:
                present[int(rank)] = line
            else:
                present.pop(int(rank), None)
            if len(present) == self._size:
                verdict = decide(present)
                self._store.set(verdict_key, verdict)
                return verdict, []
        return None, [rank for rank in range(self._size) if rank not in present and rank != self._rank]

    def _wait(self, key: str, seconds: float) -> str | None:
        try:
            # To a store, a timeout of 0 means forever.
            self._store.wait([key], timedelta(seconds=max(seconds, 0.001)))
        except RuntimeError:
            # Stores differ in what they raise for a timeout. A lost connection raises again at the next request.
            return None
        return self._read(key)

    def _read(self, key: str) -> str:
        # A comparison that cannot match reads in one round trip, where `get` takes two.
        value: bytes = self._store.compare_set(key, "\0", "")
        return value.decode()
