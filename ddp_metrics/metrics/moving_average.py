"""The exponentially decaying mean."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING, Any

from ddp_metrics.kernels.inputs import describe
from ddp_metrics.kernels.table import Table
from ddp_metrics.metrics.options import Options
from ddp_metrics.metrics.weighted import WeightedMetric

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MovingAverage(WeightedMetric):
    """A weighted mean whose sum and count are both multiplied by `decay` at each update, so it has no start-up bias.

    >>> smooth = MovingAverage(0.5)
    >>> smooth.update(1.0)
    >>> smooth.update(4.0)
    >>> smooth.compute()  # (0.5 * 1 + 4) / (0.5 + 1)
    tensor(3., dtype=torch.float64)
    """

    _is_plain_mean = True
    _is_running = True

    def __init__(self, decay: float, **options: Unpack[Options]) -> None:
        if isinstance(decay, bool) or not isinstance(decay, (float, Real)):
            raise TypeError(f"`decay` must be a number, got {describe(decay)}.")
        if not 0 < decay < 1:
            raise ValueError(f"`decay` must lie strictly between 0 (LastValue) and 1 (MeanLoss), got {decay}.")
        self.decay = float(decay)
        super().__init__(**options)

    def _new_table(self) -> Table:
        return Table(rows=1, keep=self.decay)

    def _settings(self) -> dict[str, Any]:
        return {"decay": self.decay}
