"""The weighted mean."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ddp_metrics.core.built_in import WeightedMetric, formula_of_mean
from ddp_metrics.core.options import Options
from ddp_metrics.state.tally import Tally

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MeanLoss(WeightedMetric):
    """The weighted mean of all updates on all ranks.

    Args:
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> loss = MeanLoss()
    >>> loss.update(1.0, 1)  # a mean loss and its token count
    >>> loss.update(3.0, 3)
    >>> loss.compute()
    tensor(2.5000, dtype=torch.float64)
    """

    higher_is_better = False

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.add_state("_tally", Tally())

    compute = formula_of_mean()
