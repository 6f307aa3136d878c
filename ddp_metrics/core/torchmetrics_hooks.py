"""Every override of torchmetrics' and torch's private hooks. Each hands its work to the metric's `ExactMember`."""

from __future__ import annotations

import sys
from collections.abc import Callable, KeysView
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from ddp_metrics.core.exact_member import ATTRIBUTE, ExactMember
from ddp_metrics.core.plots import with_all_keys, with_literal_legend
from ddp_metrics.core.saved import warn_of_empty_state_dict

if TYPE_CHECKING:
    from typing_extensions import Self


class MetricHooks(Metric):
    # TorchScript compiles every property that is not listed.
    __jit_unused_properties__: ClassVar[list[str]] = [
        *Metric.__jit_unused_properties__,
        *("device", "dtype", "update_called", "update_count", "last_computed", "_forward_cache", "_update_count"),
    ]

    __jit_ignored_attributes__: ClassVar[list[str]] = [
        *Metric.__jit_ignored_attributes__,
        ATTRIBUTE,
        "_tally",
        "transform",
    ]

    # It also parses every annotation that it can see.
    if TYPE_CHECKING:
        _exact_member: ExactMember

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._defaults = NeverEqual(self._defaults)

    def _wrap_update(self, update: Callable[..., Any]) -> Callable[..., Any]:
        # The stock wrapper costs more than a whole built-in update, and counts in a way that recompiles each step.
        member = self._exact_member
        member.read_signature()
        if member.checks_first:
            return update
        own_update = member.own_update

        @wraps(update)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if member.keeps_steps and not own_update.is_splitting and own_update.inputs is None:
                return member.update_as_step(lambda: own_update.run(update, args, kwargs))
            return own_update.run(update, args, kwargs)

        return wrapped

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        member = self._exact_member

        @wraps(compute)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return member.compute(*args, **kwargs)

        return wrapped

    @property
    def _forward_cache(self) -> Any:
        # Lightning logs this on step. Working it out on demand makes it right after a plain `update` too.
        member, is_logged_on_step = self._exact_member, _is_logged_on_step()
        if is_logged_on_step is False or not member.states.log.has_step:
            return None
        if is_logged_on_step:
            member.keeps_steps = not member.checks_first
            member.warn_of_local_steps()
        return member.step_value()

    @_forward_cache.setter
    def _forward_cache(self, _: Any) -> None:
        """Derived from the states, so there is nothing to store."""

    @property
    def _update_count(self) -> int:
        member = self._exact_member
        return member.states.log.count if member.view is None else member.update_count_in_view()

    @_update_count.setter
    def _update_count(self, count: int) -> None:
        # Wrappers and compute groups set it along with the states.
        log = self._exact_member.states.log
        if count != log.count:
            log.count, log.count_without_step, log.cache = count, count, None

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        # `Running` keeps each update's states, and adds them up through this.
        if (obstacle := self._exact_member.obstacle_to_merging_batches) is not None:
            raise ValueError(f"`Running` cannot wrap a {type(self).__name__}: {obstacle}")
        self.merge_state(incoming_state)

    def _apply(self, fn: Callable[[Tensor], Tensor], *_: Any, **__: Any) -> Self:
        # Follow a move, never a cast or `to_empty`: a bfloat16 count sticks at 256. `self.log` calls this each time.
        if (device := fn(torch.empty(0, device=self.device)).device) != self.device:
            self._exact_member.move(device)
        if self._modules or self._buffers or self._parameters:
            Module._apply(self, fn)
        return self

    def _plot(self, val: Any = None, ax: Any = None) -> Any:
        return with_literal_legend(super()._plot(with_all_keys(val), ax))

    def __getattr__(self, name: str) -> Any:
        member = self.__dict__.get(ATTRIBUTE)
        if member is not None and (state := member.states.by_name.get(name)) is not None:
            if member.view is not None:
                return member.view.values[name]
            return state.read(name) if member.own_update.inputs is None else state.read_in_update(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        member = self.__dict__.get(ATTRIBUTE)
        if member is None or (state := member.states.by_name.get(name)) is None:
            if member is not None:
                member.before_assigning(name, value)
            super().__setattr__(name, value)
        elif member.view is not None:
            member.view.values[name] = value
        elif (inputs := member.own_update.inputs) is not None:
            state.write_in_update(name, value, inputs)
        else:
            member.states.write(name, value)

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:  # type: ignore[override]
        """This rank's persistent states, which by default are none. To resume, use `GlobalState`."""
        state = super().state_dict(destination, prefix, keep_vars)
        if any(self._persistent.values()) and (keys := self._exact_member.states.snapshot().keys) is not None:
            state[prefix + "keys"] = keys
        if destination is None and not keep_vars:
            warn_of_empty_state_dict(self, state, [self._exact_member])
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        member = self._exact_member
        if given := {
            name: state_dict.pop(prefix + name) for name in member.states.by_name if prefix + name in state_dict
        }:
            keys = None if "keys" in member.states.by_name else state_dict.pop(prefix + "keys", None)
            # As in torchmetrics, a declared state that is not there stays as it is.
            kept = {state.name: state.read(state.name) for state in member.states.declared}
            member.restore(*member.checked_states({**kept, **given}, keys, f"The state dict of {member.layout}"))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __hash__(self) -> int:
        # The stock hash includes the state tensors, and so changes when the metric moves.
        return id(self)


def _is_logged_on_step() -> bool | None:
    """Lightning reads `_forward_cache` at every step, even for a key that it logs on epoch. None for another reader."""
    reader = sys._getframe(2)
    if reader.f_code.co_name != "update":
        return None
    on_step = getattr(getattr(reader.f_locals.get("self"), "meta", None), "on_step", None)
    return on_step if isinstance(on_step, bool) else None


class NeverEqual(dict[str, Any]):
    """State defaults whose names equal no others.

    A stock collection merges members whose state names and values are equal after the first update, and from then on
    updates only one of them. A last value and a mean always look alike at that point.
    """

    class _Keys(KeysView[str]):
        def __eq__(self, other: object) -> bool:
            return not isinstance(other, type(self)) and super().__eq__(other)

    def keys(self) -> Any:
        return self._Keys(self)
