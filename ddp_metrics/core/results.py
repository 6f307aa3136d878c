"""The types that states are copied into, and that results come in."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any, Final, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from ddp_metrics.kernels.devices import CPU
from ddp_metrics.state.parts import Declared, Keys, NumberPart, Part

UPDATE_COUNT: Final = "update_count"
_DECLARED_COUNT: Final = Declared(UPDATE_COUNT, "sum", torch.Size(), is_floating=False)


class Totals(NamedTuple):
    """What a metric has accumulated on all ranks. Each field is shaped like the metric's result.

    Args:
        sum: The sum of ``value * weight``.
        count: The sum of the weights.
        nonfinite: How many values of positive weight were NaN or infinite.

    >>> from ddp_metrics import MeanLoss
    >>> loss = MeanLoss()
    >>> loss.update(2.0, 100)
    >>> [field.item() for field in loss.totals()]
    [200.0, 100.0, 0.0]
    """

    sum: Any
    count: Any
    nonfinite: Any


class Snapshot:
    """A copy of one metric's states. A reduction turns it from this rank's into that of all ranks."""

    def __init__(self, parts: list[Part], attributes: dict[str, Any] | None = None) -> None:
        self.parts = parts
        self.attributes = attributes
        """The metric's plain attributes at the time, for a formula that runs after later updates or a reset."""
        self.local_update_count = 0
        self.is_of_several_ranks = False
        self.wants_reset = False
        """Whether the formula has called `reset`. Only a blocking caller honours that: a late reset loses data."""

    def with_update_count(self, updates: int) -> Snapshot:
        """Let the number of updates add up over the ranks too, as the state `UPDATE_COUNT`."""
        part = NumberPart(_DECLARED_COUNT, torch.tensor(updates, device=CPU))
        self.parts.append(part)
        return self

    def values(self) -> dict[str, Any]:
        return {name: value for part in self.parts for name, value in part.values().items()}

    def exact_values(self) -> dict[str, Any]:
        return {name: value for part in self.parts for name, value in part.exact_values().items()}

    def saved_values(self) -> dict[str, Any]:
        return {name: value for part in self.parts for name, value in part.saved_values().items()}

    @property
    def keys(self) -> Keys:
        return self.parts[0].keys if self.parts else None

    def absorb(self, other: Snapshot) -> None:
        for mine, theirs in zip(self.parts, other.parts, strict=True):
            mine.absorb(theirs)


def map_tensors(result: Any, function: Callable[[Tensor], Any]) -> Any:
    return function(result) if type(result) is Tensor else apply_to_collection(result, Tensor, function)


def as_torchmetrics_gives(tensor: Tensor) -> Tensor:
    copy = (tensor.detach() if tensor.requires_grad else tensor).clone()
    return copy.squeeze() if copy.ndim and copy.numel() == 1 else copy


_started = count(1)


def next_serial() -> int:
    return next(_started)


class Latest:
    """The result of the reduction that started last, in whatever order the results are asked for."""

    def __init__(self, value: Any = None) -> None:
        self.value, self._serial = value, 0

    def offer(self, value: Any, serial: int) -> None:
        if serial >= self._serial:
            self.value, self._serial = value, serial
