"""A tally whose copies keep the ranks apart: row r is that of global rank r."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from ddp_metrics.kernels.devices import widen
from ddp_metrics.kernels.rows import STEP
from ddp_metrics.state.parts import Keys, Packed, Part
from ddp_metrics.state.tally import FIELDS, RowsPart, Tally


def _added(first: Tensor, second: Tensor) -> Tensor:
    """The sum of two tables whose lengths may differ, since a pickle may come from a world of another size."""
    length = max(len(first), len(second))
    return pad(first, (0, 0, 0, length - len(first))) + pad(
        widen(second, first.device), (0, 0, 0, length - len(second))
    )


class _RanksPart(RowsPart):
    """Batches of one rank add up, and those of different ranks do not."""

    def __init__(self, rows: Tensor, rank: int, world_size: int) -> None:
        super().__init__(rows)
        self._rank, self._world_size = rank, world_size

    def pack(self) -> Packed:
        return Packed(each=pad(self.rows[self._rank], (0, 1), value=self._rank))

    def unpack(self, packed: Packed) -> None:
        assert packed.each is not None
        self.rows, ranks = packed.each[:, :3], packed.each[:, 3].long()
        # A `dist_sync_fn` may join ranks that torch.distributed does not know of. Those go by their order.
        if len(ranks) <= self._world_size:
            self.rows = self.rows.new_zeros(self._world_size, 3).index_add_(0, ranks, self.rows)

    def absorb(self, other: RowsPart) -> None:
        self.rows = _added(self.rows, other.rows)

    def saved_values(self) -> dict[str, Any]:
        # After a resume, a rank's number may stand for another GPU, or for none.
        return RowsPart(self.rows.new_zeros(1, 3)).values()


class RankTally(Tally):
    """An update is that of a plain tally.

    Args:
        place: Gives this process's global rank and the world size. It may be built before they are known.
    """

    def __init__(self, place: Callable[[], tuple[int, int]]) -> None:
        self._place = place
        self._of_others: dict[str, Tensor] = {}
        """What has been written for the other ranks, as by `sync`."""
        super().__init__()

    @property
    def obstacle_to_adding_up(self) -> str | None:
        return "its states have a row for each rank, which `Running` cannot keep. Reset it at intervals instead."

    def saved_length(self, name: str, keys: Keys) -> int | None:
        return None

    def reset(self) -> None:
        super().reset()
        self._of_others = {}

    def restore(self, values: Mapping[str, Any], keys: Keys) -> None:
        self._of_others = {}
        super().restore(values, keys)

    def write(self, name: str, value: Any) -> None:
        """A single number is taken as this rank's, and several numbers as one for each rank."""
        if isinstance(value, Tensor) and value.numel() > 1:
            rank = self._place()[0]
            others = pad(value.detach().reshape(-1), (0, max(rank + 1 - value.numel(), 0))).clone()
            value = others[rank].clone()
            others[rank].zero_()
            self._of_others[name] = others
        super().write(name, value)

    def snapshot(self) -> list[Part]:
        part = self._part_of(self.totals())
        for name, others in self._of_others.items():
            column = FIELDS.index(name)
            part.absorb(RowsPart(pad(others[:, None], (column, 2 - column))))
        return [part]

    def step_snapshot(self) -> list[Part]:
        return [self._part_of(self.data[None, STEP])]

    def _part_of(self, row: Tensor) -> _RanksPart:
        rank, world_size = self._place()
        return _RanksPart(pad(row, (0, 0, rank, world_size - 1 - rank)).clone(), rank, world_size)
