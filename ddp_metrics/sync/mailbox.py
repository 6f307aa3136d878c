"""Hands the other ranks what had no room in a collective, through the store, so that no second one is needed."""

from collections import deque
from collections.abc import Callable
from io import BytesIO
from typing import Any

import torch

from ddp_metrics.sync.long_values import read, write_long


class Mailbox:
    """Ranks post before the collective and collect after it, so nobody waits. The last to collect clears up.

    A round reads only what it has written itself, so what an earlier group has left in the store does no harm.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._round = 0
        self._abandoned: deque[tuple[int, Callable[[], bool]]] = deque()

    def post(self, letter: dict[int, Any]) -> int:
        """Every rank calls it, most with an empty letter. Returns the round."""
        self._release_abandoned()
        self._round += 1
        if letter:
            torch.save(letter, file := BytesIO())
            write_long(self._store, _key(self._round, self._rank), file.getvalue())
            self._store.append(_key(self._round, "senders"), f"{self._rank} ")
            self._store.set(readers := _key(self._round, "readers"), "0")
            # `set` does not wait for the server, but `add` does.
            self._store.add(readers, 0)
        return self._round

    def collect(self, round_number: int, senders: int) -> list[dict[int, Any]]:
        """The letters of a round in rank order, given how many ranks have posted one."""
        if not senders:
            return []
        # Any earlier entries are those of an earlier group.
        ranks = read(self._store, _key(round_number, "senders")).split()[-senders:]
        contents = self._store.multi_get([_key(round_number, rank) for rank in sorted(map(int, ranks))])
        self._release(round_number)
        return [torch.load(BytesIO(content), weights_only=True) for content in contents]

    def abandon(self, round_number: int, is_over: Callable[[], bool]) -> None:
        """This rank will never collect. A finalizer calls it, at any moment, so the work waits for the next `post`."""
        self._abandoned.append((round_number, is_over))

    def _release_abandoned(self) -> None:
        # Once the collective is over, all that is to be posted is there.
        while self._abandoned and self._abandoned[0][1]():
            round_number, _ = self._abandoned.popleft()
            if self._store.check([_key(round_number, "readers")]):
                self._release(round_number)

    def _release(self, round_number: int) -> None:
        if self._store.add(_key(round_number, "readers"), 1) == self._size:
            senders = read(self._store, _key(round_number, "senders")).decode().split()
            for name in [*senders, "senders", "readers"]:
                self._store.delete_key(_key(round_number, name))


def _key(round_number: int, name: object) -> str:
    return f"mail/{round_number}/{name}"
