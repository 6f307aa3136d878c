"""Cuts a run into intervals of steps, and reduces each behind training."""

from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any, Final, NamedTuple

from torchmetrics import Metric

from ddp_metrics.kernels.inputs import describe
from ddp_metrics.metrics.base import ExactMetric
from ddp_metrics.metrics.collection import MetricCollection
from ddp_metrics.metrics.keyed_mean import KeyedMean
from ddp_metrics.metrics.reduction import PendingResult, route_of
from ddp_metrics.metrics.total import Total
from ddp_metrics.reporting.report import Report, flat_values
from ddp_metrics.sync.collectives import warm_up
from ddp_metrics.sync.groups import global_rank

# A rank that is this many reports ahead of its peers waits, rather than queue up collectives without end.
MAX_IN_FLIGHT: Final = 64
_BARE: Final = "metric"
# No member can have this key, because of the dot.
_TOKENS: Final = ".tokens"


def is_running(metric: Metric) -> bool:
    """Whether the metric spans reports and epochs, and so is not reset with them."""
    return isinstance(metric, ExactMetric) and metric._is_running


class _InFlight(NamedTuple):
    pending: PendingResult
    step: int
    steps: int
    seconds: float


class Intervals:
    """An interval ends at each multiple of `every`. All ranks must `close` the same ones."""

    def __init__(self, metrics: Metric | MetricCollection, every: int, start: int, tokens: str | None = None) -> None:
        if isinstance(metrics, MetricCollection):
            self._collection, self._bare_name = metrics, None
        elif isinstance(metrics, Metric):
            self._bare_name = (metrics.name if isinstance(metrics, ExactMetric) else None) or type(metrics).__name__
            self._collection = MetricCollection({_BARE: metrics}, name=self._bare_name)
        else:
            raise TypeError(f"`metrics` must be a metric or a ddp_metrics.MetricCollection, got {describe(metrics)}.")
        self._every, self.opened_at, self._opened_when = every, start, perf_counter()
        self._token_source = None if tokens is None else self._member_that_counts(tokens)
        self._in_flight: deque[_InFlight] = deque()

    @property
    def members(self) -> dict[str, Metric]:
        members: dict[str, Any] = dict(self._collection._modules)
        return members if self._bare_name is None else {self._bare_name: members[_BARE]}

    @property
    def due_at(self) -> int:
        return (self.opened_at // self._every + 1) * self._every

    @property
    def is_idle(self) -> bool:
        return not self._in_flight

    def warm_up(self) -> None:
        """Call it on every rank, so that the first report does not block on creating a communicator."""
        for _, metric in sorted(self.members.items()):
            if (route := route_of(metric, "value")) is not None and route.gather is None:
                warm_up(route.group, metric.device)

    def restart_clock(self) -> None:
        self._opened_when = perf_counter()

    def discard(self) -> None:
        """Reset all members but the running ones."""
        for metric in self.members.values():
            if not is_running(metric):
                metric.reset()

    def close(self, step: int) -> None:
        """End the interval: start its one collective, and begin the next."""
        collection = self._collection
        members: dict[str, Any] = dict(collection._modules)
        if self._token_source is not None:
            members[_TOKENS] = _count_of(self._token_source)
        pending = PendingResult(collection._start(members, "value", blocking=False), self._named)
        self.discard()
        now = perf_counter()
        self._in_flight.append(_InFlight(pending, step, step - self.opened_at, now - self._opened_when))
        self.opened_at, self._opened_when = step, now

    def finished(self, wait_through: float = -1) -> Iterator[Report]:
        """The reports that are ready, oldest first. It waits for those up to the step `wait_through`."""
        queue = self._in_flight
        while queue and (queue[0].step <= wait_through or len(queue) > MAX_IN_FLIGHT or queue[0].pending.done()):
            pending, step, steps, seconds = queue.popleft()
            values, tokens = pending._result_on_host()
            yield Report(
                step=step,
                values=flat_values(values),
                is_main=global_rank() == 0,
                steps_per_second=steps / seconds,
                tokens_per_second=None if tokens is None else tokens / seconds,
            )

    def _named(self, results: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        values = self._collection._flatten(results) if self._bare_name is None else {self._bare_name: results[_BARE]}
        return values, results.get(_TOKENS)

    def _member_that_counts(self, tokens: str) -> ExactMetric:
        members = self.members
        shown = {self._collection._set_name(key): metric for key, metric in members.items()}
        if not isinstance(tokens, str) or (member := members.get(tokens, shown.get(tokens))) is None:
            raise ValueError(f"`tokens` must name one of the metrics {list(members)}, got {describe(tokens)}.")
        counts_interval = isinstance(member, ExactMetric) and member._table.keep == 1 and not member._is_running
        if not isinstance(member, ExactMetric) or not counts_interval or isinstance(member, KeyedMean):
            raise ValueError(
                f"`tokens` names {tokens!r}, a {type(member).__name__}, whose count is not that of one interval. Name "
                "a member such as a MeanLoss that is updated with token counts or masks."
            )
        return member


def _count_of(source: ExactMetric) -> Total:
    """This rank's count as a metric that takes the same route, so that it travels in the same collective."""
    count = Total(
        name=_TOKENS,
        process_group=source.process_group,
        sync_on_compute=source.sync_on_compute,
        dist_sync_fn=source.dist_sync_fn,
        distributed_available_fn=source.distributed_available_fn,
        check_ranks=False,
    )
    count.update(source.count)
    return count
