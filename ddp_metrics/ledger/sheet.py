"""A copy of a ledger, which one reduction turns into that of all ranks, and the values that follow from it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from math import inf, nan
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ddp_metrics.core.reduction import SyncSettings, reduce_now
from ddp_metrics.core.results import Snapshot
from ddp_metrics.kernels.cpu import SUM
from ddp_metrics.kernels.devices import CPU, stacked
from ddp_metrics.kernels.rows import NANS, PEAK, ROW
from ddp_metrics.ledger.entry import Entry, Group, Row, Sums
from ddp_metrics.state.keyed_part import KeyedPart
from ddp_metrics.state.parts import Declared, NumberPart
from ddp_metrics.state.tally import Tally
from ddp_metrics.sync.payload import Route
from ddp_metrics.sync.rank_check import Agenda
from ddp_metrics.warn_once import warn_on_main

# A sheet has this many parts: what each rank says of each entry, the sums, and the extremes.
PARTS: Final = 3
_SHARING: Final = Agenda("The results of a `transform` that some ranks lack")


class Reduced(NamedTuple):
    """One entry on all ranks. The first three count ranks."""

    logged_on: int
    needs_transform_on: int
    has_transform_on: int
    remarks: Sequence[float]
    """The sums of the caller's own numbers."""
    spans: dict[str, dict[Group, Sums]]


class Sheet:
    """What a rank sends does not grow with the number of ranks: it is all sums, and maxima if any key is an extreme.

    Args:
        remarks: The entries to report, each with the caller's own numbers to add up over the ranks.
        rows: The rows to send, each with one of its spans. Any other counts as empty.
        remark_count: How many numbers each entry has.
    """

    def __init__(
        self, remarks: Mapping[Entry, Sequence[float]], rows: Iterable[tuple[Row, str]], remark_count: int = 0
    ) -> None:
        said = [
            (entry.is_logged_here, entry.needs_transform, entry.transform is not None, *own)
            for entry, own in remarks.items()
        ]
        table = torch.tensor(said, dtype=torch.float64, device=CPU).view(len(said), 3 + remark_count)
        tallies = {row.labels[span]: row.tallies[span] for row, span in rows}
        extremes = {label: tally for label, tally in tallies.items() if tally.has_peak}
        self.parts = (
            KeyedPart([entry.label for entry in remarks], table),
            KeyedPart(list(tallies), copy_of(tallies.values())[:, SUM : SUM + 2]),
            KeyedPart(list(extremes), _peaks(copy_of(extremes.values()))[:, None], "max"),
        )
        self.snapshot = Snapshot(list(self.parts))
        self.transforms = {entry.name: entry.transform for entry in remarks}
        """As they are now, since the sheet may be read after later calls."""

    def read(self) -> dict[str, Reduced]:
        """By each entry's label. On a GPU it is a host sync."""
        said, sums, peaks = (part.values() for part in self.parts)
        found = {label: Reduced(int(row[0]), int(row[1]), int(row[2]), row[3:], {}) for label, row in said.items()}
        for label, (total, count) in sums.items():
            entry, span, group = parsed(label)
            if entry in found:
                found[entry].spans.setdefault(span, {})[group] = Sums(total, count, *peaks.get(label, ()))
        return found


parsed: Final = lru_cache(maxsize=1 << 15)(json.loads)
"""What a label stands for. Every report has the same labels, so they are remembered."""


def copy_of(tallies: Iterable[Tally]) -> Tensor:
    """``[tallies, ROW]``, where they are."""
    rows = [tally.data for tally in tallies]
    return stacked(rows) if rows else torch.zeros(0, ROW, dtype=torch.float64, device=CPU)


def sums_in(copy: Tensor) -> list[Sums]:
    """It reads what `copy_of` gave, which on a GPU is a host sync."""
    return [Sums(*row) for row in torch.cat([copy[:, SUM : SUM + 2], _peaks(copy)[:, None]], 1).tolist()]


def _peaks(copy: Tensor) -> Tensor:
    return torch.where(copy[:, NANS] > 0, torch.nan, copy[:, PEAK]) if len(copy) else copy[:, PEAK]


class Untransformed(NamedTuple):
    """A key's value over all ranks, with this rank's function for it and the entry on all ranks."""

    key: str
    value: float
    transform: Callable[[Tensor], Any] | None
    entry: Reduced


def transformed(values: Sequence[Untransformed], route: Route | None, *, may_share: bool) -> list[float | None]:
    """The final values, the same on every rank. None where a transform is needed and cannot be had.

    If it `may_share`, the ranks that have a transform tell those that lack it, in a collective that all must join.
    """
    ranks = 1 if route is None else route.group.size()
    results: list[float | None] = []
    shared: list[int] = []
    for index, (key, value, transform, entry) in enumerate(values):
        if not entry.needs_transform_on:
            results.append(value)
        elif entry.has_transform_on < ranks and not (entry.has_transform_on and may_share):
            results.append(None)
        else:
            results.append(-inf if transform is None else applied(key, transform, value))
            shared += [index] * (entry.has_transform_on < ranks)
    if shared:
        mine = torch.tensor([results[index] for index in shared], dtype=torch.float64, device=CPU)
        highest = NumberPart(Declared("results", "max", mine.shape, is_floating=True), mine)
        reduce_now([Snapshot([highest])], SyncSettings(route, _SHARING), verifies=True)
        for index, result in zip(shared, highest.tensor.tolist(), strict=True):
            results[index] = result
    return results


def applied(key: str, transform: Callable[[Tensor], Any], value: float) -> float:
    given = torch.scalar_tensor(value, dtype=torch.float64, device=CPU)
    try:
        result = torch.as_tensor(transform(given), dtype=torch.float64)
    except (ArithmeticError, ValueError) as error:
        # As `math.exp` does for a loss that has diverged, which must not end the run.
        warn_on_main(f"The `transform` of {key!r} raised {type(error).__name__}, so its value is NaN: {error}")
        return nan
    if result.numel() != 1:
        raise ValueError(f"The `transform` of {key!r} must give one number, got the shape {list(result.shape)}.")
    return float(result.item())
