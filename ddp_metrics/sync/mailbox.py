"""Hands the other ranks what had no room in a collective, through the store, so that no second one is needed."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any, Final

import torch

# A TCPStore refuses values over 8 MB.
PAGE_BYTES: Final = 4 << 20


class Mailbox:
    """Ranks post before the collective and collect after it, so nobody waits. The last to collect clears up."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._round = 0

    def post(self, letter: dict[int, Any]) -> tuple[int, int]:
        """Every rank calls it, most with an empty letter. Returns the round, and this rank's number of pages."""
        self._round += 1
        if not letter:
            return self._round, 0
        torch.save(letter, file := BytesIO())
        content = file.getvalue()
        starts = range(0, len(content), PAGE_BYTES)
        for page, start in enumerate(starts):
            self._store.set(self._key(self._round, self._rank, page), content[start : start + PAGE_BYTES])
        self._store.set(readers := self._key(self._round, "readers"), "0")
        # `set` does not wait for the server, and this does.
        self._store.add(readers, 0)
        return self._round, len(starts)

    def collect(self, round_number: int, pages: Sequence[int]) -> list[dict[int, Any]]:
        """The letters of a round, in rank order, given how many pages each rank has posted."""
        keys = [[self._key(round_number, rank, page) for page in range(count)] for rank, count in enumerate(pages)]
        contents = [b"".join(self._store.multi_get(each)) for each in keys if each]
        if contents and self._store.add(readers := self._key(round_number, "readers"), 1) == self._size:
            for key in [readers, *(key for each in keys for key in each)]:
                self._store.delete_key(key)
        return [torch.load(BytesIO(each), weights_only=True) for each in contents]

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, ("ddp_metrics/mail", *parts)))
