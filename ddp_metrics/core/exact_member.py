"""The implementation of `ExactMetric`, kept in a separate object so that its names cannot clash with a subclass's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any, Final

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.compiler import is_compiling
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from ddp_metrics.core import saved
from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.member import Member, Mismatch, route_through, unsavable_state, with_attributes
from ddp_metrics.core.metric_states import MetricStates
from ddp_metrics.core.own_update import OwnUpdate
from ddp_metrics.core.reduction import MemberSet, reduce_now, uncompiled
from ddp_metrics.core.results import UPDATE_COUNT, Snapshot, as_torchmetrics_gives, map_tensors
from ddp_metrics.core.stock_sync import computed_on_this_rank, computed_over_all_ranks
from ddp_metrics.kernels.devices import transfer
from ddp_metrics.state.base import State
from ddp_metrics.state.declared import TensorState
from ddp_metrics.state.parts import Keys
from ddp_metrics.sync.groups import rank_and_size
from ddp_metrics.sync.identity import Identity
from ddp_metrics.sync.rank_check import Agenda
from ddp_metrics.warn_once import WarnOnce

ATTRIBUTE: Final = "_exact_member"


def exact_member_of(metric: object) -> ExactMember | None:
    return vars(metric).get(ATTRIBUTE)


class View:
    """The states that `compute` sees in place of the live ones."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.values, self.keys = snapshot.values(), snapshot.keys
        self.update_count = self.values.pop(UPDATE_COUNT, None)
        self.is_shared, self.local_update_count, self.wants_reset = False, snapshot.local_update_count, False
        for name, value in self.values.items():
            if type(value) is list:
                self.values[name] = map_tensors(value, Tensor.clone)


