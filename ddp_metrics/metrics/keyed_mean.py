"""One mean for each key that turns up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final

import torch
from torch import Tensor

from ddp_metrics.kernels.dispatch import accumulate, follow
from ddp_metrics.kernels.inputs import Operand, Value, describe, weighted
from ddp_metrics.kernels.table import Table
from ddp_metrics.metrics.base import ExactMetric
from ddp_metrics.metrics.options import Options
from ddp_metrics.metrics.plots import plot_breakdown
from ddp_metrics.metrics.results import Keys, Purpose, Result, States

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_KEYS: Final = 10_000


class KeyedMean(ExactMetric):
    """The weighted mean of each entry of a dict, for at most 10,000 keys. A rank or an update may lack some.

    The ranks agree on the keys through the group's store before each reduction, so even `compute_async` waits until
    all have arrived.

    >>> terms = KeyedMean()
    >>> terms.update({"ce": 1.0, "aux": 0.5})
    >>> terms.update({"ce": 3.0})
    >>> {key: mean.item() for key, mean in terms.compute().items()}
    {'aux': 0.5, 'ce': 2.0}
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        if options.get("dist_sync_fn") is not None:
            raise ValueError("KeyedMean agrees on its keys through torch.distributed, so it takes no `dist_sync_fn`.")
        # Rows outlive a reset, so that the table is allocated once. Row 0 stays blank, for keys that a rank lacks.
        self._row_of: dict[str, int] = {}
        self._seen: dict[str, None] = {}
        self._step_keys: list[str] = []
        super().__init__(**options)

    def update(self, value: Mapping[str, Value], weight: Value | None = None) -> None:
        """Add each entry of `value` under its key, all with the same `weight`."""
        self._update(value, weight)

    def reset(self) -> None:
        """Clear all that was accumulated, the keys too."""
        super().reset()
        self._seen.clear()
        if len(self._row_of) > MAX_KEYS:
            self._row_of, self._table = {}, Table(rows=1)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot a bar for each key; or, for a list of results, their history."""
        val = self.compute() if val is None else val
        return super().plot(val, ax) if isinstance(val, Sequence) else plot_breakdown(val, ax, self.name or "mean")

    def _check(self, value: Mapping[str, Value], weight: Value | None = None) -> tuple[Any, ...]:
        if not isinstance(value, Mapping):
            raise TypeError(f"`value` must be a dict of values by name, got {describe(value)}.")
        if len(self._seen) + len(value) > MAX_KEYS and len(self._seen.keys() | value.keys()) > MAX_KEYS:
            raise ValueError(f"KeyedMean holds at most {MAX_KEYS:,} keys. For many numbered groups, use GroupedMean.")
        entries = {}
        for key, each in value.items():
            if not isinstance(key, str):
                raise TypeError(f"The keys of `value` must be strings, got {describe(key)}.")
            try:
                entries[key] = weighted(each, weight)
            except (TypeError, ValueError) as error:
                raise type(error)(f"For the key {key!r}: {error}") from None
        return (entries,)

    def _add(self, entries: dict[str, tuple[Operand, Operand]]) -> None:
        table = self._table
        follow((table,), *(each for pair in entries.values() for each in pair))
        self._admit(list(entries))
        self._step_keys[:] = entries
        for key, (value, weight) in entries.items():
            accumulate((table,), value, weight, self._skip, row=self._row_of[key])

    def _admit(self, keys: list[str]) -> None:
        if new := [key for key in keys if key not in self._row_of]:
            self._table.grow(len(new))
        for key in new:
            self._row_of[key] = len(self._row_of) + 1
        for key in keys:
            self._seen[key] = None

    def _keys(self, purpose: Purpose) -> Keys:
        return sorted(self._step_keys if purpose == "step" else self._seen)

    def _rows(self, purpose: Purpose, keys: Keys) -> Tensor:
        rows, own = super()._rows(purpose, keys), self._step_keys if purpose == "step" else self._seen
        picked = [rows[self._row_of[key] if key in own else 0] for key in keys or ()]
        return torch.stack(picked) if picked else rows[:0]

    def _restore(self, states: States) -> None:
        keys = states.keys or []
        self._seen.clear()
        self._admit(keys)
        places = [self._row_of[key] for key in keys]
        spread = {name: each.new_zeros(len(self._row_of) + 1) for name, each in states.tensors.items()}
        for name, each in states.tensors.items():
            spread[name][places] = each
        super()._restore(States(spread))

    def _evaluate(self, rows: Tensor) -> Tensor:
        return rows[:, 0] / rows[:, 1]

    def _tallies(self, rows: Tensor) -> Tensor:
        return rows

    def _arrange(self, numbers: Tensor, keys: Keys) -> Result:
        return dict(zip(keys or (), numbers.unbind(), strict=True))
