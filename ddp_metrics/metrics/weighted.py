"""The metrics that take just ``(value, weight)`` and tally it in the first row of their table."""

from typing import Any

from torch.compiler import is_compiling

from ddp_metrics.kernels import cpu
from ddp_metrics.kernels.dispatch import accumulate, launch_scalars
from ddp_metrics.kernels.inputs import Value, weighted
from ddp_metrics.metrics.base import ExactMetric


class WeightedMetric(ExactMetric):
    """A collection reads one input once for all its members of this kind."""

    def update(self, value: Value, weight: Value | None = None) -> None:
        """Add ``value * weight`` to the sum and `weight` to the count. An element of weight 0 is not there.

        Pass a mean loss with its count or its mask, per-element values with a mask or weights, or values alone.
        """
        # This is the hot path: it avoids the calls to `_check` and `_add` that the other metrics make.
        self._require_unsynced()
        table = self._table
        if not is_compiling() and table.cells is not None and (step := cpu.healthy_scalars(value, weight)):
            self._make_room()
            cpu.fold(table.cells, *step, 0.0)
        elif is_compiling() or self._is_running or not launch_scalars(table, value, weight, self._skip):
            checked_value, checked_weight = weighted(value, weight)
            self._make_room()
            accumulate((table,), checked_value, checked_weight, self._skip)
        table.note_update()

    def _check(self, value: Value, weight: Value | None = None) -> tuple[Any, ...]:
        return weighted(value, weight)

    def _make_room(self) -> None:
        """Called before the first row takes an update."""
