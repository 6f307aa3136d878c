"""The exponentially decaying mean."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING

from torch import Tensor

from ddp_metrics.core.built_in import WeightedMetric, formula
from ddp_metrics.core.options import Options
from ddp_metrics.inputs import describe
from ddp_metrics.state.weighted import DecayingTally

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MovingAverage(WeightedMetric):
    """A weighted mean whose sum and count are both multiplied by `decay` at each update, so it has no start-up bias.

    Args:
        decay: The share of the past that survives an update, between 0 and 1.
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> smooth = MovingAverage(0.5)
    >>> smooth.update(1.0)
    >>> smooth.update(4.0)
    >>> smooth.compute()  # (0.5 * 1 + 4) / (0.5 + 1)
    tensor(3., dtype=torch.float64)
    """

    def __init__(self, decay: float, **options: Unpack[Options]) -> None:
        if isinstance(decay, bool) or not isinstance(decay, (float, Real)):
            raise TypeError(f"`decay` must be a number, got {describe(decay)}.")
        if not 0 < decay < 1:
            raise ValueError(f"`decay` must lie strictly between 0 (LastValue) and 1 (MeanLoss), got {decay}.")
        self.decay = float(decay)
        super().__init__(**options)
        self.add_state("_tally", DecayingTally(self.decay, spans_reports=True))

    @formula()
    def compute(self) -> Tensor:
        return self.sum[0] / self.count[0]
