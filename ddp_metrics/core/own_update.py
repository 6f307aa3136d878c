"""Runs an `update` that a user has written, and keeps a batch's states apart where its value is wanted."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torchmetrics import Metric

from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.metric_states import MetricStates
from ddp_metrics.core.results import Snapshot
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.state.base import State
from ddp_metrics.state.declared import FLOAT_ADVICE, TensorState


class OwnUpdate:
    """Around the user's code, it turns autograd off, follows the input's device and counts the update.

    Args:
        metric: The metric whose `update` it runs.
        states: Its states.
        move_to_input: Moves them to the device of an input.
    """

    def __init__(self, metric: Metric, states: MetricStates, move_to_input: Callable[[torch.device], None]) -> None:
        self._metric, self._states, self._move_to_input = metric, states, move_to_input
        self.inputs: tuple[Any, ...] | None = None
        """Those of the update that is running."""
        self.is_splitting = False
        self.batch: Snapshot | None = None
        """The states after the latest update alone, if that was split off."""

    def run(self, update: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.inputs is not None:
            return update(*args, **kwargs)
        states, log, is_traced = self._states, self._states.log, is_compiling()
        if log.gate is not None:
            log.gate()
        inputs = (*args, *kwargs.values()) if kwargs else args
        if (device := _device_of(inputs)) is None:
            device = states.device if states.device is CPU or states.device.type != "meta" else CPU
        if device is not states.device and device != states.device:
            self._move_to_input(device)
        lengths = [len(each.read(each.name)) for each in states.lists] if states.lists else ()
        traced = [each for each in states.declared if isinstance(each, TensorState)] if is_traced else ()
        for each in traced:
            each.open_trace()
        # It counts as one update, however often it calls a built-in one.
        count = 0 if is_traced else log.count
        if is_traced:
            log.note_update()
        else:
            log.count += 1
        self.inputs, self.batch = inputs, None
        try:
            with torch.set_grad_enabled(False):
                returned = update(*args, **kwargs)
            count += 1
        except RuntimeError as error:
            if "can't be cast to the desired output type Long" in str(error):
                names = [each.name for each in states.declared if isinstance(each, TensorState) and each.holds_integers]
                raise TypeError(f"Floats were added to one of the integer states {names}. {FLOAT_ADVICE}") from error
            raise
        finally:
            self.inputs = log.cache = None
            if not is_traced:
                log.count = count
        for each in traced:
            each.close_trace()
        if lengths:
            for state, length in zip(states.lists, lengths, strict=True):
                state.detach_from(length, to_cpu=self._metric.compute_on_cpu)
        return returned

    def split_in_one_run(self, update: Callable[[], Any], split: Sequence[State]) -> Any:
        """Update the `split` states from empty, and then add to them what they held."""
        before = self._states.snapshot(split)
        for state in split:
            state.reset()
        self.is_splitting = True
        try:
            returned = update()
            batch = self._states.snapshot(split)
            before.absorb(batch)
        finally:
            self.is_splitting, values = False, before.exact_values()
            for state in split:
                state.restore(values, before.keys)
        self.batch = batch
        return returned

    def split_in_two_runs(
        self, update: Callable[[], Any], inner: Sequence[MetricStates], look: Callable[[], None]
    ) -> Any:
        """As torchmetrics does for `full_state_update`: once on all the data, and once more on this batch alone.

        Args:
            update: Runs the update.
            inner: The states of the `ExactMetric`s that this metric holds.
            look: Called while all hold this batch alone.
        """
        inner_metrics = internals.inner_metrics(self._metric)
        self.is_splitting = True
        try:
            returned = update()
            with ExitStack() as aside:
                if not is_compiling():
                    aside.enter_context(internals.unchanged_afterwards([self._metric, *inner_metrics]))
                for states in (self._states, *inner):
                    aside.enter_context(states.restored_afterwards())
                for state in self._states.all:
                    state.reset()
                for metric in inner_metrics:
                    metric.reset()
                update()
                self.batch = self._states.snapshot()
                look()
        finally:
            self.is_splitting = False
        return returned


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
