"""All the states of one `ExactMetric`, as this rank has them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.compiler import is_compiling

from ddp_metrics.core.results import UPDATE_COUNT, Snapshot
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.state.base import State, UpdateLog
from ddp_metrics.state.declared import ListState, TensorState
from ddp_metrics.state.parts import Keys


class MetricStates:
    def __init__(self) -> None:
        self.log = UpdateLog()
        self.all: list[State] = []
        self.by_name: dict[str, State] = {}
        self.declared: list[TensorState | ListState] = []
        """The states that the metric's own code works on: all but a tally."""
        self.lists: list[ListState] = []
        self.device = _canonical(torch.get_default_device())
        """The device of the declared states."""
        self.holds_restored_data = False
        """Whether the states were loaded or assigned to since the last reset, rather than only updated."""

    def add(self, state: State) -> None:
        """Add a state, replacing any that has a field of the same name."""
        self.all = [*(old for old in self.all if old.reductions.keys().isdisjoint(state.reductions)), state]
        self.by_name = {name: kept for kept in self.all for name in kept.reductions}
        self.declared = [kept for kept in self.all if isinstance(kept, (TensorState, ListState))]
        self.lists = [kept for kept in self.all if isinstance(kept, ListState)]
        if state.device.type != "cpu":
            self.device = state.device

    def move(self, device: torch.device) -> None:
        for state in self.all:
            state.move(device)
        self.device, self.log.cache = _canonical(device), None

    def leave_meta(self) -> None:
        """Give blank CPU states to a metric that was built on the meta device and never updated, since it is empty."""
        if not self.log.has_step and any(state.device.type == "meta" for state in self.all):
            self.move(CPU)

    def reset(self) -> None:
        for state in self.all:
            state.reset()
        self.log.clear()
        self.holds_restored_data = False

    def write(self, name: str, value: Any) -> None:
        self.by_name[name].write(name, value)
        self.log.cache, self.holds_restored_data = None, True

    def snapshot(self, some: Iterable[State] | None = None) -> Snapshot:
        if self.device is not CPU:
            self.leave_meta()
        return Snapshot([part for state in (self.all if some is None else some) for part in state.snapshot()])

    def restore(self, values: Mapping[str, Any], keys: Keys) -> None:
        if any(state.device.type == "meta" for state in self.all):
            self.move(CPU)
        for state in self.all:
            state.restore(values, keys)
        if UPDATE_COUNT in values:
            self.log.count = self.log.count_without_step = int(values[UPDATE_COUNT])
        self.log.cache, self.holds_restored_data = None, True

    def absorb(self, theirs: Snapshot) -> None:
        merged = self.snapshot()
        merged.absorb(theirs)
        self.restore(merged.exact_values(), merged.keys)

    def absorb_values(self, values: Mapping[str, Any]) -> None:
        with self.restored_afterwards():
            self.restore(values, None)
            theirs = self.snapshot()
        self.absorb(theirs)

    @property
    def add_up_over_batches(self) -> bool:
        """False if a tensor state is reduced by None, since merging two batches would stack it."""
        return all(isinstance(state, ListState) or state.reductions[state.name] is not None for state in self.declared)

    def undoing(self) -> Callable[[], None]:
        """A function that puts the states and the count of updates back as they are now."""
        before, count = self.snapshot(), 0 if is_compiling() else self.log.count

        def undo() -> None:
            values = before.exact_values()
            for state in self.all:
                state.restore(values, before.keys)
            if not is_compiling():
                self.log.count, self.log.cache = count, None

        return undo

    @contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        undo = self.undoing()
        try:
            yield
        finally:
            undo()


def _canonical(device: torch.device) -> torch.device:
    """Map every CPU device to the constant `CPU`, so that callers can compare with `is`."""
    return CPU if device.type == "cpu" else device
