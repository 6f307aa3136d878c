"""The types that results come in."""

from itertools import count
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor

Result: TypeAlias = Tensor | dict[str, Tensor]

Purpose: TypeAlias = Literal["value", "step", "totals", "state"]
"""What a reduction is for: `compute`, the latest update's value, `totals` or `global_state_dict`."""

Keys: TypeAlias = list[str] | None
"""The keys of a metric that learns them from its input; None for every other metric."""


class Totals(NamedTuple):
    """What a metric has accumulated on all ranks. Each field is shaped like the metric's result."""

    sum: Any
    count: Any
    nonfinite: Any


class States(NamedTuple):
    """A metric's states by name, with one entry for each of `keys` where it has keys."""

    tensors: dict[str, Any]
    keys: Keys = None


_started = count(1)


def next_serial() -> int:
    return next(_started)


class Latest:
    """The result of the reduction that started last, in whatever order the results are asked for."""

    def __init__(self) -> None:
        self.value: Any = None
        self._serial = 0

    def offer(self, value: Any, serial: int) -> None:
        if serial >= self._serial:
            self.value, self._serial = value, serial

    def __getstate__(self) -> dict[str, Any]:
        # Serials mean nothing in another process.
        return {"value": self.value, "_serial": 0}
