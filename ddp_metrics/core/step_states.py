"""Adds up a metric's updates within one optimizer step, for its value on step."""

from __future__ import annotations

from typing import Any, Final

from torch.compiler import is_compiling
from torchmetrics import Metric

from ddp_metrics.core.exact_member import ExactMember, exact_member_of
from ddp_metrics.core.results import Snapshot
from ddp_metrics.core.stock_member import StockMember, is_plain_stock
from ddp_metrics.core.stock_sync import WatchedCompute

_MOST_TO_COPY: Final = 4096


def step_states_of(metric: Metric) -> StepStates | StockStepStates | None:
    """None for a metric whose steps cannot be reduced over the ranks later."""
    if (member := exact_member_of(metric)) is not None:
        return StepStates(member) if not member.inner_metrics and member.states.add_up_over_batches else None
    syncs_only_on_step = metric.dist_sync_on_step and not metric.sync_on_compute
    if not is_plain_stock(metric) or type(metric).forward is not Metric.forward or syncs_only_on_step:
        return None
    return StockStepStates(stock) if (stock := StockMember(metric)).adds_up_over_batches else None


class StockStepStates:
    """The same as `StepStates` for a stock metric. It keeps the states that each call works out for its batch."""

    is_whole = may_be_wanted = True

    def __init__(self, member: StockMember) -> None:
        self._member, self._watched = member, WatchedCompute.of(member.metric)
        self._snapshot: Snapshot | None = None
        # A metric that is built in a step is first seen after its call.
        is_called_once = member.metric.update_count == 1 and member.step_value() is not None
        self._batches = self._watched.batches = [member.metric.metric_state] if is_called_once else []

    def start_batch(self, *, is_new_step: bool) -> None:
        self._watched.batches = self._batches
        if is_new_step:
            self._batches.clear()
            self._snapshot = None

    def so_far(self) -> Snapshot | None:
        for states in self._batches:
            batch = self._member.snapshot_of(states, 1)
            if self._snapshot is None:
                self._snapshot = batch
            else:
                self._snapshot.absorb(batch)
        self._batches.clear()
        return self._snapshot

    def empty(self) -> Snapshot:
        return self._member.empty_snapshot()

    def value_of(self, snapshot: Snapshot) -> Any:
        return self._member.evaluate_step(snapshot)

    def stop(self) -> None:
        self._watched.batches = None


class StepStates:
    """The states of one loop's running step. Training and validation each have their own, even for one metric.

    A built-in metric keeps its latest update apart, so that is taken before the next one. A user's metric does the same
    only once its step has been asked for, since that may mean running its `update` twice. Until then, the step is
    what its states have gained since the step began.
    """

    def __init__(self, member: ExactMember) -> None:
        self._member, self._log = member, member.states.log
        self._is_wanted = self._has_traced_batch = False
        self.may_be_wanted = True
        """Whether a copy of the states at the start of each step is worth its cost, in case that step is asked for."""
        self._begin_step()
        # What the metric holds already is of unknown steps.
        self._updates_seen = self._updates_before = 0

    def _begin_step(self) -> None:
        self._snapshot: Snapshot | None = None
        self._at_start: dict[str, Any] | None = None
        self._updates_seen = self._updates_before = self._log.count
        self.is_whole = True
        """False if some of the step's updates were not kept, so that it has no right value."""

    def start_batch(self, *, is_new_step: bool) -> None:
        if self._member.shows_totals_on_step:
            return
        self._has_traced_batch = False
        if self._log.watcher != self._before_update:
            # Another loop has run since. What the metric has taken in the meantime is that loop's.
            if self._log.watcher is not None:
                self._log.watcher()
            if self._log.count != self._updates_seen:
                self._at_start = None
            self._log.set_watcher(self._before_update)
            self._updates_seen = self._log.count
        if is_new_step:
            self._begin_step()

    def so_far(self) -> Snapshot | None:
        """None if the step has had no update, or is not whole. For a running metric, all of its states."""
        member = self._member
        if member.shows_totals_on_step:
            return member.snapshot()
        self._log.set_watcher(self._before_update)
        if not self._log.has_traced_update:
            self._take_new_updates()
        elif not self._has_traced_batch:
            # Compiled updates are not counted, so there is taken to be one in each batch.
            self._has_traced_batch = True
            self._add(member.step_snapshot())
        if not self.is_whole and (gained := self._gained()) is not None:
            self._snapshot, self.is_whole = gained, True
        self._is_wanted, member.keeps_steps = True, not member.checks_first
        return self._snapshot if self.is_whole else None

    def empty(self) -> Snapshot:
        """What a rank adds that has not logged the metric in this step."""
        member = self._member
        return member.snapshot() if member.shows_totals_on_step else self._snapshot_with(self._defaults(), 0)

    def value_of(self, snapshot: Snapshot) -> Any:
        """The formula's result. It changes nothing in the metric."""
        return self._member.evaluate_locally(snapshot, self._member.formula)

    def stop(self) -> None:
        """Make updates as cheap as they were."""
        self._log.set_watcher(None)
        self._member.keeps_steps = False

    def _before_update(self) -> None:
        own_update = self._member.own_update
        if is_compiling() or own_update.inputs is not None or own_update.is_splitting:
            return
        self._take_new_updates()
        is_first = self._snapshot is None and self.is_whole
        if is_first and self.may_be_wanted and not self._member.checks_first and not self._is_wanted:
            self._at_start, self._updates_before = self._member.states.snapshot().values(), self._log.count
            sizes = (len(state) if isinstance(state, list) else state.numel() for state in self._at_start.values())
            self.may_be_wanted = sum(sizes) <= _MOST_TO_COPY

    def _take_new_updates(self) -> None:
        log = self._log
        new_updates, self._updates_seen = log.count - self._updates_seen, log.count
        if new_updates <= 0 or not log.has_step:
            return
        if new_updates == 1:
            self._add(self._member.step_snapshot())
        else:
            self._add(self._member.snapshot() if new_updates == log.count and self._holds_only_updates() else None)

    def _add(self, updates: Snapshot | None) -> None:
        if updates is None:
            self.is_whole = False
        elif self._snapshot is None:
            self._snapshot = updates
        else:
            self._snapshot.absorb(updates)

    def _holds_only_updates(self) -> bool:
        return not self._member.states.holds_restored_data

    def _gained(self) -> Snapshot | None:
        """What the states have gained since the step began, if they tell. A maximum does not."""
        states, updates = self._member.states, self._log.count - self._updates_before
        if self._at_start is None or updates <= 0:
            return None
        if not self._updates_before and self._holds_only_updates():
            return self._member.snapshot()
        gained, now = self._defaults(), states.snapshot().values()
        for name, before in self._at_start.items():
            state = states.by_name[name]
            if isinstance(before, list):
                gained[name] = now[name][len(before) :]
            elif state in states.declared and state.reductions[name] == "sum":
                gained[name] = (now[name] - before) + gained[name].to(before.device)
            else:
                return None
        return self._snapshot_with(gained, updates)

    def _defaults(self) -> dict[str, Any]:
        return {name: state.default(name) for name, state in self._member.states.by_name.items()}

    def _snapshot_with(self, values: dict[str, Any], updates: int) -> Snapshot:
        states = self._member.states
        with states.restored_afterwards():
            for state in states.all:
                state.restore(values, None)
            return self._member.with_attributes_now(states.snapshot(), updates)
