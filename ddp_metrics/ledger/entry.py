"""What one name has been given on this rank."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from math import inf, isnan, nan
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddp_metrics.inputs import Operand, describe, weighted
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.kernels.rows import cells_of
from ddp_metrics.state.bundle import Bundle
from ddp_metrics.state.keyed_part import indices_on
from ddp_metrics.state.tally import Tally
from ddp_metrics.state.weighted import PeakTally

Group = str | None
"""None stands for a value that was logged without a group."""

SIGNS: Final = {"max": 1.0, "min": -1.0}
_REDUCTIONS: Final[dict[Any, str]] = {
    **{name: name for name in ("mean", "sum", "max", "min")},
    **{"avg": "mean", torch.mean: "mean", torch.sum: "sum", sum: "sum"},
    **{torch.max: "max", max: "max", torch.min: "min", min: "min"},
}


def reduction_of(reduce_fx: object) -> str | None:
    """The name for any of the ways in which Lightning lets users write it. None for anything else."""
    if isinstance(reduce_fx, str):
        return _REDUCTIONS.get(reduce_fx.lower())
    return _REDUCTIONS.get(reduce_fx) if callable(reduce_fx) else None


def key_of(name: str, group: Group) -> str:
    return name if group is None else f"{name}/{group}"


class Sums(NamedTuple):
    """What a key's value is worked out from. `peak` is the largest value, or for a minimum the largest negated one."""

    total: float = 0.0
    count: float = 0.0  # type: ignore[assignment]
    peak: float = -inf

    @property
    def has_weight(self) -> bool:
        """A bad weight makes the count NaN, and that should be seen."""
        return self.count != 0

    def merged(self, other: Sums) -> Sums:
        peak = nan if isnan(self.peak) or isnan(other.peak) else max(self.peak, other.peak)
        return Sums(self.total + other.total, self.count + other.count, peak)

    def value(self, reduction: str) -> float:
        if reduction == "sum":
            return self.total
        if not self.count > 0:
            return nan
        return self.total / self.count if reduction == "mean" else self.peak * SIGNS[reduction]


class Row:
    """One key's tallies. There is one for each span that is reported, such as a step and an epoch."""

    def __init__(self, entry: Entry, group: Group) -> None:
        sign = SIGNS.get(entry.reduction)
        self.tallies = {span: Tally() if sign is None else PeakTally(sign) for span in entry.spans}
        self.labels = {span: json.dumps([entry.label, span, group]) for span in entry.spans}
        """What the other ranks know each tally by."""
        self.add = Bundle(list(self.tallies.values())).add
        """Checks a value and its weight, and adds them to all spans in one launch."""
        self.step: int | None = None
        """For a caller that has a span of one step: the latest step in which this row took a value."""
        self._blank_cells = cells_of(self.tallies[entry.spans[0]].blank(CPU))

    def clear(self, span: str) -> None:
        if (cells := (tally := self.tallies[span]).cells) is None:
            tally.reset()
        else:
            cells[:] = self._blank_cells

    def restore(self, span: str, sums: Sums) -> None:
        """Take in saved sums, which cover all ranks. So only one rank may."""
        tally = self.tallies[span]
        fields = {"sum": sums.total, "count": sums.count}
        if tally.has_peak:
            fields |= {"nans": 1.0} if isnan(sums.peak) else {"peak": sums.peak}
        for name, number in fields.items():
            tally.write(name, float(number))


class Entry:
    """One name, with a row for each of its groups.

    Args:
        name: What the user logs it as.
        reduction: One of "mean", "sum", "max" and "min". Whatever has no rows may have another.
        label: What the other ranks know it by.
        spans: The names of the spans that each value counts towards.
    """

    def __init__(self, name: str, reduction: str, label: str, spans: Sequence[str]) -> None:
        self.name, self.reduction, self.label, self.spans = name, reduction, label, spans
        self.rows: dict[Group, Row] = {}
        self.is_logged_here = False
        """False for one that this rank knows only from a checkpoint, or from the other ranks."""
        self.needs_transform = False
        self.transform: Callable[[Tensor], Any] | None = None
        """A function cannot be saved or sent, so an entry that needs one may lack it."""


def by_group(value: object, weight: object, group: object) -> dict[Group, tuple[Operand, Operand | None]]:
    """Check one call's arguments, and give each group that it names its share of them."""
    values, weights = weighted(value, weight)
    given = None if weight is None else weights
    if group is None or isinstance(group, str):
        return {group: (values, given)}
    if isinstance(group, np.ndarray) and group.ndim == 1 and group.dtype.kind in "UO":
        group = group.tolist()
    if not isinstance(group, (list, tuple)) or not all(isinstance(name, str) for name in group):
        raise TypeError(
            f"`group` must be a name, or a list with a name for each row of `value`, got {describe(group)}. For "
            "numbered groups, use a GroupedMean."
        )
    rows = len(values) if isinstance(values, Tensor) and values.ndim else 1
    if len(group) != rows:
        raise ValueError(
            f"`group` has {len(group)} names, and `value` has {rows} along its first dimension. Pass one name for each "
            "row, with the samples' own values rather than their mean."
        )
    rows_of: dict[Group, list[int]] = {}
    for row, name in enumerate(group):
        rows_of.setdefault(name, []).append(row)
    if len(rows_of) <= 1:
        return dict.fromkeys(rows_of, (values, given))
    # The rows are sorted by group once, so that each group's share is a view.
    order, sizes = [row for rows in rows_of.values() for row in rows], [len(rows) for rows in rows_of.values()]
    shares = zip(_split(values, order, sizes), _split(given, order, sizes), strict=True)
    return dict(zip(rows_of, shares, strict=True))


def _split(operand: Any, order: list[int], sizes: list[int]) -> Sequence[Any]:
    # A weight of one row holds for all.
    if not isinstance(operand, Tensor) or len(operand) == 1:
        return [operand] * len(sizes)
    return list(operand.detach().index_select(0, indices_on(operand.device, order)).split(sizes))
