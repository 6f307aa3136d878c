"""The weighted sum."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from ddp_metrics.core.built_in import WeightedMetric, formula
from ddp_metrics.core.options import Options
from ddp_metrics.state.tally import Tally

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Total(WeightedMetric):
    """The sum of ``value * weight`` on all ranks, such as the tokens seen so far. It is 0 before any update.

    Args:
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> tokens = Total()
    >>> tokens.update(512)
    >>> tokens.update(384)
    >>> tokens.compute()
    tensor(896., dtype=torch.float64)
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.add_state("_tally", Tally(spans_reports=True))

    @formula()
    def compute(self) -> Tensor:
        return self.sum[0]
