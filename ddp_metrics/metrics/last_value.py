"""The latest step's value."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ddp_metrics.core.built_in import WeightedMetric, formula_of_mean
from ddp_metrics.core.options import Options
from ddp_metrics.state.tally import Tally

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LastValue(WeightedMetric):
    """The weighted mean of each rank's most recent update. An update of weight 0 is still a step.

    Args:
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> last = LastValue()
    >>> last.update(9.0, 5)
    >>> last.update(1.0, 10)
    >>> last.compute()
    tensor(1., dtype=torch.float64)
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.add_state("_tally", Tally(keep=0.0))

    compute = formula_of_mean()
