"""Runs an `update` that a user has written, and keeps a batch's states apart where its value is wanted."""

from collections.abc import Callable, Iterable, Sequence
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
        lengths = [len(state.read(state.name)) for state in states.lists] if states.lists else ()
        traced = [state for state in states.declared if isinstance(state, TensorState)] if is_traced else ()
        for state in traced:
            state.open_trace()
        # It counts as one update, however often it calls a built-in one.
        count = 0 if is_traced else log.count
        if is_traced:
            log.note_update()
        else:
            log.count += 1
        had_grad = torch.is_grad_enabled()
        try:
            self.inputs, self.batch = inputs, None
            # Not `no_grad`, which takes as long as a small update.
            torch._C._set_grad_enabled(False)  # noqa: SLF001
            returned = update(*args, **kwargs)
            count += 1
        except RuntimeError as error:
            if "can't be cast to the desired output type Long" in str(error):
                names = [
                    state.name for state in states.declared if isinstance(state, TensorState) and state.holds_integers
                ]
                raise TypeError(f"Floats were added to one of the integer states {names}. {FLOAT_ADVICE}") from error
            raise
        finally:
            self.inputs = log.cache = None
            torch._C._set_grad_enabled(had_grad)  # noqa: SLF001
            if not is_traced:
                log.count = count
        for state in traced:
            state.close_trace()
        if lengths:
            for items, length in zip(states.lists, lengths, strict=True):
                items.detach_from(length, to_cpu=self._metric.compute_on_cpu)
        return returned

    def split_in_one_run(self, update: Callable[[], Any], split: Sequence[State]) -> Any:
        """Update the `split` states from empty, and then add to them what they held."""
        total = self._states.snapshot(split)
        undo = _restoring(split, total)

        def run() -> Any:
            for state in split:
                state.reset()
            returned = update()
            self.batch = self._states.snapshot(split)
            total.absorb(self.batch)
            _restoring(split, total)()
            return returned

        return self._splitting(run, [undo])

    def split_in_two_runs(
        self, update: Callable[[], Any], inner: Sequence[MetricStates], look: Callable[[], None]
    ) -> Any:
        """As torchmetrics does for `full_state_update`: once on all the data, and once more on this batch alone.

        Args:
            update: Runs the update.
            inner: The states of the `ExactMetric`s that this metric holds.
            look: Called while all hold this batch alone.
        """
        returned, inner_metrics = self._splitting(update, []), internals.inner_metrics(self._metric)
        undos = [states.undoing() for states in (self._states, *inner)]
        if not is_compiling():
            undos.append(internals.undoing([self._metric, *inner_metrics]))

        def run_again() -> None:
            for state in self._states.all:
                state.reset()
            for metric in inner_metrics:
                metric.reset()
            update()
            self.batch = self._states.snapshot()
            look()
            for undo in undos:
                undo()

        self._splitting(run_again, undos)
        return returned

    def _splitting(self, run: Callable[[], Any], undos: Sequence[Callable[[], None]]) -> Any:
        """Ctrl-C may come at any point, also while `run` puts the states back. The `undos` then do that again."""
        try:
            self.is_splitting = True
            returned = run()
            self.is_splitting = False
        except BaseException:
            self.is_splitting, self.inputs, self.batch = False, None, None
            for undo in undos:
                undo()
            raise
        return returned


def _restoring(states: Sequence[State], snapshot: Snapshot) -> Callable[[], None]:
    values, keys = snapshot.exact_values(), snapshot.keys

    def restore() -> None:
        for state in states:
            state.restore(values, keys)

    return restore


def _device_of(inputs: Iterable[Any]) -> torch.device | None:
    """The first accelerator, else the CPU if a tensor there has a dimension: a scalar there mixes with any device."""
    device = None
    for given in inputs:
        if isinstance(given, Tensor):
            found = given.device if not given.is_cpu else CPU if given.ndim else None
        elif isinstance(given, (list, tuple, dict)):
            found = _device_of(given.values() if isinstance(given, dict) else given[:1])
        else:
            continue
        if found is not None and found is not CPU:
            return found
        device = device or found
    return device
