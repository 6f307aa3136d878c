"""Cuts a run into intervals of steps, and reduces each behind training."""

from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any, Final, NamedTuple

import torchmetrics
from torchmetrics import Metric

from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.collection import MetricCollection, flattened, full_name, member_set_of
from ddp_metrics.core.member import Member
from ddp_metrics.core.member_set import PendingValues
from ddp_metrics.inputs import describe
from ddp_metrics.metrics.total import Total
from ddp_metrics.reporting.report import Report, flat_values
from ddp_metrics.sync.collectives import warm_up
from ddp_metrics.sync.groups import global_rank

# A rank that is this many reports ahead of its peers waits, rather than queue up collectives without end.
MAX_IN_FLIGHT: Final = 64
_BARE: Final = "metric"
# No member can have this key, because of the dot.
_TOKENS: Final = ".tokens"


class _InFlight(NamedTuple):
    pending: PendingValues
    step: int
    steps: int
    seconds: float


class Intervals:
    """An interval ends at each multiple of `every`. All ranks must `close` the same ones."""

    def __init__(self, metrics: Metric | MetricCollection, every: int, start: int, tokens: str | None = None) -> None:
        if isinstance(metrics, MetricCollection):
            self._collection, self._bare_name = metrics, None
        elif isinstance(metrics, Metric):
            self._bare_name = member_for(metrics).given_name or type(metrics).__name__
            self._collection = MetricCollection({_BARE: metrics}, name=self._bare_name)
        elif isinstance(metrics, torchmetrics.MetricCollection):
            raise TypeError(
                "`metrics` is torchmetrics' own MetricCollection, which cannot reduce in the background. Use "
                "ddp_metrics.MetricCollection, which takes the same arguments."
            )
        else:
            raise TypeError(f"`metrics` must be a metric or a ddp_metrics.MetricCollection, got {describe(metrics)}.")
        self._every, self.opened_at, self._opened_when = every, start, perf_counter()
        self._token_source = None if tokens is None else self._member_that_counts(tokens)
        self._in_flight: deque[_InFlight] = deque()

    @property
    def members(self) -> dict[str, Member]:
        members = dict(member_set_of(self._collection).members)
        return members if self._bare_name is None else {self._bare_name: members[_BARE]}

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

    def restart_clock(self) -> None:
        self._opened_when = perf_counter()

    def discard(self) -> None:
        """Reset all members but the running ones."""
        for member in self.members.values():
            member.end_interval()

    def close(self, step: int) -> None:
        """End the interval: start its one collective, and begin the next."""
        member_set = member_set_of(self._collection)
        if self._token_source is not None:
            member_set = member_set._replace(members={**member_set.members, _TOKENS: _count_of(self._token_source)})
        pending = member_set.values_later()
        self.discard()
        now = perf_counter()
        self._in_flight.append(_InFlight(pending, step, step - self.opened_at, now - self._opened_when))
        self.opened_at, self._opened_when = step, now

    def finished(self, wait_through: float = -1) -> Iterator[Report]:
        """The reports that are ready, oldest first. It waits for those up to the step `wait_through`."""
        queue = self._in_flight
        while queue and (queue[0].step <= wait_through or len(queue) > MAX_IN_FLIGHT or queue[0].pending.done()):
            pending, step, steps, seconds = queue.popleft()
            values, tokens = self._named(pending.wait_on_host())
            yield Report(
                step=step,
                values=flat_values(values),
                is_main=global_rank() == 0,
                steps_per_second=steps / seconds,
                tokens_per_second=None if tokens is None else tokens / seconds,
            )

    def _named(self, results: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        values = flattened(self._collection, results) if self._bare_name is None else {self._bare_name: results[_BARE]}
        return values, results.get(_TOKENS)

    def _member_that_counts(self, tokens: str) -> Metric:
        members = self.members
        shown = {full_name(self._collection, key): member for key, member in members.items()}
        if not isinstance(tokens, str) or (member := members.get(tokens, shown.get(tokens))) is None:
            raise ValueError(f"`tokens` must name one of the metrics {list(members)}, got {describe(tokens)}.")
        if not member.counts_an_interval:
            raise ValueError(
                f"`tokens` names {tokens!r}, a {type(member.metric).__name__}, whose count is not that of one "
                "interval. Name a member such as a MeanLoss that is updated with token counts or masks."
            )
        return member.metric


def _count_of(source: Metric) -> Member:
    """This rank's count as a metric that takes the same route, so that it travels in the same collective."""
    count = Total(
        name=_TOKENS,
        process_group=source.process_group,
        sync_on_compute=source.sync_on_compute,
        dist_sync_fn=source.dist_sync_fn,
        distributed_available_fn=source.distributed_available_fn,
        check_ranks=False,
    )
    count.update(source.metric_state["count"])  # type: ignore[arg-type]
    return member_for(count)
