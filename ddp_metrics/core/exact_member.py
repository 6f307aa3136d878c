"""All that stands behind an `ExactMetric`, so that the class itself leaves its subclasses every name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Final

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.compiler import is_compiling
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from ddp_metrics.core import saved
from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.inner_metrics import fresh_look, local_look
from ddp_metrics.core.member import Member, Mismatch, route_through, unsavable_state, with_attributes
from ddp_metrics.core.reduction import start_reduction
from ddp_metrics.core.results import UPDATE_COUNT, Snapshot, as_torchmetrics_gives, map_tensors
from ddp_metrics.core.team import Team, uncompiled
from ddp_metrics.kernels.devices import CPU, transfer
from ddp_metrics.state.base import State, UpdateLog
from ddp_metrics.state.declared import FLOAT_ADVICE, ListState, TensorState
from ddp_metrics.state.parts import Keys
from ddp_metrics.sync.identity import Identity
from ddp_metrics.sync.rank_check import Agenda

ATTRIBUTE: Final = "_exact_member"


def exact_member_of(metric: object) -> ExactMember | None:
    return vars(metric).get(ATTRIBUTE)


class View:
    """The states that `compute` sees in place of the live ones."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.values, self.keys = snapshot.values(), snapshot.keys
        self.update_count = self.values.pop(UPDATE_COUNT, None)
        self.wants_reset = False


