"""What one key of `self.log` has been given on this rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, isnan, nan
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ddp_metrics.core.member import Member
from ddp_metrics.core.results import Snapshot
from ddp_metrics.inputs import Operand, weighted
from ddp_metrics.kernels.cpu import COUNT, SUM
from ddp_metrics.kernels.devices import CPU, leading_device, widen
from ddp_metrics.kernels.rows import NANS, PEAK, cells_of
from ddp_metrics.lightning.compat import warn_on_main
from ddp_metrics.state.bundle import Addition, Bundle, commit_together
from ddp_metrics.state.tally import Tally
from ddp_metrics.state.weighted import PeakTally

NEVER: Final = -1
_SIGNS: Final = {"max": 1.0, "min": -1.0}


class Key(NamedTuple):
    """All that tells one logged thing from another. It is plain data, for other ranks and for checkpoints."""

    hook: str
    name: str
    loader: int | None
    suffix: str
    on_step: bool
    on_epoch: bool
    prog_bar: bool
    logger: bool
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
        self.written_step = NEVER
        self.clear()

    def clear(self) -> None:
        self.step = NEVER
        """The latest step in which this rank logged it."""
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
        self.needs_copies: bool | None = None
        """Whether the user changes its tensors in place after logging them. None until that has been seen."""
        self._blank = self.step_tally.blank(CPU)
        self._blank_cells = cells_of(self._blank)
        super().__init__(key)

    def clear(self) -> None:
        super().clear()
        self.restored: Sums | None = None
        """All ranks' sums from before a resume."""
        self.epoch_tally.reset()

    def add(self, value: Any, weight: Any, step: int, queue: ScalarQueue) -> None:
        starts_step = self.step != step or self.keeps_only_latest
        cells = self.tallies[0].cells
        is_on_host = (not isinstance(value, Tensor) or value.is_cpu) and (
            not isinstance(weight, Tensor) or weight.is_cpu
        )
        if cells is not None and is_on_host and not queue.waiting:
            if starts_step and self.key.on_step:
                cells[:] = self._blank_cells
            self.bundle.add(value, weight)
        else:
            queue.add(self, *weighted(value, weight), starts_step=starts_step and self.key.on_step)
        self.step, self.is_in_epoch, self.has_news = step, True, True

    def blank(self) -> Tensor:
        """An empty step, on the tally's device."""
        if self._blank.device != self.step_tally.device:
            self._blank = self.step_tally.blank(self.step_tally.device)
        return self._blank


class _Waiting(NamedTuple):
    logged: LoggedNumber
    value: Operand
    weight: Operand
    starts_step: bool
    is_copied: bool
    watched: list[tuple[Tensor, int]]
    """The user's tensors, with how often each had been changed in place."""


class ScalarQueue:
    """Scalars on a GPU wait here for the end of the batch, so that any number of them share a few launches."""

    def __init__(self) -> None:
        self.waiting: list[_Waiting] = []

    def add(self, logged: LoggedNumber, value: Operand, weight: Operand, *, starts_step: bool) -> None:
        tensors = [each for each in (value, weight) if isinstance(each, Tensor)]
        if any(each.numel() != 1 for each in tensors):
            if any(each.logged is logged for each in self.waiting):
                self.flush()
            if starts_step:
                logged.step_tally.reset()
            Addition(logged.tallies, value, weight)()
            return
        # A copy is a launch, so it is made only where the user may change the tensor before the batch ends. Under
        # inference mode there is no telling.
        watched = [(each.detach(), _version(each)) for each in tensors if not each.is_inference()]
        copies = logged.needs_copies is not False or len(watched) < len(tensors)
        value, weight = (_kept(each, copies=copies) for each in (value, weight))
        self.waiting.append(_Waiting(logged, value, weight, starts_step, copies, watched))

    def flush(self) -> None:
        waiting, self.waiting = self.waiting, []
        while waiting:
            # One launch can add to a tally only once.
            first: dict[int, _Waiting] = {}
            waiting = [each for each in waiting if first.setdefault(id(each.logged), each) is not each]
            if starting := [each.logged for each in first.values() if each.starts_step]:
                _empty_steps(starting)
            intact = [each for each in first.values() if _is_intact(each)]
            commit_together(
                [Addition([tally], each.value, each.weight) for each in intact for tally in each.logged.tallies]
            )


def _empty_steps(numbers: list[LoggedNumber]) -> None:
    # torch has no public way to fill many tensors in one launch.
    torch._foreach_copy_([each.step_tally.data for each in numbers], [each.blank() for each in numbers])


def _version(tensor: Tensor) -> int:
    return tensor._version  # noqa: SLF001 - torch has no public way to tell a change in place


def _kept(operand: Operand, *, copies: bool) -> Operand:
    if not isinstance(operand, Tensor):
        return operand
    if operand.is_cpu:
        return float(operand.item())
    return operand.detach().clone() if copies else operand.detach()


def _is_intact(waiting: _Waiting) -> bool:
    logged = waiting.logged
    has_changed = any(_version(tensor) != version for tensor, version in waiting.watched)
    logged.needs_copies = logged.needs_copies or has_changed
    if has_changed and not waiting.is_copied:
        warn_on_main(
            f"The tensor logged as {logged.key.name!r} was changed in place afterwards, which it had not been before. "
            "That one value is left out, and later ones are copied."
        )
    return waiting.is_copied or not has_changed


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
        self._updates = NEVER

    def add(self, step: int) -> None:
        self.is_in_epoch = self.has_news = True
        member, updates = self.member, self.member.metric.update_count
        if not self.key.on_step:
            return
        if not member.has_global_steps:
            self.local_value = member.step_value()
            self.step = self.step if self.local_value is None else step
        # Logging it twice must not count an update twice. Those in a compiled step leave the count at 0.
        elif (self.step != step or updates != self._updates or not updates) and (new := member.snapshot_to_log()):
            if self.snapshot is None or self.step != step or member.shows_totals_on_step:
                self.snapshot = new
            else:
                self.snapshot.absorb(new)
            self.step, self._updates = step, updates
