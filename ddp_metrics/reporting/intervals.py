"""Cuts a run into intervals of steps, and reduces each while training goes on."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from time import monotonic
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from ddp_metrics.core.collection import MetricCollection, member_set_of
from ddp_metrics.core.exact_member import ExactMember, exact_member_of
from ddp_metrics.core.member import Member, route_through
from ddp_metrics.core.results import Snapshot
from ddp_metrics.inputs import describe
from ddp_metrics.kernels.devices import CPU, stacked
from ddp_metrics.ledger.ledger import Ledger
from ddp_metrics.reporting.readings import Logged, PendingReading, Reading, ReportedMetrics
from ddp_metrics.reporting.report import Report
from ddp_metrics.reporting.stopwatch import Stopwatch
from ddp_metrics.state.keyed_part import Roster
from ddp_metrics.state.parts import Declared, NumberPart
from ddp_metrics.sync.collectives import warm_up
from ddp_metrics.sync.groups import global_rank, rank_and_size, ranks_of
from ddp_metrics.sync.payload import Route
from ddp_metrics.sync.rank_check import Agenda, leave
from ddp_metrics.sync.waiting import log, poll
from ddp_metrics.warn_once import WarnOnce

# A rank that is this many reports ahead of its peers waits, rather than queue up collectives without end.
MAX_IN_FLIGHT: Final = 64
# How long an exception is held up for reports that are on their way. The other ranks may be gone.
GRACE_SECONDS: Final = 2.0
_TOKENS: Final = Declared("tokens", "sum", torch.Size(), is_floating=True)


class _InFlight(NamedTuple):
    reading: PendingReading
    tokens: NumberPart | None
    step: int
    steps: int
    seconds: float
    restored_tokens: float


class TokenCounter:
    """The weight that updates give a metric on this rank from now on, whatever is reset or loaded in between."""

    def __init__(self, member: ExactMember) -> None:
        self.member = member
        member.claim_loaded_totals()
        self._correction = -self._count()
        member.around_replacing = self._ignoring

    def so_far(self) -> NumberPart:
        return NumberPart(_TOKENS, stacked([self._count(), self._correction]).sum())

    def stop(self) -> None:
        self.member.around_replacing = nullcontext

    @contextmanager
    def _ignoring(self) -> Iterator[None]:
        before = self._count()
        yield
        self._correction = stacked([before, -self._count(), self._correction]).sum()

    def _count(self) -> Tensor:
        count: Tensor = self.member.states.by_name["count"].read("count")
        return count.sum()


class Intervals:
    """An interval ends at each multiple of `every`. All ranks must `close` the same ones."""

    def __init__(
        self, metrics: Metric | MetricCollection | None, every: int, start: int, tokens: str | None = None
    ) -> None:
        self.metrics, self.warn = ReportedMetrics(metrics), WarnOnce()
        self.ledger: Ledger | None = None
        """Logged values to report beside the metrics."""
        self._logged: Logged | None = None
        self.stopwatch = Stopwatch()
        self._every, self.opened_at, self._opened_when = every, start, self.stopwatch.now()
        self.flops: tuple[float, float] | None = None
        """Those of one token, and the most that one device does in a second."""
        self.holds_restored_steps = False
        """Whether the open interval has steps from before a resume, which took none of its time."""
        self._restored_tokens = 0.0
        self._skipped_so_far: dict[str, float] = {}
        self._token_source = None if tokens is None else self._member_that_counts(tokens)
        self._logged_tokens = tokens if self._token_source is None else None
        self._token_counter: TokenCounter | None = None
        self._may_hold_an_ended_interval = start > 0 and start % every == 0
        self._in_flight: deque[_InFlight] = deque()
        self._rosters: dict[Any, Roster] = _new_rosters()

    def __getstate__(self) -> dict[str, Any]:
        # The ranks agree on their keys anew in each run.
        return {**vars(self), "_rosters": None, "_logged": None, "_token_counter": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 pickled the collection itself, and each release lacked the attributes of later ones.
        if (metrics := state.pop("_collection", None)) is not None and state.pop("_bare_name") is not None:
            metrics = metrics["metric"]
        self.__init__(metrics, 1, 0)  # type: ignore[misc]
        vars(self).update(state, _rosters=_new_rosters())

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
        self._rosters, device = _new_rosters(), CPU
        for _, member in sorted(self.members.items()):
            if (route := member.route()) is not None and route.gather is None:
                warm_up(route.group, device := member.metric.device)
        if self.ledger is not None:
            self._logged = Logged(self.ledger, self.metrics, f"every {self._every} from {self.opened_at}")
            if (route := self._logged.certain_route) is not None:
                warm_up(route.group, device)

    def close_restored(self) -> None:
        """Report an interval that had ended, but had not been reported, when the metrics were saved."""
        if self._may_hold_an_ended_interval:
            self._may_hold_an_ended_interval = False
            self.close(self.opened_at)

    def start_clock(self) -> None:
        """What has been counted so far, as before a resume, took none of the time to come."""
        if self._token_source is not None and (member := exact_member_of(self._token_source)) is not None:
            self._token_counter = TokenCounter(member)
        self._opened_when = self.stopwatch.now()

    def stop_clock(self) -> None:
        if self._token_counter is not None:
            self._token_counter.stop()
            self._token_counter = None

    def route_of_ledger(self) -> Route | None:
        return route_through(None, None) if self._logged is None else self._logged.route()

    def resume_at(self, step: int, *, is_inside_an_interval: bool, logged_counts: Mapping[str, float]) -> None:
        """The metrics and the ledger have just been loaded, the latter with these weights."""
        self.opened_at, self.holds_restored_steps, self._may_hold_an_ended_interval = step, is_inside_an_interval, False
        self._restored_tokens = logged_counts.get(self._logged_tokens or "", 0.0)
        if self._logged is not None:
            self.stop_clock()
            self.start_clock()

    def end_run(self) -> None:
        self.stop_clock()
        self._logged = None

    def discard(self) -> None:
        """Reset all but the running metrics."""
        for member in self.members.values():
            member.end_interval()
        if self.ledger is not None:
            self.ledger.clear()

    def close(self, step: int) -> None:
        """End the interval: start its one collective, and begin the next."""
        counter = self._token_counter
        tokens = None if counter is None else counter.so_far()
        extras = [] if counter is None or tokens is None else [(counter.member.route(), Snapshot([tokens]))]
        reading = PendingReading(self.metrics, self._logged, step, self._rosters, extras)
        self.stop_clock()
        self.discard()
        opened_when = self._opened_when
        self.start_clock()
        steps, seconds = step - self.opened_at, self._opened_when - opened_when
        self._in_flight.append(_InFlight(reading, tokens, step, steps, seconds, self._restored_tokens))
        self.opened_at, self.holds_restored_steps, self._restored_tokens = step, False, 0.0

    def finished(self, wait_through: float = -1) -> Iterator[tuple[Report, Reading]]:
        """The reports that are ready, oldest first. It waits for those up to the step `wait_through`."""
        queue = self._in_flight
        while queue and (queue[0].step <= wait_through or len(queue) > MAX_IN_FLIGHT or _is_done(queue[0])):
            ended = queue.popleft()
            reading = ended.reading.read(self.warn)
            if ended.steps and ended.seconds:
                tokens = self._tokens_in(ended, reading)
                speeds = ended.steps / ended.seconds, None if tokens is None else tokens / ended.seconds
                yield self.report_of(reading, ended.step, *speeds), reading
            elif ended.steps or reading.has_new_data:
                yield self.report_of(reading, ended.step), reading

    def _tokens_in(self, ended: _InFlight, reading: Reading) -> float | None:
        if ended.tokens is not None:
            with ended.reading.pending.beside_training():
                return float(ended.tokens.tensor)
        if (name := self._logged_tokens) is not None and name not in reading.logged_counts:
            self.warn(
                "tokens",
                f"`tokens` names {name!r}, which is none of the metrics {list(self.members)!r:.200} and has not been "
                "logged as a mean. So the report has no tokens per second.",
            )
        return reading.logged_counts[name] - ended.restored_tokens if name in reading.logged_counts else None

    def report_of(self, reading: Reading, step: int, pace: float | None = None, tokens: float | None = None) -> Report:
        if not reading.has_any_data:
            self.warn(
                Reading,
                f"The report of {list(reading.values)!r:.200} at step {step} has no data. Log values or update the "
                "metrics before each step is counted. If only some ranks have data, as the last stage of a pipeline "
                "does, the metrics' `process_group` must span those and rank 0.",
            )
        self._warn_of_skipped_values(reading, step)
        mfu = None
        if self.flops is not None and tokens is not None:
            mfu = tokens * self.flops[0] / (self.flops[1] * rank_and_size(None)[1])
        return Report(
            step=step,
            values=reading.values,
            is_main=global_rank() == 0,
            steps_per_second=pace,
            tokens_per_second=tokens,
            mfu=mfu,
        )

    def _warn_of_skipped_values(self, reading: Reading, step: int) -> None:
        # A running metric's count covers earlier reports too.
        new = {name: count - self._skipped_so_far.get(name, 0) for name, count in reading.skipped.items()}
        if reading.skipped:
            running = {name for name, member in self.metrics.members_by_full_name.items() if member.spans_reports}
            self._skipped_so_far.update({name: count for name, count in reading.skipped.items() if name in running})
        listed = ", ".join(f"{count:.0f} from {name!r}" for name, count in new.items() if count > 0)
        if listed and global_rank() == 0:
            log.warning("The report at step %d leaves out NaN or infinite values: %s.", step, listed)

    def wait_briefly(self) -> None:
        """Give the reports that have been started a moment to arrive. It starts no collective."""
        poll(lambda: all(map(_is_done, self._in_flight)), monotonic() + GRACE_SECONDS)

    def leave(self) -> None:
        """Call it on every rank after the last report.

        New keys travel through the store, and the process that hosts that must not end before all have read them.
        """
        routes = {key: member.route() for key, member in member_set_of(self.metrics.collection).members.items()}
        # The ledger's rosters go by numbers, and its route is all ranks.
        world = route_through(None, None)
        with_letters = [routes.get(key, world) for key, roster in self._rosters.items() if roster.has_learnt]
        for route in dict.fromkeys(filter(None, with_letters)):
            leave(ranks_of(route.group), Agenda("The last report"))

    def _member_that_counts(self, tokens: str) -> Metric | None:
        """None for a name that is yet to be logged."""
        if not isinstance(tokens, str):
            raise ValueError(f"`tokens` must name one of the metrics or a logged mean, got {describe(tokens)}.")
        if (member := {**self.metrics.members_by_full_name, **self.members}.get(tokens)) is None:
            return None
        if not member.counts_an_interval:
            raise ValueError(
                f"`tokens` names {tokens!r}, a {type(member.metric).__name__}, whose count is not that of one "
                "interval. Name a member such as a MeanLoss that is updated with token counts or masks."
            )
        return member.metric


def _new_rosters() -> dict[Any, Roster]:
    return defaultdict(partial(Roster, lag=MAX_IN_FLIGHT))


def _is_done(report: _InFlight) -> bool:
    return report.reading.pending.done()
