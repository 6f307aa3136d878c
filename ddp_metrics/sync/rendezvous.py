"""A meeting of all ranks through the group's key-value store. It is no collective, so a rank can give up on it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from time import monotonic
from typing import Any, Final

from ddp_metrics.sync.long_values import MISSING, read, write_long
from ddp_metrics.sync.waiting import poll

# Rounds reuse a ring of slots, so the store never grows. Whoever is first in round n knows that all have left
# round n - 2, and wipes that slot for round n + 2.
_SLOTS: Final = 4
# A longer line or verdict gets a key of its own, and this mark and that key stand in for it.
_LONGEST_IN_PLACE: Final = 1 << 16
_ELSEWHERE: Final = "\1"
_FIRST, _WELCOME = "first", "welcome"
_LEAVING_SECONDS: Final = 10.0
# Up to this many, the log is as quick to read as the counter, and the last to arrive saves a round trip.
_FEW_RANKS: Final = 8
_MOST_RANKS_THAT_POLL: Final = 32

Decide = Callable[[dict[int, str]], str]


class Absent(Exception):
    """This rank gave up waiting for `ranks`, and has withdrawn."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks


class _Patience:
    """When one meeting warns, which it does once, and when it gives up."""

    def __init__(self, timeout: float, patience: float, warn: Callable[[list[int]], None]) -> None:
        now = monotonic()
        self.deadline, self.warn = now + timeout, warn
        self.warns_at = now + patience if patience < timeout else None


