"""A torchmetrics metric whose named states are all there is to it, as a member of our collection."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ddp_metrics.core import saved
from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.member import Member, unsavable_state, with_attributes
from ddp_metrics.core.results import UPDATE_COUNT, Snapshot, as_torchmetrics_gives, map_tensors
from ddp_metrics.kernels.devices import transfer
from ddp_metrics.state.declared import PACKED_REDUCTIONS
from ddp_metrics.state.parts import Declared, GatheredPart, GrowingPart, Keys, Part


def is_plain_stock(metric: Metric) -> bool:
    """Whether it has states, wraps no other metric, and syncs the stock way."""
    return internals.syncs_the_stock_way(metric) and not internals.inner_metrics(metric) and bool(metric.metric_state)


class StockMember(Member):
    """Its states travel as those of an `ExactMetric` do, and its own `compute` is run on them."""

    def __init__(self, metric: Metric) -> None:
        super().__init__(metric)
        self.read_signature()
        self._states = internals.states_of(metric)
        self._declared = {
            name: Declared.of(name, reduction, default)
            for name, (default, reduction) in self._states.items()
            if isinstance(default, Tensor) and reduction in PACKED_REDUCTIONS and not default.is_complex()
        }
        described = (str(self._declared.get(name, f"{name}: gathered")) for name in self._states)
        self.layout = f"{type(metric).__name__}({', '.join(described)})"

    @property
    def computes_at_once(self) -> bool:
        return len(self._declared) < len(self._states)

    @property
    def adds_up_over_batches(self) -> bool:
        """Whether all its states are sums or extremes."""
        return not self.computes_at_once

    def snapshot(self) -> Snapshot:
        return self.snapshot_of(self.metric.metric_state, self.metric.update_count)

    def snapshot_of(self, states: Mapping[str, Any], update_count: int) -> Snapshot:
        parts: list[Part] = []
        for name, (_, reduction) in self._states.items():
            state = states[name]
            copy: Any = state.detach().clone() if isinstance(state, Tensor) else list(state)
            declared = self._declared.get(name)
            parts.append(
                GrowingPart(declared, copy) if declared else GatheredPart(name, reduction, copy, self.metric.device)
            )
        snapshot = Snapshot(parts, dict(vars(self.metric)))
        return snapshot.with_update_count(update_count) if self.reads_update_count else snapshot

    def empty_snapshot(self) -> Snapshot:
        return self.snapshot_of({name: default for name, (default, _) in self._states.items()}, 0)

    def evaluate(self, snapshot: Snapshot) -> Any:
        return self._evaluate(snapshot, keep_changes=True)

    def compute_local(self) -> Any:
        return self.evaluate_step(self.snapshot())

    def evaluate_step(self, snapshot: Snapshot) -> Any:
        return self._evaluate(snapshot, keep_changes=False)

    def _evaluate(self, snapshot: Snapshot, *, keep_changes: bool) -> Any:
        values, attributes = snapshot.values(), vars(self.metric)
        if UPDATE_COUNT in values:
            values.update(internals.with_update_count(int(values.pop(UPDATE_COUNT))))
        live = {name: attributes[name] for name in values}
        with with_attributes(self.metric, {**(snapshot.attributes or {}), **values}, keep_changes=keep_changes):
            value = type(self.metric).compute(self.metric)
        # A `compute` that assigns to a state has changed only the copy.
        attributes.update(live)
        return map_tensors(value, as_torchmetrics_gives)

    @property
    def obstacle_to_saving(self) -> str | None:
        obstacles = (unsavable_state(name, isinstance(spec[0], list), spec[1]) for name, spec in self._states.items())
        return next(filter(None, obstacles), None)

    @property
    def declared_shapes(self) -> dict[str, torch.Size]:
        return {name: default.shape for name, (default, _) in self._states.items() if isinstance(default, Tensor)}

    def checked_states(self, states: Mapping[str, Any], keys: Any, subject: str) -> tuple[dict[str, Any], Keys]:
        return {
            name: saved.checked_like(states, name, subject, default) for name, (default, _) in self._states.items()
        }, None

    def restore(self, values: Mapping[str, Any], keys: Keys) -> None:
        for name in self._states:
            setattr(
                self.metric,
                name,
                map_tensors(values[name], lambda tensor: transfer(tensor.clone(), self.metric.device)),
            )
        # With an update count of 0, the metric's own `compute` would warn that it has no data.
        vars(self.metric).update(internals.with_update_count(values.get(UPDATE_COUNT, 1)))

    @property
    def loaded_alone_at(self) -> int | None:
        return internals.loaded_alone_at(self.metric)

    @loaded_alone_at.setter
    def loaded_alone_at(self, count: int | None) -> None:
        internals.mark_loaded_alone(self.metric, count)
