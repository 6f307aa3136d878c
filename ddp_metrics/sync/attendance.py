"""Finds out whether all ranks of the job take part in something that a smaller group may also do alone."""

from time import monotonic
from typing import Final

import torch.distributed as dist

from ddp_metrics.sync.groups import ranks_of
from ddp_metrics.sync.waiting import poll

# Ranks that train together are never a whole report apart. This is for those that report as soon as they start.
PATIENCE_SECONDS: Final = 2.0
_ALL, _SOME = "all", "some"


class Attendance:
    """Creating it tells the store that this rank has come to `occasion`. All that come get the same verdict."""

    def __init__(self, group: dist.ProcessGroup, occasion: str) -> None:
        ranks = ranks_of(group)
        ranks.occasions[occasion] += 1
        self._store, self._size = ranks.store, group.size()
        self._key = f"attendance/{occasion}/{ranks.occasions[occasion]}"
        self._store.add(self._key, 1)
        self._deadline = monotonic() + PATIENCE_SECONDS
        self._verdict: bytes | None = None

    def is_full(self, *, needs_all: bool) -> bool:
        """The first rank to ask decides for all. One that `needs_all` takes it on trust that the others will come."""
        if self._verdict is None:
            if not needs_all:
                poll(self._have_all_come, self._deadline)
            vote = _ALL if needs_all or self._have_all_come() else _SOME
            self._verdict = self._store.compare_set(f"{self._key}/verdict", "", vote)
        return self._verdict == _ALL.encode()

    def _have_all_come(self) -> bool:
        return self._store.add(self._key, 0) >= self._size
