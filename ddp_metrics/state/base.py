"""What every kind of state can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Final

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.kernels.devices import transfer, widest_dtype
from ddp_metrics.state.parts import Keys, Part

DEVICES_OF_STATES: Final[set[torch.device]] = set()
"""Every device on which this process has had a state."""


class _Placement:
    """Code that caches where states lie keeps `token`, which is dropped whenever a state moves or its gate changes."""

    token: object = None


PLACEMENT: Final = _Placement()


class UpdateLog:
    """A metric's record of its updates. It is a plain object, because setting an attribute on a module is slow."""

    def __init__(self) -> None:
        self.gate: Callable[[], None] | None = None
        """Runs before each update, and may refuse it."""
        self._guard: Callable[[], None] | None = None
        self.watcher: Callable[[], None] | None = None
        self.clear()

    def clear(self) -> None:
        self.count = 0
        self.count_without_step = 0
        """The count at which the states came from elsewhere, so that there is no latest update to show."""
        self.has_traced_update = False
        self.cache: tuple[int, dict[str, Any]] | None = None

    @property
    def has_step(self) -> bool:
        return self.has_traced_update or self.count > self.count_without_step

    def set_gate(self, guard: Callable[[], None] | None) -> None:
        self._guard = guard
        self.gate, PLACEMENT.token = guard if self.watcher is None else self._guard_and_watch, None

    def set_watcher(self, watcher: Callable[[], None] | None) -> None:
        """Have `watcher` run before each update that the guard lets through."""
        if watcher != self.watcher:
            self.watcher = watcher
            self.set_gate(self._guard)

    def _guard_and_watch(self) -> None:
        for hook in (self._guard, self.watcher):
            if hook is not None:
                hook()

    def note_update(self) -> None:
        # A compiled step that read the count would be recompiled for each of its values.
        if is_compiling():
            self.has_traced_update, self.cache = True, None
        else:
            self.count += 1

    def remember(self, what: str, value: Any) -> None:
        """Keep a result until the next update."""
        if not is_compiling():
            self.cache = self.count, {**self.remembered(), what: value}

    def remembered(self) -> dict[str, Any]:
        return self.cache[1] if not is_compiling() and self.cache and self.cache[0] == self.count else {}


class State(ABC):
    """One or more named values of a metric, as this rank has them."""

    reductions: Mapping[str, Any]
    """For each name, the `dist_reduce_fx` that describes it to torchmetrics."""

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def move(self, device: torch.device) -> None: ...

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def default(self, name: str) -> Any: ...

    @abstractmethod
    def read(self, name: str) -> Any: ...

    @abstractmethod
    def write(self, name: str, value: Any) -> None: ...

    @abstractmethod
    def snapshot(self) -> list[Part]:
        """Copies, which no later update or reset changes."""

    def read_in_update(self, name: str) -> Any:
        """`read` for the metric's own `update`, which may change what it gets in place."""
        return self.read(name)

    def write_in_update(self, name: str, value: Any, inputs: tuple[Any, ...]) -> None:
        """`write` for the metric's own `update`, which was given `inputs`."""
        self.write(name, value)

    def restore(self, values: Mapping[str, Any], keys: Keys) -> None:
        for name in self.reductions:
            self.write(name, values[name])


class BufferedState(State):
    """A state in one flat tensor. It is never 0-dim, because a compiled step loses updates to a 0-dim float64."""

    data: Tensor
    is_from_trace: bool

    @abstractmethod
    def blank(self, device: torch.device) -> Tensor: ...

    @property
    def device(self) -> torch.device:
        return self.data.device

    def move(self, device: torch.device) -> None:
        """Go to `device`, if not there. A state on the meta device has no contents, so it arrives blank."""
        if self.data.device == device:
            self.settle()
        elif self.data.is_meta:
            self.bind(self.blank(device))
        else:
            moved = transfer(self.data, device)
            self.bind(moved.to(widest_dtype(device)) if moved.is_floating_point() else moved)

    def settle(self) -> None:
        """Replace data that a compiled step made, which is read-only for good if that ran under inference mode."""
        if not is_compiling() and self.is_from_trace:
            self.bind(self.data)

    def bind(self, data: Tensor) -> None:
        self.is_from_trace, PLACEMENT.token = is_compiling(), None
        if is_compiling():
            self.data = data
            return
        # An inference tensor could not be updated once that mode has ended.
        with torch.inference_mode(False):
            self.data = data.detach().clone()
        DEVICES_OF_STATES.add(data.device)
