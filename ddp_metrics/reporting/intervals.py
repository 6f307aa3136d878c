"""Cuts a run into intervals of steps, and reduces each while training goes on."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic, perf_counter, sleep
from typing import Any, Final, NamedTuple

from torch import Tensor
from torchmetrics import Metric

from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.collection import MetricCollection
from ddp_metrics.core.member import Member
from ddp_metrics.inputs import describe
from ddp_metrics.metrics.total import Total
from ddp_metrics.reporting.readings import PendingReading, Reading, ReportedMetrics, WarnOnce
from ddp_metrics.reporting.report import Report
from ddp_metrics.sync.collectives import warm_up
from ddp_metrics.sync.groups import global_rank

# A rank that is this many reports ahead of its peers waits, rather than queue up collectives without end.
MAX_IN_FLIGHT: Final = 64
# How long an exception is held up for reports that are on their way. The other ranks may be gone.
GRACE_SECONDS: Final = 2.0
# No member can have this key, because of the dot.
_TOKENS: Final = ".tokens"


class _InFlight(NamedTuple):
    reading: PendingReading
    step: int
    steps: int
    seconds: float


class Intervals:
    """An interval ends at each multiple of `every`. All ranks must `close` the same ones."""

    def __init__(self, metrics: Metric | MetricCollection, every: int, start: int, tokens: str | None = None) -> None:
        self.metrics, self.warn = ReportedMetrics(metrics), WarnOnce()
        self._every, self.opened_at, self._opened_when = every, start, perf_counter()
        self._token_source = None if tokens is None else self._member_that_counts(tokens)
        self._untimed_tokens: Tensor | float = 0.0
        self._may_hold_an_ended_interval = start > 0 and start % every == 0
        self._in_flight: deque[_InFlight] = deque()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 pickled the collection itself.
        if (collection := state.pop("_collection", None)) is not None:
            self.__init__(collection if state.pop("_bare_name") is None else collection["metric"], 1, 0)  # type: ignore[misc]
        vars(self).update(state)

    @property
    def members(self) -> dict[str, Member]:
        return self.metrics.members

    @property
    def due_at(self) -> int:
        return (self.opened_at // self._every + 1) * self._every

    @property
    def is_idle(self) -> bool:
        return not self._in_flight

    def warm_up(self) -> None:
        """Call it on every rank, so that the first report does not block on creating a communicator."""
        for _, member in sorted(self.members.items()):
            if (route := member.route()) is not None and route.gather is None:
                warm_up(route.group, member.metric.device)

    def close_restored(self) -> None:
        """Report an interval that had ended, but had not been reported, when the metrics were saved."""
        if self._may_hold_an_ended_interval:
            self._may_hold_an_ended_interval = False
            self.close(self.opened_at)

    def restart_clock(self) -> None:
        """What has been counted so far, as before a resume, took none of the time to come."""
        if self._token_source is not None:
            member_for(self._token_source).claim_loaded_totals()
            self._untimed_tokens = _count_on_this_rank(self._token_source)
        self._opened_when = perf_counter()

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        elapsed = perf_counter() - self._opened_when
        try:
            yield
        finally:
            self._opened_when = perf_counter() - elapsed

    def discard(self) -> None:
        """Reset all members but the running ones."""
        for member in self.members.values():
            member.end_interval()

    def close(self, step: int) -> None:
        """End the interval: start its one collective, and begin the next."""
        source = self._token_source
        reading = self.metrics.start_reading({} if source is None else {_TOKENS: self._timed_tokens(source)})
        self.discard()
        now = perf_counter()
        self._in_flight.append(_InFlight(reading, step, step - self.opened_at, now - self._opened_when))
        self.opened_at, self._opened_when, self._untimed_tokens = step, now, 0.0

    def finished(self, wait_through: float = -1) -> Iterator[tuple[Report, Reading]]:
        """The reports that are ready, oldest first. It waits for those up to the step `wait_through`."""
        queue = self._in_flight
        while queue and (queue[0].step <= wait_through or len(queue) > MAX_IN_FLIGHT or _is_done(queue[0])):
            pending, step, steps, seconds = queue.popleft()
            reading = pending.read(self.warn)
            if steps or reading.has_new_data:
                tokens = reading.extras.get(_TOKENS)
                speeds = (steps / seconds, None if tokens is None else tokens / seconds) if steps else (None, None)
                yield self.report_of(reading, step, *speeds), reading

    def report_of(self, reading: Reading, step: int, pace: float | None = None, tokens: float | None = None) -> Report:
        if not reading.has_any_data:
            self.warn(
                Reading,
                f"The report of {list(reading.values)!r:.200} at step {step} has no data. Update the metrics before "
                "each step is counted. If only some ranks have data, as the last stage of a pipeline does, the "
                "metrics' `process_group` must span those and rank 0.",
            )
        return Report(
            step=step,
            values=reading.values,
            is_main=global_rank() == 0,
            steps_per_second=pace,
            tokens_per_second=tokens,
        )

    def wait_briefly(self) -> None:
        """Give the reports that have been started a moment to arrive. It starts no collective."""
        deadline = monotonic() + GRACE_SECONDS
        while not all(map(_is_done, self._in_flight)) and monotonic() < deadline:
            sleep(0.005)

    def _member_that_counts(self, tokens: str) -> Metric:
        members = self.members
        known = {**self.metrics.members_by_full_name, **members}
        if not isinstance(tokens, str) or (member := known.get(tokens)) is None:
            raise ValueError(f"`tokens` must name one of the metrics {list(members)}, got {describe(tokens)}.")
        if not member.counts_an_interval:
            raise ValueError(
                f"`tokens` names {tokens!r}, a {type(member.metric).__name__}, whose count is not that of one "
                "interval. Name a member such as a MeanLoss that is updated with token counts or masks."
            )
        return member.metric

    def _timed_tokens(self, source: Metric) -> Member:
        """This rank's count as a metric that takes the same route, so that it travels in the same collective."""
        count = Total(
            name=_TOKENS,
            process_group=source.process_group,
            sync_on_compute=source.sync_on_compute,
            dist_sync_fn=source.dist_sync_fn,
            distributed_available_fn=source.distributed_available_fn,
            check_ranks=False,
        )
        count.update(_count_on_this_rank(source))
        count.update(-self._untimed_tokens)
        return member_for(count)


def _is_done(report: _InFlight) -> bool:
    return report.reading.pending.done()


def _count_on_this_rank(metric: Metric) -> Tensor:
    count = metric.metric_state["count"]
    assert isinstance(count, Tensor)
    return count.sum()
