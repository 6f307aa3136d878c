"""The tallies that also know how far their values are spread. `kernels.moments` describes their fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.inputs import Operand, weighted
from ddp_metrics.kernels import cpu, moments
from ddp_metrics.kernels.devices import widen
from ddp_metrics.kernels.dispatch import add_moments
from ddp_metrics.state.grouped import GroupedTally
from ddp_metrics.state.parts import Packed, Part
from ddp_metrics.state.tally import FIELDS, Commit, Tally

_NOT_ADDITIVE = "its states do not add up, and `Running` would add them over the ranks. Reset it at intervals instead."


class _MomentsPart(Part):
    """``[groups, fields]``. Each rank sends its own, since each has its own centers."""

    def __init__(self, rows: Tensor, names: Sequence[str]) -> None:
        self.rows, self._names = rows, names

    def pack(self) -> Packed:
        return Packed(each=self.rows.reshape(-1))

    def unpack(self, packed: Packed) -> None:
        assert packed.each is not None
        self.rows = moments.merged(packed.each.reshape(-1, *self.rows.shape))

    def absorb(self, other: _MomentsPart) -> None:
        self.rows = moments.merged(torch.stack([self.rows, widen(other.rows, self.rows.device)]))

    def values(self) -> dict[str, Any]:
        return dict(zip(self._names, self.rows.unbind(1), strict=True))


class MomentTally(Tally):
    """The moments of all updates, and after them those of the latest.

    Args:
        by_row: Whether it is the spread of the input's rows, rather than of its elements.
    """

    unused_keywords = ("group",)

    def __init__(self, *, by_row: bool) -> None:
        self.reductions = dict.fromkeys((*FIELDS, *(moments.OF_ROWS if by_row else moments.OF_ELEMENTS)), "sum")
        self._width = len(self.reductions)
        super().__init__()

    @property
    def obstacle_to_adding_up(self) -> str | None:
        return _NOT_ADDITIVE

    def blank(self, device: torch.device) -> Tensor:
        return torch.zeros(2 * self._width, dtype=torch.float64, device=device)

    def reset(self) -> None:
        self.settle()
        self.data.zero_()

    def totals(self) -> Tensor:
        return self.data[None, : self._width]

    def snapshot(self) -> list[Part]:
        return [_MomentsPart(self.totals().clone(), list(self.reductions))]

    def step_snapshot(self) -> list[Part]:
        return [_MomentsPart(self.data[None, self._width :].clone(), list(self.reductions))]

    def prepare(self, value: Any, weight: Any, group: Any = None) -> Commit:
        if group is not None:
            raise TypeError("`group` was given to a metric that has no groups. Build it with `groups=`.")
        values, weights = weighted(value, weight)
        self.pass_gate()
        return partial(self._add, values, weights)

    def _add(self, value: Operand, weight: Operand) -> None:
        self.move_to_input(value, weight)
        if not is_compiling() and self.cells is not None and cpu.takes(value, weight):
            moments.add_on_host(self.cells, value, weight, self.skips_nonfinite)
        else:
            add_moments(self.data, value, weight, self.skips_nonfinite)
        self.log.note_update()


class GroupedMomentTally(GroupedTally):
    """The moments of each group's elements."""

    reductions: Mapping[str, Any] = dict.fromkeys((*FIELDS, *moments.OF_ELEMENTS), "sum")

    @property
    def obstacle_to_adding_up(self) -> str | None:
        return _NOT_ADDITIVE

    def part_of(self, rows: Tensor) -> Part:
        return _MomentsPart(rows, list(self.reductions))
