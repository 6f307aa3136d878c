"""Warnings that a run gives once."""

import warnings

from ddp_metrics.sync.groups import global_rank


class Notices:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, cause: str, message: str, *, on_any_rank: bool = False) -> None:
        """Rank 0 speaks for all, unless the cause is one that it may not meet."""
        if cause not in self._given and (on_any_rank or global_rank() == 0):
            self._given.add(cause)
            warnings.warn(message, stacklevel=2)
