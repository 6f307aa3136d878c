"""A mean with its error bar."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ddp_metrics.core.built_in import formula
from ddp_metrics.core.options import Options, real_number
from ddp_metrics.core.plots import plot_interval
from ddp_metrics.kernels.devices import CPU, widen
from ddp_metrics.metrics.standard_error import MetricOfRows, standard_error
from ddp_metrics.state.moments import MomentTally

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ConfidenceInterval(MetricOfRows):
    """The weighted mean over all ranks, plus and minus the normal z times its `StandardError`.

    With ``transform=torch.exp`` it is a perplexity's. Fed two models' differences in loss, it is the paired test.

    Args:
        level: The share of such intervals that hold the true mean, given many independent rows.
        options: Those that all metrics take, such as `transform` and `process_group`.

    >>> interval = ConfidenceInterval()
    >>> interval.update(torch.tensor([[1.0, 1.0], [3.0, 3.0]]))  # two documents of two tokens
    >>> {name: round(each.item(), 2) for name, each in interval.compute().items()}
    {'low': 0.04, 'mean': 2.0, 'high': 3.96}
    """

    def __init__(self, level: float = 0.95, **options: Unpack[Options]) -> None:
        self.level = real_number(level, "level")
        if not 0 < self.level < 1:
            raise ValueError(f"`level` must be above 0 and below 1, such as 0.95 for 95%, got {level}.")
        self._z = -torch.special.ndtri(widen((1 - self.level) / 2, CPU)).item()
        super().__init__(**options)
        self.add_state("_tally", MomentTally(by_row=True))

    @formula(untransformed=("low", "high"))
    def compute(self) -> dict[str, Tensor]:
        mean, margin = self.sum[0] / self.count[0], self._z * standard_error(self)
        low, high = (self._exact_member.transformed(end) for end in (mean - margin, mean + margin))
        # A falling transform, as from a loss to a probability, swaps the ends.
        is_swapped = low > high
        return {"low": torch.where(is_swapped, high, low), "mean": mean, "high": torch.where(is_swapped, low, high)}

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result or a list of them, as a line in a band."""
        return plot_interval(self.compute() if val is None else val, ax, self.name or "mean")
