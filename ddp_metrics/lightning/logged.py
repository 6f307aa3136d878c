"""What one key of `self.log` has been given on this rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from math import inf, isnan, nan
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ddp_metrics.core.member import Member
from ddp_metrics.core.results import Snapshot
from ddp_metrics.inputs import weighted
from ddp_metrics.kernels.cpu import COUNT, SUM
from ddp_metrics.kernels.devices import CPU, leading_device, widen
from ddp_metrics.kernels.rows import NANS, PEAK, cells_of
from ddp_metrics.state.bundle import Bundle
from ddp_metrics.state.tally import Tally
from ddp_metrics.state.weighted import PeakTally

NEVER: Final = -1
_SIGNS: Final = {"max": 1.0, "min": -1.0}
_ARGUMENTS: Final = {
    "loader": "the dataloader's index",
    "reduction": "`reduce_fx`",
    "has_transform": "having a `transform`",
    "metric_path": "the metric",
}


@dataclass(frozen=True)
class Key:
    """All that tells one logged thing from another. It is plain data, for other ranks and for checkpoints."""

    hook: str
    name: str
    loader: int | None
    suffix: str
    on_step: bool
    on_epoch: bool
    prog_bar: bool = field(compare=False)
    logger: bool = field(compare=False)
    """Where a value is shown may differ between ranks, and after a resume."""
    reduction: str
    """One of "mean", "sum", "max", "min", or "metric" for a metric object."""
    has_transform: bool
    ranks: tuple[int, ...] | None
    """The global ranks of its `sync_dist_group`."""
    metric_path: str | None

    @property
    def place(self) -> tuple[Any, ...]:
        """Two calls with the same must agree in all the rest."""
        return self.hook, self.name, self.suffix, self.ranks

    def differences(self, other: Key) -> str:
        """In the words of `self.log`'s arguments."""
        pairs = {
            each.name: (getattr(self, each.name), getattr(other, each.name)) for each in fields(self) if each.compare
        }
        return ", and ".join(
            f"{_ARGUMENTS.get(name, f'`{name}`')} is {mine!r} in one and {theirs!r} in another"
            for name, (mine, theirs) in pairs.items()
            if mine != theirs
        )

    def forked_name(self, *, on_step: bool) -> str:
        """As in Lightning, it tells step from epoch only where both are logged."""
        return self.name + ("_step" if on_step else "_epoch") * (self.on_step and self.on_epoch)


class Sums(NamedTuple):
    """What a number's value is worked out from. `peak` is the largest value times the sign, or NaN."""

    total: float = 0.0
    count: float = 0.0  # type: ignore[assignment]
    peak: float = -inf

    def merged(self, other: Sums) -> Sums:
        peak = nan if isnan(self.peak) or isnan(other.peak) else max(self.peak, other.peak)
        return Sums(self.total + other.total, self.count + other.count, peak)

    def value(self, reduction: str) -> float:
        if reduction == "sum":
            return self.total
        if not self.count > 0:
            return nan
        return self.total / self.count if reduction == "mean" else self.peak * _SIGNS[reduction]


def stacked_rows(tallies: Sequence[Tally]) -> Tensor:
    """A copy of them all, where they are."""
    device = leading_device([each.data for each in tallies])
    return torch.stack([widen(each.data, device) for each in tallies]) if tallies else torch.zeros(0, device=CPU)


def sums_of(rows: Tensor) -> list[Sums]:
    """It reads the rows, which on a GPU is a host sync."""
    return [Sums(row[SUM], row[COUNT], nan if row[NANS] else row[PEAK]) for row in rows.tolist()]


class Logged:
    def __init__(self, key: Key) -> None:
        self.key = key
        self.transform: Callable[[Tensor], Any] | None = None
        self.is_logged_here = False
        self.clear()

    def clear(self) -> None:
        self.step = NEVER
        """The latest step in which this rank logged it."""
        self.written_step = NEVER
        self.is_in_epoch = self.has_news = False
        """Whether this rank has logged it in this epoch, and since the epoch's value was last reduced."""
        self.step_value: tuple[int, Any] | None = None
        self.epoch_value: Any = None
        """These two are those of all ranks, as of the latest reduction."""


class LoggedNumber(Logged):
    def __init__(self, key: Key) -> None:
        self.step_tally, self.epoch_tally = (
            PeakTally(_SIGNS[key.reduction]) if key.reduction in _SIGNS else Tally() for _ in range(2)
        )
        self.tallies = [self.step_tally] * key.on_step + [self.epoch_tally] * key.on_epoch
        self.bundle = Bundle(self.tallies)
        self.is_mean, self.keeps_only_latest = key.reduction == "mean", key.name == "step"
        self._blank_cells = cells_of(self.step_tally.blank(CPU))
        super().__init__(key)

    def clear(self) -> None:
        super().clear()
        self.restored: Sums | None = None
        """All ranks' sums from before a resume."""
        self.epoch_tally.reset()

    def add(self, value: Any, weight: Any, step: int) -> None:
        # At once, though a launch shared by all keys would be cheaper: torch does not tell of every later change in
        # place, such as an all-reduce.
        if self.key.on_step and (self.step != step or self.keeps_only_latest):
            self._start_step(value, weight)
        else:
            self.bundle.add(value, weight)
        self.step, self.is_in_epoch, self.has_news = step, True, True

    def _start_step(self, value: Any, weight: Any) -> None:
        """Bad input must not cost the step before its value."""
        if (cells := self.step_tally.cells) is None:
            weighted(value, weight)
            self.step_tally.reset()
            self.bundle.add(value, weight)
            return
        before, cells[:] = cells.tobytes(), self._blank_cells
        try:
            self.bundle.add(value, weight)
        except (TypeError, ValueError):
            cells.cast("B")[:] = before
            raise


class LoggedMetric(Logged):
    def __init__(self, key: Key, member: Member) -> None:
        self.member = member
        super().__init__(key)

    def clear(self) -> None:
        super().clear()
        self.snapshot: Snapshot | None = None
        """The states of this rank's part of its latest step."""
        self.local_value: Any = None
        """For a metric that has no such states, its latest call's value."""
        self._wanted_step = NEVER
        self._updates_seen = 0

    def add(self, step: int) -> None:
        self.is_in_epoch = self.has_news = True
        if not self.key.on_step:
            return
        if self.member.has_global_steps:
            self._wanted_step = step
            self._look()
        else:
            self.local_value = self.member.step_value()
            self.step = self.step if self.local_value is None else step

    def catch_up(self, step: int) -> None:
        """Updates count towards their step whether they come before `self.log` or after it."""
        if self._wanted_step == step and self.member.metric.update_count > self._updates_seen:
            self._look()

    def _look(self) -> None:
        self.snapshot, self._updates_seen = self.member.snapshot_to_log(), self.member.metric.update_count
        self.step = NEVER if self.snapshot is None else self._wanted_step
