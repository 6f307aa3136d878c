"""The largest and the smallest value."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ddp_metrics.core.built_in import WeightedMetric, formula
from ddp_metrics.core.options import Options
from ddp_metrics.state.weighted import PeakTally

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Maximum(WeightedMetric):
    """The largest value of positive weight on any rank. It takes a second collective.

    Args:
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> worst = Maximum()
    >>> worst.update(torch.tensor([1.0, 9.0, 3.0]), torch.tensor([1, 0, 1]))
    >>> worst.compute()
    tensor(3., dtype=torch.float64)
    """

    nans: Tensor
    peak: Tensor

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.add_state("_tally", PeakTally(sign=1.0))

    @formula()
    def compute(self) -> Tensor:
        return torch.where((self.count > 0) & (self.nans == 0), self.peak, torch.nan)[0]


class Minimum(WeightedMetric):
    """The smallest value of positive weight on any rank. It takes a second collective.

    Args:
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> best = Minimum()
    >>> best.update(torch.tensor([1.0, 9.0, 3.0]), torch.tensor([0, 1, 1]))
    >>> best.compute()
    tensor(3., dtype=torch.float64)
    """

    nans: Tensor
    peak: Tensor

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.add_state("_tally", PeakTally(sign=-1.0))

    @formula()
    def compute(self) -> Tensor:
        return torch.where((self.count > 0) & (self.nans == 0), -self.peak, torch.nan)[0]
