"""How the ranks of a loop over batches learn which of them have any left."""

from typing import Any

from ddp_metrics.sync.groups import group_to_reduce_over, ranks_of
from ddp_metrics.sync.rank_check import Agenda, call_the_roll, leave, name_ranks


class RollCall:
    """The meetings of one loop. They go through the group's store, so they take no collective and no host sync."""

    def __init__(self, title: str, group: Any) -> None:
        resolved = group_to_reduce_over(group)
        self._title, self._ranks = title, None if resolved is None or resolved.size() == 1 else ranks_of(resolved)

    @property
    def is_alone(self) -> bool:
        return self._ranks is None

    def answers(self, moment: str, answer: int) -> list[int]:
        """Every rank's answer. It raises `SyncError` if some rank is at another moment, or does not come."""
        if self._ranks is None:
            return [answer]
        return call_the_roll(self._ranks, Agenda(f"{self._title} {moment}", is_loop=True), answer)

    def leave(self) -> None:
        """Call it on every rank after the loop's last meeting."""
        if self._ranks is not None:
            leave(self._ranks, Agenda(self._title, is_loop=True))

    def who_answered(self, answers: list[int], answer: int) -> str:
        global_ranks = [0] if self._ranks is None else self._ranks.global_ranks
        return name_ranks([rank for rank, given in zip(global_ranks, answers, strict=True) if given == answer])
