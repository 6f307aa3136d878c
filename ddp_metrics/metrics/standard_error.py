"""How far a mean would move on another sample of the same size."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ddp_metrics.core.built_in import BuiltInMetric, checked_first, formula
from ddp_metrics.core.options import Options
from ddp_metrics.inputs import Value
from ddp_metrics.state.moments import MomentTally
from ddp_metrics.state.tally import Commit

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MetricOfRows(BuiltInMetric):
    """The states and the formula that `StandardError` and `ConfidenceInterval` share."""

    if TYPE_CHECKING:
        _tally: MomentTally
        residual: Tensor
        squares: Tensor
        cross: Tensor
        count_squares: Tensor
        rows: Tensor

    @checked_first
    def update(self, value: Value, weight: Value | None = None) -> Commit:
        """Add rows, which lie along the first dimension of `value`. One document's losses are ``losses[None]``."""
        return self._tally.prepare(value, weight)


def standard_error(metric: MetricOfRows) -> Tensor:
    # The states are measured from a center, which lies this far below the mean.
    shift = metric.residual / metric.count
    about_mean = (metric.squares - shift * (2 * metric.cross - shift * metric.count_squares)).clamp(min=0)
    error = (about_mean * metric.rows / (metric.rows - 1)).sqrt() / metric.count
    # Weights whose squares underflow would give an error of 0.
    is_defined = (metric.rows > 1) & (metric.count_squares >= torch.finfo(error.dtype).tiny)
    return torch.where(is_defined, error, torch.nan)[0]


class StandardError(MetricOfRows):
    """The standard error of the weighted mean over all ranks. It is NaN under two rows.

    The independent unit is a row, since the tokens of a document are correlated. Each element of a 1-D value is a row.

    Args:
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> error = StandardError()
    >>> error.update(torch.tensor([[1.0, 1.0], [3.0, 3.0]]))  # two documents of two tokens
    >>> error.compute()
    tensor(1., dtype=torch.float64)
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.add_state("_tally", MomentTally(by_row=True))

    @formula()
    def compute(self) -> Tensor:
        return standard_error(self)
