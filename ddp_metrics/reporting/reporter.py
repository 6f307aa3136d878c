"""Periodic reports from a raw training loop."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any, Final

from torch import Tensor
from torch.compiler import is_compiling
from torchmetrics import Metric

from ddp_metrics.core.collection import MetricCollection
from ddp_metrics.core.reduction import uncompiled
from ddp_metrics.inputs import Value, describe, whole_number
from ddp_metrics.ledger.ledger import Ledger
from ddp_metrics.reporting.formatting import line_of
from ddp_metrics.reporting.intervals import Intervals
from ddp_metrics.reporting.output import TerminalLine, is_on_a_terminal, log_line
from ddp_metrics.reporting.readings import Logged, PendingReading, Reading, ReportedMetrics
from ddp_metrics.reporting.report import Report
from ddp_metrics.reporting.wildcards import checked_wildcards, matching
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.groups import global_rank, is_distributed, rank_and_size

if TYPE_CHECKING:
    from typing_extensions import Self

# `on_report` runs a fixed number of steps after its report, not whenever the result arrives. That way all ranks run it
# at the same step, and it may stop the run or save a checkpoint.
MAX_LAG: Final = 10
_SPEEDS: Final = ("steps_per_second", "tokens_per_second", "mfu")


class Reporter:
    """Every `every` optimizer steps, and for the remainder on exit, reports values over all ranks without blocking.

    The values are what `log` was given since the last report, and those of `metrics`. Use it on every rank. Global
    rank 0 shows one line on a terminal, and otherwise logs one for each report. A report resets the metrics, except the
    running ones: `WindowedMean`, `MovingAverage` and `Total`.

    Args:
        metrics: A metric or a `MetricCollection`, if there are any.
        every: Optimizer steps between reports.
        total: The run's optimizer steps; see `optimizer_steps`.
        start: The step that the run resumes from.
        tokens: The logged mean or the member whose count is a number of tokens, for tokens per second.
        writer: A TensorBoard `SummaryWriter`, or a function `write(values, step)` such as `mlflow.log_metrics`. Global
            rank 0's gets each report as soon as it is there.
        on_report: Called with each `Report`, on every rank at the same step, at most `every` or 10 steps after it.
        show: Wildcards that choose the values in the line, and their order. By default it has all, the scalars first.
        log_speed: Whether the writer also gets `speed/steps_per_second` and, given `tokens`, `speed/tokens_per_second`.
        flops_per_token: The model's FLOPs for one token, forward and backward. It needs `tokens` and `peak_flops`, and
            adds the model FLOPs utilization to the line, to each `Report`, and with the speeds to the writer.
        peak_flops: The most FLOPs that one device does in a second.

    >>> with Reporter(every=2, on_report=lambda report: print(report.step, report.values)) as reporter:
    ...     for loss in (1.0, 3.0, 4.0):
    ...         reporter.log("loss", loss)
    ...         reporter.step()
    2 {'loss': 2.0}
    3 {'loss': 4.0}
    """

    def __init__(
        self,
        metrics: Metric | MetricCollection | None = None,
        *,
        every: int,
        total: int | None = None,
        start: int = 0,
        tokens: str | None = None,
        writer: Any = None,
        on_report: Callable[[Report], object] | None = None,
        show: str | Sequence[str] | None = None,
        log_speed: bool = False,
        flops_per_token: float | None = None,
        peak_flops: float | None = None,
    ) -> None:
        every = whole_number(every, "every", least=1)
        self._total = None if total is None else whole_number(total, "total", least=0)
        self._step = whole_number(start, "start", least=0)
        if writer is not None and not hasattr(writer, "add_scalar") and not callable(writer):
            raise TypeError(f"`writer` must be a SummaryWriter or a function (values, step), got {describe(writer)}.")
        if on_report is not None and not callable(on_report):
            raise TypeError(f"`on_report` must be a function or None, got {describe(on_report)}.")
        self._patterns = None if show is None else checked_wildcards(show, "show")
        if not isinstance(log_speed, bool):
            raise TypeError(f"`log_speed` must be True or False, got {describe(log_speed)}.")
        self._intervals = Intervals(metrics, every, self._step, tokens)
        self._intervals.flops = _checked_flops(flops_per_token, peak_flops, tokens)
        self._logs_speed = log_speed or self._intervals.flops is not None
        self._was_loaded_alone = False
        """Whether it was loaded with no process group, so that every process took the logged sums."""
        self._ledger = self._intervals.ledger = Ledger(self._intervals.metrics)
        """Where `log` goes: training's ledger, or that of the evaluation under way."""
        self._writer, self._on_report, self._lag = writer, on_report, min(every, MAX_LAG)
        self._terminal: TerminalLine | None = None
        self._unwritten: deque[tuple[Report, Reading]] = deque()
        self._undelivered: deque[Report] = deque()
        self._is_open = False
        self._busy_at = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier releases pickled one without these.
        vars(self).update(
            {"_patterns": None, "_unwritten": deque(), "_logs_speed": False, "_was_loaded_alone": False, **state}
        )
        if "_ledger" not in state:
            self._ledger = self._intervals.ledger = Ledger(self._intervals.metrics)

    def __enter__(self) -> Self:
        if self._is_open:
            raise RuntimeError("This Reporter is already in use by another `with` block.")
        self._claim_loaded_sums()
        self._intervals.warm_up()
        self._intervals.close_restored()
        self._is_open = True
        if global_rank() == 0 and is_on_a_terminal():
            self._terminal = TerminalLine(self._step, self._total)
        self._intervals.start_clock()
        return self

    def _claim_loaded_sums(self) -> None:
        if self._was_loaded_alone and is_distributed():
            self._was_loaded_alone = False
            if global_rank() != 0:
                self._ledger.clear()

    def log(
        self,
        name: str,
        value: Value,
        weight: Value | None = None,
        *,
        reduce_fx: str | Callable[..., Any] = "mean",
        transform: Callable[[Tensor], Any] | None = None,
        group: str | Sequence[str] | None = None,
    ) -> None:
        """Add to a value of the next report, or inside `evaluating` of that evaluation's. It waits for nothing.

        A name needs no declaring, and may be logged on some ranks or at some steps only. It spans all ranks, so log a
        value that several ranks share on one of them, or with weight 0 on the others.

        Args:
            name: The key.
            value: A number, or a tensor with any number of them.
            weight: What a mean is over, such as its number of tokens; or a mask or weights for many values. With
                none, each element weighs 1.
            reduce_fx: "mean", "sum", "max" or "min", over all calls and ranks.
            transform: A function applied last, to the reduced value, such as `torch.exp` for a perplexity.
            group: A name, or a list with a name for each row of `value`. Each is reported as ``name/group``.

        >>> with Reporter(every=1, writer=print) as reporter:
        ...     reporter.log("loss", [1.0, 2.0, 6.0], weight=[3, 1, 1], group=["code", "web", "code"])
        ...     reporter.step()
        {'loss/code': 2.25, 'loss/web': 2.0} 1
        """
        if is_compiling():
            uncompiled(lambda: self._ledger.log(name, value, weight, reduce_fx, transform, group))
        else:
            self._ledger.log(name, value, weight, reduce_fx, transform, group)

    def step(self, number: int | None = None) -> None:
        """Call it after each optimizer step, or at any time with the framework's own count of them."""
        if number is None:
            number = self._step + 1
        elif type(number) is not int or number < self._step:
            number = whole_number(number, "number", least=self._step)
        if number == self._step:
            return
        if number >= self._busy_at:
            self._work(number)
        else:
            self._step = number

    def paused(self) -> AbstractContextManager[None]:
        """A context whose time does not count towards the speed, as for saving a checkpoint."""
        return self._intervals.stopwatch.paused()

    @contextmanager
    def evaluating(self, metrics: Metric | MetricCollection | None = None) -> Iterator[dict[str, float]]:
        """Stop the clock for an evaluation. At the block's end, report it at the current step.

        Use it on every rank. Only what is logged or updated inside the block counts, and `metrics` are reset before
        and after. The report has reached the line, the writer and `on_report` when the block is left. By then the
        dict that `as` names has its values, on every rank.

        Args:
            metrics: A metric or a `MetricCollection`, with other names than those of training.

        >>> from ddp_metrics import MeanLoss
        >>> loss, val_loss = MeanLoss(name="loss"), MeanLoss(name="val/loss")
        >>> with Reporter(loss, every=1, writer=print) as reporter:
        ...     loss.update(2.0)
        ...     reporter.step()
        ...     with reporter.evaluating(val_loss) as scores:
        ...         val_loss.update(3.0)
        {'loss': 2.0} 1
        {'val/loss': 3.0} 1
        >>> scores
        {'val/loss': 3.0}
        """
        self._require_open("Use `evaluating`")
        evaluated, intervals = ReportedMetrics(metrics), self._intervals
        scores: dict[str, float] = {}
        self._check_apart_from_training(evaluated)
        # Or they would show only once the evaluation is over.
        self._show(wait_through=inf)
        with self.paused():
            # A clone of training's metrics holds whatever they had counted or loaded by then.
            reset = evaluated.collection.reset
            reset()
            outer, self._ledger = self._ledger, Ledger(evaluated)
            try:
                logged = Logged(self._ledger, evaluated, f"evaluation at {self._step}")
                yield scores
                reading = PendingReading(evaluated, logged, self._step).read(intervals.warn)
            finally:
                self._ledger = outer
                reset()
            of_training = {*intervals.metrics.members_by_full_name, *outer.keys}
            self._warn_of_shared_names(sorted(reading.values.keys() & of_training))
            # Wildcards that were written for training's names would leave this line empty.
            patterns = None if self._patterns and not matching(reading.values, self._patterns) else self._patterns
            report = intervals.report_of(reading, self._step)
            scores.update(report.values)
            self._undelivered += [report] * (self._on_report is not None)
            try:
                self._write(report, reading, patterns, terminal=None)
            finally:
                self._deliver(through=inf)

    def _check_apart_from_training(self, evaluated: ReportedMetrics) -> None:
        training = self._intervals.metrics.members_by_full_name
        in_use = {id(metric) for member in training.values() for metric in (member.metric, *member.inner_metrics)}
        for name, member in evaluated.members_by_full_name.items():
            if not in_use.isdisjoint(map(id, (member.metric, *member.inner_metrics))):
                raise ValueError(
                    f"The metric {name!r} is one of training's, so their data would be mixed. Evaluate with a "
                    '`clone()`, such as `metrics.clone(prefix="val/")`.'
                )
        self._warn_of_shared_names(sorted(evaluated.members_by_full_name.keys() & training.keys()))

    def _warn_of_shared_names(self, names: Iterable[str]) -> None:
        for name in names:
            self._intervals.warn(
                ("shared name", name),
                f"Training and evaluation both report a {name!r}, so a tracker draws them as one curve. Give the "
                'evaluation\'s another `name`, or a `prefix` such as "val/".',
            )

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                if self._step > self._intervals.opened_at or self._intervals.holds_restored_steps:
                    self._intervals.close(self._step)
                elif late := self._ledger.keys_with_weight():
                    self._intervals.warn(
                        "late",
                        f"{late!r:.200} was logged after the last `step()`, so it is in no report. Log it before that "
                        "call, or inside `evaluating()`.",
                        on_any_rank=True,
                    )
                try:
                    self._show(wait_through=inf)
                    self._intervals.leave()
                finally:
                    self._deliver(through=inf)
            else:
                # The other ranks may be gone: start nothing, and leave the first error in view.
                with suppress(SyncError):
                    self._intervals.wait_briefly()
                    self._show()
        finally:
            self._is_open, self._busy_at = False, 0
            self._intervals.end_run()
            if self._terminal is not None:
                self._terminal.close()
                self._terminal = None
            if global_rank() == 0 and hasattr(self._writer, "flush"):
                self._writer.flush()

    def _require_open(self, advice: str) -> None:
        if not self._is_open:
            raise RuntimeError(f"{advice} inside `with Reporter(...) as reporter:`, which reports the last steps.")

    def _work(self, step: int) -> None:
        self._require_open("Call `step()`")
        self._step, intervals = step, self._intervals
        if step >= intervals.due_at:
            intervals.close(step)
        self._busy_at = step + 1
        try:
            self._show(wait_through=-1 if self._on_report is None else step - self._lag)
        finally:
            # Also if the writer has raised, or rank 0 would run `on_report` a step later than the others.
            self._deliver(through=step if rank_and_size(None)[1] == 1 else step - self._lag)
        if intervals.is_idle and not self._undelivered:
            self._busy_at = intervals.due_at

    def _show(self, wait_through: float = -1) -> None:
        # All are read before any is written, since the writer may raise.
        try:
            for report, reading in self._intervals.finished(wait_through):
                self._unwritten.append((report, reading))
                self._undelivered += [report] * (self._on_report is not None)
        finally:
            while self._unwritten:
                report, reading = self._unwritten.popleft()
                self._warn_if_nothing_is_shown(reading)
                self._write(report, reading, self._patterns, self._terminal)

    def _warn_if_nothing_is_shown(self, reading: Reading) -> None:
        warn, patterns = self._intervals.warn, self._patterns
        if patterns and reading.values and "show" not in warn and not matching(reading.values, patterns):
            warn("show", f"`show={patterns!r}` matches none of the values, such as {list(reading.values)[:5]!r}.")

    def _write(self, report: Report, reading: Reading, show: list[str] | None, terminal: TerminalLine | None) -> None:
        if not report.is_main:
            return
        line = line_of(report, reading, self._total, show)
        if terminal is None:
            log_line(line.fields)
        else:
            terminal.show(report.step, line)
        values = reading.with_data
        if self._logs_speed:
            speeds = {f"speed/{name}": getattr(report, name) for name in _SPEEDS}
            values = {**{name: speed for name, speed in speeds.items() if speed is not None}, **values}
        if hasattr(self._writer, "add_scalar"):
            for name, value in values.items():
                self._writer.add_scalar(name, value, report.step)
        elif self._writer is not None and values:
            self._writer(values, report.step)

    def _deliver(self, through: float) -> None:
        while self._on_report is not None and self._undelivered and self._undelivered[0].step <= through:
            self._on_report(self._undelivered.popleft())


def _checked_flops(per_token: Any, peak: Any, tokens: str | None) -> tuple[float, float] | None:
    if per_token is None and peak is None:
        return None
    if per_token is None or peak is None or tokens is None:
        raise ValueError("The model FLOPs utilization needs all of `flops_per_token`, `peak_flops` and `tokens`.")
    for name, flops in [("flops_per_token", per_token), ("peak_flops", peak)]:
        if isinstance(flops, bool) or not isinstance(flops, Real) or not 0 < float(flops) < inf:
            raise ValueError(f"`{name}` must be a positive number, got {describe(flops)}.")
    return float(per_token), float(peak)