class ExactMember(Member):
    metric: Any
    identity: Identity

    def __init__(self, metric: Metric) -> None:
        super().__init__(metric)
        self.states = MetricStates()
        self.own_update = OwnUpdate(metric, self.states, self.move_to_input)
        self.transform: Callable[[Tensor], Tensor] | None = None
        self.settings: dict[str, Any] = {}
        """The arguments of a built-in metric that decide what it computes."""
        self.view: View | None = None
        self.unsynced: tuple[dict[str, Any], Keys] | None = None
        self.keeps_steps = False
        """Whether every update keeps its batch's states apart, as a call does."""
        self.layout = f"{type(metric).__name__}()"
        self.has_shown_a_step = False
        """Whether a batch's value has been handed out since the last reset."""
        self.shows_totals_on_step = False
        """Whether its value for a step is what `compute` gives then, as for a running total."""
        self.around_replacing: Callable[[], AbstractContextManager[None]] = nullcontext
        """Entered around each reset or load. Code that needs to know of those events replaces this attribute."""
        self.warn_once = WarnOnce()
        self._loaded_alone_at: int | None = None

    # States.

    def declare(self, state: State) -> None:
        self.states.add(state)
        self.layout = f"{type(self.metric).__name__}({', '.join(self.describe())})"

    def describe(self) -> list[str]:
        return [str(state.packed_as or f"{state.name}: gathered") for state in self.states.declared]

    def before_assigning(self, name: str, value: Any) -> None:
        """An option that is assigned to the metric must take effect, or be refused."""
        # Where no `transform` was given, a subclass may use that name for a thing of its own.
        if name == "transform" and self.transform is not None and getattr(self.metric, name, None) is self.transform:
            self.transform = value

    def construction(self) -> dict[str, Any]:
        """What `construct` needs, to give a copy the states that `add_state` has not declared."""
        return {}

    def construct(self, arguments: dict[str, Any]) -> None:
        """A user's metric has no such states."""

    @property
    def device(self) -> torch.device:
        return self.states.device

    def move(self, device: torch.device) -> None:
        self.states.move(device)
        if not is_compiling():
            self.latest.value = map_tensors(
                self.latest.value, lambda tensor: tensor if tensor.is_meta else transfer(tensor, device)
            )

    def move_to_input(self, device: torch.device) -> None:
        """Go to an input's device. A metric with parameters stays where its user has put it, as in torchmetrics."""
        if self.states.device.type == "meta" or not list(self.metric.parameters()):
            if not is_compiling() and any(not buffer.is_meta for buffer in self.metric.buffers()):
                self.metric.to(device)
            self.move(device)

    def reset(self) -> None:
        if self.view is not None:
            self.view.wants_reset = True
            return
        with self.around_replacing():
            self.states.reset()
        self.own_update.batch, self.has_shown_a_step = None, False
        # Lightning resets what it has logged, and asks for a step's value again if it still wants it.
        if self.states.log.watcher is None:
            self.keeps_steps = False
        if self.states.log.gate is not None or self._loaded_alone_at is not None:
            self._loaded_alone_at = None
            self.set_unsynced(None)

    @property
    def holds_data(self) -> bool:
        return self.metric.update_called or self.states.holds_restored_data

    def snapshot(self) -> Snapshot:
        return self.with_attributes_now(self.states.snapshot(), self.states.log.count if not is_compiling() else 0)

    def restore(self, values: Mapping[str, Any], keys: Keys) -> None:
        with self.around_replacing():
            self.states.restore(values, keys)

    def with_attributes_now(self, snapshot: Snapshot, updates: int) -> Snapshot:
        """Add to the snapshot what `compute` may read beside the states: the attributes and the update count."""
        snapshot.attributes = None if is_compiling() else dict(vars(self.metric))
        snapshot.local_update_count = updates
        return snapshot.with_update_count(updates) if self.reads_update_count else snapshot

    # The latest batch's value.

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.metric(*args, **kwargs)

    def update_as_step(self, update: Callable[[], Any]) -> Any:
        """Run the metric's own update, and keep this batch's states apart for `step_value`."""
        if self.states.log.gate is not None:
            self.states.log.gate()
        inner = self.inner_metrics
        if self.metric.full_state_update is False and not inner and self.states.add_up_over_batches:
            return self.own_update.split_in_one_run(update, self.states_to_split())
        values: list[Any] = []
        inner_states = [member.states for member in map(exact_member_of, inner) if member is not None]
        # Inner metrics hold this batch only for the moment, so the value cannot wait.
        returned = self.own_update.split_in_two_runs(
            update, inner_states, lambda: values.append(self.step_value()) if inner else None
        )
        if inner:
            self.states.log.remember("step", values[0])
        return returned

    def states_to_split(self) -> Sequence[State]:
        return self.states.all

    def step_snapshot(self) -> Snapshot | None:
        batch = self.own_update.batch
        if self.keeps_steps:
            # Hand out a copy: the batch will be needed again, and a reduction or a formula may change it.
            batch = batch and Snapshot(deepcopy(batch.parts))
        else:
            self.own_update.batch = None
        if batch is None and self.states.log.count == 1 and not self.states.holds_restored_data:
            batch = self.states.snapshot()
        return None if batch is None else self.with_attributes_now(batch, 1)

    def step_value(self) -> Any:
        self.has_shown_a_step = True
        # Lightning reads the step value again after the call, and that must not cost a second collective.
        if "step" in (known := self.states.log.remembered()):
            return known["step"]
        if (snapshot := self.step_snapshot()) is None:
            return None
        if self.metric.dist_sync_on_step:
            self.as_member_set().reduced("The step value", {"": snapshot}, on_step=True)
        return self.evaluate_step(snapshot)

    def warn_of_local_steps(self) -> None:
        if "local steps" in self.warn_once or self.metric.dist_sync_on_step or self.route() is None:
            return
        if rank_and_size(self.metric.process_group)[1] > 1:
            self.warn_once(
                "local steps",
                f"{self.layout} is logged on step, where Lightning gives rank 0's value alone. For that of all ranks, "
                "put `ddp_metrics.lightning.ExactLogging` first among the module's bases.",
            )

    def evaluate_step(self, snapshot: Snapshot) -> Any:
        self.has_shown_a_step = True
        value = self._evaluate(snapshot, self.formula, is_global=False, is_local=not self.metric.dist_sync_on_step)
        # A built-in update's local value is not cached, since the replay of a CUDA graph would not clear the cache.
        if self.metric.dist_sync_on_step or not self.checks_first:
            self.states.log.remember("step", value)
        return value

    # Computing.

    def formula(self, *args: Any, **kwargs: Any) -> Any:
        """The class's `compute`, on whatever the states show."""
        value = type(self.metric).compute(self.metric, *args, **kwargs)
        if self.transform is not None:
            value = apply_to_collection(value, (Tensor, float, int), self._transformed)
        return map_tensors(value, as_torchmetrics_gives)

    def inherited_formula(self) -> Any:
        """What a `compute` gets when it asks its own metric for the result by another route."""
        raise RuntimeError(f"The `compute` of {self.layout} asks for its own result. Read the states instead.")

    def _transformed(self, number: Tensor | float) -> Tensor:
        assert self.transform is not None
        return torch.as_tensor(
            self.transform(number if isinstance(number, Tensor) else torch.tensor(number, dtype=torch.float64))
        )

    def update_count_in_view(self) -> int:
        assert self.view is not None
        is_unreduced = self.view.update_count is None and self.view.is_shared
        if is_unreduced or (self.states.log.has_traced_update and not is_compiling()):
            cause = (
                "out of sight, in code that is not its own" if is_unreduced else "but compiled updates are not counted"
            )
            raise RuntimeError(
                f"The `compute` of {self.layout} reads `update_count`, {cause}. Count the updates in a state instead."
            )
        return self.view.local_update_count if self.view.update_count is None else int(self.view.update_count)

    def as_member_set(self) -> MemberSet:
        return MemberSet({"": self}, self._agenda)

    def _agenda(self, call: str, _: Mapping[str, Member]) -> Agenda:
        return Agenda(f"{call} of {self.layout} {self.identity if self.given_name is None else repr(self.given_name)}")

    @property
    def given_name(self) -> str | None:
        name = vars(self.metric).get("name")
        return name if isinstance(name, str) else None

    @property
    def needs_identity(self) -> bool:
        return self.given_name is None and (self.metric.sync_on_compute or self.metric.dist_sync_on_step)

    @property
    def options(self) -> tuple[bool | None, float | None]:
        return self.metric.check_ranks, self.metric.sync_timeout

    def take_options(self, check_ranks: bool | None, sync_timeout: float | None) -> None:
        self.metric.check_ranks = self.metric.check_ranks if check_ranks is None else check_ranks
        self.metric.sync_timeout = sync_timeout or self.metric.sync_timeout

    @property
    def computes_at_once(self) -> bool:
        is_gathered = any(state.packed_as is None for state in self.states.declared)
        return is_gathered or bool(self.inner_metrics)

    def compute(self, *args: Any, **kwargs: Any) -> Any:
        if self.view is not None:
            return type(self.metric).compute(self.metric, *args, **kwargs)
        if args or kwargs:
            return self.over_all_ranks("compute()", lambda: self.formula(*args, **kwargs))
        is_cached = self.metric.compute_with_cache and not internals.is_kept_local(self.metric)
        if is_cached and "value" in (known := self.states.log.remembered()):
            return known["value"]
        value = self.as_member_set().values()[""]
        if is_cached:
            self.states.log.remember("value", value)
        return value

    def compute_local(self) -> Any:
        return self.metric.compute_local()

    def value_on_this_rank(self) -> Any:
        return self.evaluate_locally(self.snapshot(), self.formula if self.view is None else self.inherited_formula)

    def over_all_ranks(self, call: str, formula: Callable[[], Any]) -> Any:
        """Run a formula other than `compute` on the states reduced over all ranks."""
        return uncompiled(lambda: self._evaluate_reduced(self.as_member_set().global_snapshots(call)[""], formula))

    def evaluate_locally(self, snapshot: Snapshot, formula: Callable[[], Any]) -> Any:
        return self._evaluate(snapshot, formula, is_global=False, is_local=True)

    def evaluate(self, snapshot: Snapshot) -> Any:
        return self._evaluate_reduced(snapshot, self.formula)

    def _evaluate_reduced(self, snapshot: Snapshot, formula: Callable[[], Any]) -> Any:
        is_local = internals.is_kept_local(self.metric)
        return self._evaluate(snapshot, formula, is_global=not is_local, is_local=is_local)

    def _evaluate(self, snapshot: Snapshot, formula: Callable[[], Any], *, is_global: bool, is_local: bool) -> Any:
        """Run a formula with the snapshot in place of the states.

        Attributes that it assigns are kept only if the result `is_global`, which means that it covers all ranks. If it
        `is_local`, the metrics inside this one keep to this rank too.
        """
        outer, view = self.view, View(snapshot)
        self.view, view.is_shared = view, not is_local and snapshot.is_of_several_ranks
        try:
            if is_compiling():
                return formula()
            with with_attributes(self.metric, snapshot.attributes, keep_changes=is_global):
                if inner := self.inner_metrics:
                    with (computed_on_this_rank if is_local else computed_over_all_ranks)(inner):
                        value = formula()
                else:
                    value = formula()
        finally:
            self.view = outer
        snapshot.wants_reset = view.wants_reset and is_global
        return value

    # Syncing and merging.

    def sync(self, group: Any, gather: Callable[..., list[Tensor]] | None) -> None:
        self.require_totals_count_once()
        local, snapshot = self.snapshot(), self.snapshot()
        reduce_now([snapshot], self.as_member_set().sync_settings("sync()", route_through(group, gather), {"": self}))
        self.restore(snapshot.values(), snapshot.keys)
        self.set_unsynced((local.exact_values(), local.keys))

    def unsync(self) -> None:
        if self.unsynced is None:
            raise TorchMetricsUserError("The metric has already been un-synced.")
        self.restore(*self.unsynced)
        self.set_unsynced(None)

    def set_unsynced(self, local: tuple[dict[str, Any], Keys] | None) -> None:
        self.unsynced = local
        internals.set_synced(self.metric, local is not None)
        self.states.log.set_gate(None if local is None else _refuse_while_synced)

    @property
    def obstacle_to_merging_batches(self) -> str | None:
        return (
            None if self.states.add_up_over_batches else "a state that is reduced by None does not add up over updates."
        )

    def can_merge(self, other: ExactMember) -> bool:
        return other.saved_shape == self.saved_shape and list(other.states.by_name) == list(self.states.by_name)

    def merge(self, other: ExactMember) -> None:
        self.states.absorb(other.states.snapshot())
        if self.reads_update_count:
            self.states.log.count += other.states.log.count

    # Saving.

    @property
    def obstacle_to_saving(self) -> str | None:
        return "wraps other metrics" if self.inner_metrics else self.unsavable_state()

    def unsavable_state(self) -> str | None:
        obstacles = (
            unsavable_state(state.name, state in self.states.lists, state.reductions[state.name])
            for state in self.states.declared
        )
        return next(filter(None, obstacles), None)

    @property
    def declared_shapes(self) -> dict[str, torch.Size]:
        return {
            state.name: state.default(state.name).shape
            for state in self.states.declared
            if isinstance(state, TensorState)
        }

    def checked_states(self, states: Mapping[str, Any], keys: Any, subject: str) -> tuple[dict[str, Any], Keys]:
        values = {}
        for name, default in ((state.name, state.default(state.name)) for state in self.states.declared):
            values[name] = state = saved.checked_like(states, name, subject, default)
            if isinstance(default, Tensor) and default.dtype is torch.int64 and state.is_floating_point():
                raise Mismatch(f"{subject} holds floats in the state {name!r}, which holds integers here.")
        return values, None

    @property
    def loaded_alone_at(self) -> int | None:
        return self._loaded_alone_at

    @loaded_alone_at.setter
    def loaded_alone_at(self, count: int | None) -> None:
        self._loaded_alone_at = count
        if self.unsynced is None:
            self.states.log.set_gate(None if count is None else self._before_first_update)

    @property
    def is_updated_since_loading(self) -> bool:
        return self.states.log.has_traced_update or self.states.log.count != self._loaded_alone_at

    def _before_first_update(self) -> None:
        if not is_compiling():
            self.claim_loaded_totals()
            self.states.log.set_gate(None)


def _refuse_while_synced() -> None:
    raise TorchMetricsUserError("The metric is synced, so an update would be lost. Call `unsync()` first.")