class Rendezvous:
    """Each rank hands in one line, and all get the verdict that the last to arrive draws from those lines.

    The round's log of arrivals and withdrawals is the only truth: the round is complete at the first moment when all
    are present. In a large group, a counter spares all but the last rank from reading the log. A withdrawal does not
    end the round, so the ranks stay in step however often one of them times out.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._round, self._has_joined = 0, False
        self._ticket: int | None = None
        self._long_keys: list[str] = []

    def meet(
        self, line: str, decide: Decide, timeout: float, patience: float, warn: Callable[[list[int]], None]
    ) -> str:
        """Wait for all ranks. Call `warn` with the absent ones after `patience`, and raise `Absent` after `timeout`."""
        limits = _Patience(timeout, patience, warn)
        if not self._has_joined:
            self._join(limits)
        log, counter, verdict_key = _keys(self._round)
        verdict = None
        try:
            self._store.append(log, f"{self._rank} {self._shortened(line, 'line')}\n")
            if self._size <= _FEW_RANKS:
                verdict, present = self._conclude(decide)
                is_first = next(iter(present)) == self._rank
            else:
                arrivals = self._store.add(counter, 1)
                verdict = self._conclude(decide)[0] if arrivals >= self._size else None
                is_first = arrivals == 1
            if is_first:
                self._wipe(self._round + 2)
            if verdict is None:
                verdict = self._wait_patiently(verdict_key, limits, lambda: self._absent(self._conclude(decide)[1]))
        finally:
            # Also after an interrupt: a rank that has left must not count as present.
            if verdict is None:
                self._store.append(log, f"{self._rank}\n")
                verdict, present = self._conclude(decide)
        if verdict is None:
            raise Absent(self._absent(present))
        if self._long_keys:
            self._drop_long_values()
        self._round += 1
        return verdict

    def leave(self) -> None:
        """Call it on every rank after a meeting that no collective follows.

        The first rank may host the store, and must not end before the others have read the verdict.
        """
        if self._rank != 0:
            self._store.set(f"left/{self._rank}", "")
            return
        keys = [f"left/{rank}" for rank in range(1, self._size)]
        # A rank that has died since is for the next meeting or collective to find.
        with suppress(RuntimeError):
            self._store.wait(keys, timedelta(seconds=_LEAVING_SECONDS))
            for key in keys:
                self._store.delete_key(key)

    def _join(self, limits: _Patience) -> None:
        """Clear away what an earlier group has left in the store, before any rank of this one uses it.

        torchrun keeps its store over restarts, and a dead rank's entries look like those of a slow one. The count of
        restarts is no help, for each node keeps its own. So every rank draws one ticket. Tickets after a living rank's
        are those of living ranks, so whoever is `size - 1` tickets behind the latest is the first of a whole group.
        """
        store, answer = self._store, None
        store.append("lobby", f"{self._rank} \n")
        try:
            if self._ticket is None:
                for key in [f"left/{self._rank}", *self._own_long_keys(0), *self._own_long_keys(1)]:
                    store.delete_key(key)
                self._ticket = store.add("tickets", 1)
            mine, earliest = f"ticket/{self._ticket}", f"ticket/{self._ticket - self._size + 1}"
            store.set(earliest, _FIRST)
            answer = self._wait_patiently(mine, limits, self._absent_from_lobby)
        finally:
            store.append("lobby", f"{self._rank}\n")
        if answer is None:
            raise Absent(self._absent_from_lobby())
        if answer == _FIRST:
            for slot in range(_SLOTS):
                self._wipe(slot)
            others = [f"ticket/{self._ticket + later}" for later in range(1, self._size)]
            store.multi_set(["lobby", *others], ["", *[_WELCOME] * len(others)])
        self._has_joined = True
        store.delete_key(mine)
        store.delete_key(earliest)

    def _absent_from_lobby(self) -> list[int]:
        return self._absent(self._replay("lobby"))

    def _wipe(self, round_number: int) -> None:
        log, counter, verdict_key = _keys(round_number)
        self._store.multi_set([log, counter], ["", "0"])
        self._store.delete_key(verdict_key)

    def _conclude(self, decide: Decide) -> tuple[str | None, dict[int, str]]:
        """Publish and return the verdict if the round is complete. With it come the lines, in order of arrival."""
        log, _, verdict_key = _keys(self._round)
        if len(present := self._replay(log)) < self._size:
            return None, present
        verdict = decide({rank: self._in_full(line) for rank, line in present.items()})
        self._store.set(verdict_key, self._shortened(verdict, "verdict"))
        return verdict, present

    def _replay(self, log: str) -> dict[int, str]:
        """The lines of the ranks that are present now, or were at the first moment when all were."""
        present: dict[int, str] = {}
        for entry in read(self._store, log).decode().split("\n")[:-1]:
            rank, arrived, line = entry.partition(" ")
            if arrived:
                present[int(rank)] = line
            else:
                present.pop(int(rank), None)
            if len(present) == self._size:
                break
        return present

    def _absent(self, present: dict[int, str]) -> list[int]:
        return [rank for rank in range(self._size) if rank not in present and rank != self._rank]

    def _wait_patiently(self, key: str, limits: _Patience, absent: Callable[[], list[int]]) -> str | None:
        if limits.warns_at is not None:
            if (value := self._wait(key, limits.warns_at)) is not None:
                return value
            ranks, limits.warns_at = absent(), None
            if not self._store.check([key]):
                limits.warn(ranks)
        return self._wait(key, limits.deadline)

    def _wait(self, key: str, until: float) -> str | None:
        """The key's value, or None if it is not there by `until`.

        The store's own `wait` is deaf to Ctrl-C, and stalls all other threads that use the connection, so a rank rather
        polls. But in a large group that would keep the store's one thread from serving the ranks that still arrive.
        """
        if self._size > _MOST_RANKS_THAT_POLL:
            # Stores differ in what they raise for a timeout. A lost connection raises again at the next request.
            with suppress(RuntimeError):
                # To a store, a timeout of 0 means forever.
                self._store.wait([key], timedelta(seconds=max(until - monotonic(), 0.001)))
        value = MISSING

        def is_there() -> bool:
            nonlocal value
            return (value := read(self._store, key)) != MISSING

        return self._in_full(value.decode()) if poll(is_there, until) else None

    def _shortened(self, text: str, kind: str) -> str:
        if len(text) <= _LONGEST_IN_PLACE and not text.startswith(_ELSEWHERE):
            return text
        key = self._own_long_keys(self._round)[kind == "verdict"]
        # Write a verdict only once: a round has just one, and other ranks may already be reading it.
        if kind == "line" or key not in self._long_keys:
            write_long(self._store, key, text.encode())
            self._long_keys.append(key)
        return _ELSEWHERE + key

    def _in_full(self, text: str) -> str:
        return read(self._store, text[1:]).decode() if text.startswith(_ELSEWHERE) else text

    def _own_long_keys(self, round_number: int) -> tuple[str, str]:
        stem = f"long/{self._rank}/{round_number % 2}"
        return f"{stem}/line", f"{stem}/verdict"

    def _drop_long_values(self) -> None:
        """Delete the previous round's long values. All ranks have left that round, now that this one is complete."""
        current = self._own_long_keys(self._round)
        for key in {*self._long_keys} - {*current}:
            self._store.delete_key(key)
        self._long_keys = [key for key in self._long_keys if key in current]


def _keys(round_number: int) -> tuple[str, str, str]:
    slot = round_number % _SLOTS
    return f"{slot}/log", f"{slot}/arrivals", f"{slot}/verdict"
