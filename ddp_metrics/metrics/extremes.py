"""The largest and the smallest value."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ddp_metrics.kernels import reference
from ddp_metrics.kernels.devices import widen
from ddp_metrics.kernels.dispatch import accumulate
from ddp_metrics.kernels.inputs import Operand, Value, weighted
from ddp_metrics.kernels.table import STEP, TOTAL, Table
from ddp_metrics.metrics.base import Cell, ExactMetric, tally_cells


class _Extreme(ExactMetric):
    # gloo's MAX hands a NaN to some ranks and not to others, so NaNs are counted apart from the peak. A minimum is
    # kept as the peak of the negated values, so that one collective serves both.
    _cells: ClassVar[dict[str, Cell]] = {
        **tally_cells(slice(0, 1)),
        "nans": Cell(slice(1, 2), 0),
        "peak": Cell(slice(2, 3), 0, "max"),
    }
    _sign: ClassVar[float]

    def update(self, value: Value, weight: Value | None = None) -> None:
        """Take in the elements of `value` that have a positive weight."""
        self._update(value, weight)

    def _new_table(self) -> Table:
        return Table(rows=3, peak_row=2)

    def _check(self, value: Value, weight: Value | None = None) -> tuple[Any, ...]:
        return weighted(value, weight)

    def _add(self, value: Operand, weight: Operand) -> None:
        accumulate((self._table,), value, weight, self._skip)
        rows = self._table.data
        values, weights = widen(value, rows.device), widen(weight, rows.device)
        kept = reference.counted(values, weights, self._skip)
        nans = (kept & values.isnan()).sum()
        candidates = torch.where(kept & ~values.isnan(), values * self._sign, -torch.inf)
        peak = candidates.amax() if candidates.numel() else candidates.new_full((), -torch.inf)
        rows[1, STEP.start].copy_(nans)
        rows[1, TOTAL.start].add_(nans)
        rows[2, STEP.start].copy_(peak)
        rows[2, TOTAL.start].clamp_(min=peak)

    def _evaluate(self, rows: Tensor) -> Tensor:
        return torch.where((rows[0, 1] > 0) & (rows[1, 0] == 0), rows[2, 0] * self._sign, torch.nan)


class Maximum(_Extreme):
    """The largest value of positive weight on any rank. It takes a second collective.

    >>> worst = Maximum()
    >>> worst.update(torch.tensor([1.0, 9.0, 3.0]), torch.tensor([1, 0, 1]))
    >>> worst.compute()
    tensor(3., dtype=torch.float64)
    """

    _sign = 1.0


class Minimum(_Extreme):
    """The smallest value of positive weight on any rank. It takes a second collective.

    >>> best = Minimum()
    >>> best.update(torch.tensor([1.0, 9.0, 3.0]), torch.tensor([0, 1, 1]))
    >>> best.compute()
    tensor(3., dtype=torch.float64)
    """

    _sign = -1.0