class ExactMember(Member):
    metric: Any
    identity: Identity

    def __init__(self, metric: Metric) -> None:
        super().__init__(metric)
        self.log = UpdateLog()
        self.transform: Callable[[Tensor], Tensor] | None = None
        self.settings: dict[str, Any] = {}
        """The arguments of a built-in metric that decide what it computes."""
        self.state_of: dict[str, State] = {}
        self.states: list[State] = []
        self.declared: list[TensorState | ListState] = []
        """The states that the metric's own code works on."""
        self.view: View | None = None
        self.unsynced: tuple[dict[str, Any], Keys] | None = None
        self.keeps_steps = False
        """Whether every update keeps its batch's states apart, as a call does."""
        self.layout = f"{type(metric).__name__}()"
        self._lists: list[ListState] = []
        self._device = _canonical(torch.get_default_device())
        self._step: Snapshot | None = None
        self.inputs: tuple[Any, ...] | None = None
        """Those of the update that is running."""
        self._is_splitting = self._holds_restored_data = self._resets_at_once = False
        self._loaded_alone_at: int | None = None

    # States.

    def declare(self, state: State) -> None:
        for name in state.reductions.keys() & self.state_of.keys():
            self._forget(name)
        self.states.append(state)
        self.state_of.update(dict.fromkeys(state.reductions, state))
        if isinstance(state, (TensorState, ListState)):
            self.declared.append(state)
            self._lists += [state] if isinstance(state, ListState) else []
            if state.device.type != "cpu":
                self._device = state.device
        self.layout = f"{type(self.metric).__name__}({', '.join(self.describe())})"

    def _forget(self, name: str) -> None:
        state = self.state_of.pop(name)
        self.states.remove(state)
        self.declared = [each for each in self.declared if each is not state]
        self._lists = [each for each in self._lists if each is not state]

    def describe(self) -> list[str]:
        return [str(getattr(each, "declared", None) or f"{each.name}: gathered") for each in self.declared]

    def construction(self) -> dict[str, Any]:
        """What `construct` needs, to give a copy the states that `declared` does not list."""
        return {}

    def construct(self, arguments: dict[str, Any]) -> None:
        """A user's metric has no such states."""

    def write(self, name: str, value: Any) -> None:
        if self.view is not None:
            self.view.values[name] = value
        else:
            self.state_of[name].write(name, value)
            self.log.cache, self._holds_restored_data = None, True

    @property
    def device(self) -> torch.device:
        return self._device

    def move(self, device: torch.device) -> None:
        for state in self.states:
            state.move(device)
        self._device, self.log.cache = _canonical(device), None
        if not is_compiling():
            self.latest.value = map_tensors(
                self.latest.value, lambda each: each if each.is_meta else transfer(each, device)
            )

    def reset(self) -> None:
        if self.view is not None:
            self.view.wants_reset = True
            return
        for state in self.states:
            state.reset()
        self.log.clear()
        self._step, self._holds_restored_data, self.has_shown_a_step = None, False, False
        if self.log.gate is not None or self._loaded_alone_at is not None:
            self._loaded_alone_at = None
            self.set_unsynced(None)

    def snapshot(self) -> Snapshot:
        return self.described(self.plain_snapshot(), self.log.count if self.reads_update_count else 0)

    def plain_snapshot(self, states: Iterable[State] | None = None) -> Snapshot:
        self.leave_meta()
        return Snapshot([part for state in (self.states if states is None else states) for part in state.snapshot()])

    def leave_meta(self) -> None:
        """A metric that was built on the meta device and never updated is empty, and not unknown."""
        if self.device.type == "meta" and not self.log.has_step:
            self.move(CPU)

    def restore(self, values: Mapping[str, Any], keys: Keys) -> None:
        if self.device.type == "meta":
            self.move(CPU)
        for state in self.states:
            state.restore(values, keys)
        if UPDATE_COUNT in values:
            self.log.count = self.log.count_without_step = int(values[UPDATE_COUNT])
        self.log.cache, self._holds_restored_data = None, True

    def described(self, snapshot: Snapshot, updates: int) -> Snapshot:
        """With what `compute` may read beside the states."""
        snapshot.attributes = None if is_compiling() else dict(vars(self.metric))
        return snapshot.with_update_count(updates) if self.reads_update_count else snapshot

    # Updating.

    def update(self, update: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the metric's own `update`."""
        if self.inputs is not None:
            return update(*args, **kwargs)
        if self.keeps_steps and not self._is_splitting:
            return self.update_as_step(lambda: self.update(update, args, kwargs))
        log, is_traced = self.log, is_compiling()
        if log.gate is not None:
            log.gate()
        inputs = (*args, *kwargs.values()) if kwargs else args
        if (device := _device_of(inputs)) is not None or self._device is not CPU:
            self._follow(device)
        lengths = [len(each.read(each.name)) for each in self._lists] if self._lists else ()
        count = 0 if is_traced else log.count
        traced = [each for each in self.declared if isinstance(each, TensorState)] if is_traced else ()
        for each in traced:
            each.open_trace()
        self.inputs, self._step = inputs, None
        if is_traced:
            log.note_update()
        else:
            log.count += 1
        try:
            with torch.set_grad_enabled(False):
                returned = update(*args, **kwargs)
            count += 1
        except RuntimeError as error:
            if "can't be cast to the desired output type Long" in str(error):
                names = [each.name for each in self.declared if getattr(each.default(""), "dtype", None) is torch.int64]
                raise TypeError(f"Floats were added to one of the integer states {names}. {FLOAT_ADVICE}") from error
            raise
        finally:
            self.inputs = log.cache = None
            if not is_traced:
                log.count = count
        for each in traced:
            each.close_trace()
        if lengths:
            for state, length in zip(self._lists, lengths, strict=True):
                state.detach_from(length, to_cpu=self.metric.compute_on_cpu)
        return returned

    def _follow(self, device: torch.device | None) -> None:
        if device is None:
            device = CPU if self._device.type == "meta" else self._device
        if device == self._device:
            return
        # One that holds a network stays where its user has put it, as in torchmetrics.
        if self._device.type == "meta" or not list(self.metric.parameters()):
            self.move_with_buffers(device)

    def move_with_buffers(self, device: torch.device) -> None:
        if not is_compiling() and any(not each.is_meta for each in self.metric.buffers()):
            self.metric.to(device)
        self.move(device)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.metric(*args, **kwargs)

    def update_as_step(self, update: Callable[[], Any]) -> Any:
        """Update, and keep this batch's states apart for `step_value`."""
        if not self.needs_splitting:
            return update()
        if self.log.gate is not None:
            self.log.gate()
        self._is_splitting = True
        try:
            if self.metric.full_state_update is False and not self.inner_metrics and self._can_merge_batches():
                return self._update_once(update)
            return self._update_twice(update)
        finally:
            self._is_splitting = False

    @property
    def needs_splitting(self) -> bool:
        """Whether the states do not record the latest update by themselves."""
        return True

    def _can_merge_batches(self) -> bool:
        return all(isinstance(each, ListState) or each.reductions[each.name] is not None for each in self.declared)

    def _update_once(self, update: Callable[[], Any]) -> Any:
        before = self.plain_snapshot(self.declared)
        for state in self.declared:
            state.reset()
        try:
            returned = update()
            batch = self.plain_snapshot(self.declared)
            before.absorb(batch)
        finally:
            values = before.values()
            for state in self.declared:
                state.restore(values, None)
        self._step = batch
        return returned

    def _update_twice(self, update: Callable[[], Any]) -> Any:
        """As torchmetrics does for `full_state_update`: once on all the data, and once more on this batch alone."""
        returned = update()
        inner, value = self.inner_metrics, None
        with ExitStack() as aside:
            if not is_compiling():
                aside.enter_context(internals.unchanged_afterwards([self.metric, *inner]))
            for member in [self, *filter(None, map(exact_member_of, inner))]:
                aside.enter_context(member.emptied())
            for each in inner:
                each.reset()
            update()
            self._step = self.plain_snapshot(self.declared)
            # The inner metrics hold this batch only for now.
            value = self.step_value() if inner else None
        if inner:
            self.log.remember("step", value)
        return returned

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Empty states for a while. What they record of their latest update stays."""
        before, count = self.plain_snapshot(), 0 if is_compiling() else self.log.count
        for state in self.states:
            state.reset()
        try:
            yield
        finally:
            for state in self.states:
                state.restore(before.exact_values(), before.keys)
            if not is_compiling():
                self.log.count, self.log.cache = count, None

    # The latest batch's value.

    def step_snapshot(self) -> Snapshot | None:
        parts = self.recorded_step_parts()
        if self.declared:
            batch, self._step = self._step, None
            if batch is None and self.log.count == 1 and not self._holds_restored_data:
                batch = self.plain_snapshot(self.declared)
            if batch is None:
                return None
            parts += batch.parts
        return self.described(Snapshot(parts), 1)

    def recorded_step_parts(self) -> list[Any]:
        return []

    def step_value(self) -> Any:
        self.has_shown_a_step = True
        # Lightning reads it again after the call, and that must not cost a second collective.
        if "step" in (known := self.log.remembered()):
            return known["step"]
        if (snapshot := self.step_snapshot()) is None:
            return None
        if self.metric.dist_sync_on_step:
            self.team().reduced("The step value", {"": snapshot}, on_step=True)
        return self.evaluate_step(snapshot)

    def evaluate_step(self, snapshot: Snapshot) -> Any:
        self.has_shown_a_step = True
        value = self._evaluate(snapshot, self.formula, is_global=False, is_local=not self.metric.dist_sync_on_step)
        # Otherwise it is worked out anew, since the replay of a CUDA graph would not drop it.
        if self.metric.dist_sync_on_step or self.needs_splitting:
            self.log.remember("step", value)
        return value

    # Computing.

    def formula(self, *args: Any, **kwargs: Any) -> Any:
        """The class's `compute`, on whatever the states show."""
        value = type(self.metric).compute(self.metric, *args, **kwargs)
        if self.transform is not None:
            value = apply_to_collection(value, (Tensor, float, int), self._transformed)
        return map_tensors(value, as_torchmetrics_gives)

    def _transformed(self, number: Tensor | float) -> Tensor:
        assert self.transform is not None
        return torch.as_tensor(
            self.transform(number if isinstance(number, Tensor) else torch.tensor(number, dtype=torch.float64))
        )

    def team(self) -> Team:
        return Team({"": self}, self._agenda)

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
        is_gathered = any(getattr(each, "declared", None) is None for each in self.declared)
        return is_gathered or bool(self.inner_metrics)

    def compute(self, *args: Any, **kwargs: Any) -> Any:
        if self.view is not None:
            return type(self.metric).compute(self.metric, *args, **kwargs)
        if args or kwargs:
            return self.over_all_ranks("compute()", lambda: self.formula(*args, **kwargs))
        is_cached = self.metric.compute_with_cache and not internals.is_kept_local(self.metric)
        if is_cached and "value" in (known := self.log.remembered()):
            return known["value"]
        return uncompiled(lambda: self._compute_now(is_cached))

    def _compute_now(self, is_cached: bool) -> Any:
        self._resets_at_once = True
        try:
            value = self.team().values()[""]
        finally:
            self._resets_at_once = False
        if is_cached:
            self.log.remember("value", value)
        return value

    def compute_local(self) -> Any:
        return self.metric.compute_local()

    def value_on_this_rank(self) -> Any:
        return self.evaluate_locally(self.snapshot(), self.formula)

    def over_all_ranks(self, call: str, formula: Callable[[], Any]) -> Any:
        """Another formula than `compute`, on the same states."""
        return uncompiled(lambda: self._evaluate_reduced(self.team().global_snapshots(call)[""], formula))

    def evaluate_locally(self, snapshot: Snapshot, formula: Callable[[], Any]) -> Any:
        return self._evaluate(snapshot, formula, is_global=False, is_local=True)

    def evaluate(self, snapshot: Snapshot) -> Any:
        return self._evaluate_reduced(snapshot, self.formula)

    def _evaluate_reduced(self, snapshot: Snapshot, formula: Callable[[], Any]) -> Any:
        is_local = internals.is_kept_local(self.metric)
        return self._evaluate(snapshot, formula, is_global=not is_local, is_local=is_local)

    def _evaluate(self, snapshot: Snapshot, formula: Callable[[], Any], *, is_global: bool, is_local: bool) -> Any:
        """Only a global result may leave its mark on the metric, and only a local one keeps inner metrics local."""
        outer, view = self.view, View(snapshot)
        self.view = view
        try:
            if is_compiling():
                return formula()
            with with_attributes(self.metric, snapshot.attributes, keep_changes=is_global):
                if inner := self.inner_metrics:
                    with (local_look if is_local else fresh_look)(inner):
                        value = formula()
                else:
                    value = formula()
        finally:
            self.view = outer
        if view.wants_reset and is_global and self._resets_at_once:
            self.metric.reset()
        return value

    # Syncing and merging.

    def sync(self, group: Any, gather: Callable[..., list[Tensor]] | None) -> None:
        self.require_totals_count_once()
        local, snapshot = self.snapshot(), self.snapshot()
        start_reduction([snapshot], self.team().terms("sync()", route_through(group, gather), {"": self})).finish()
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
        self.log.set_gate(None if local is None else _refuse_while_synced)

    @property
    def obstacle_to_merging_batches(self) -> str | None:
        return None if self._can_merge_batches() else "a state that is reduced by None does not add up over updates."

    def can_merge(self, other: ExactMember) -> bool:
        return other.saved_shape == self.saved_shape and list(other.state_of) == list(self.state_of)

    def merge_values(self, values: Mapping[str, Any]) -> None:
        with self.emptied():
            self.restore(values, None)
            theirs = self.plain_snapshot()
        self._absorb(theirs)

    def _absorb(self, theirs: Snapshot) -> None:
        merged = self.plain_snapshot()
        merged.absorb(theirs)
        self.restore(merged.exact_values(), merged.keys)

    def merge(self, other: ExactMember) -> None:
        self._absorb(other.plain_snapshot())
        if self.reads_update_count:
            self.log.count += other.log.count

    # Saving.

    @property
    def obstacle_to_saving(self) -> str | None:
        if self.inner_metrics:
            return "wraps other metrics"
        obstacles = (
            unsavable_state(each.name, each in self._lists, each.reductions[each.name]) for each in self.declared
        )
        return next(filter(None, obstacles), None)

    def checked_states(self, states: Mapping[str, Any], keys: Any, subject: str) -> tuple[dict[str, Any], Keys]:
        values = {}
        for name, default in ((each.name, each.default(each.name)) for each in self.declared):
            values[name] = state = saved.checked_like(states, name, subject, default, may_grow=True)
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
            self.log.set_gate(None if count is None else self._before_first_update)

    @property
    def is_updated_since_loading(self) -> bool:
        return self.log.has_traced_update or self.log.count != self._loaded_alone_at

    def _before_first_update(self) -> None:
        if not is_compiling():
            self.claim_loaded_totals()
            self.log.set_gate(None)


def _canonical(device: torch.device) -> torch.device:
    """So that `is` tells the CPU."""
    return CPU if device.type == "cpu" else device


def _refuse_while_synced() -> None:
    raise TorchMetricsUserError("The metric is synced, so an update would be lost. Call `unsync()` first.")


def _device_of(inputs: Iterable[Any]) -> torch.device | None:
    """The first accelerator, else the CPU if a tensor there has a dimension: a scalar there mixes with any device."""
    device = None
    for each in inputs:
        if isinstance(each, Tensor):
            found = each.device if not each.is_cpu else CPU if each.ndim else None
        elif isinstance(each, (list, tuple, dict)):
            found = _device_of(each.values() if isinstance(each, dict) else each[:1])
        else:
            continue
        if found is not None and found is not CPU:
            return found
        device = device or found
    return device
