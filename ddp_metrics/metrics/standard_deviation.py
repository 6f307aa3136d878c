"""How widely the values are spread."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ddp_metrics.core.built_in import BuiltInMetric, checked_first, formula
from ddp_metrics.core.options import Options, real_number
from ddp_metrics.core.plots import plot_breakdown
from ddp_metrics.inputs import Value
from ddp_metrics.state.grouped import checked_groups
from ddp_metrics.state.moments import GroupedMomentTally, MomentTally
from ddp_metrics.state.tally import Commit

if TYPE_CHECKING:
    from typing_extensions import Unpack


class StandardDeviation(BuiltInMetric):
    """The standard deviation of all values on all ranks. Weights count as repeats.

    Args:
        correction: What is taken from the total weight before dividing by it. Unless some is left, the result is NaN.
        groups: A number of groups or their names, as in `GroupedMean`, for a result for each.
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> spread = StandardDeviation()
    >>> spread.update(torch.tensor([1.0, 3.0]))
    >>> spread.update(5.0)
    >>> spread.compute()
    tensor(2., dtype=torch.float64)
    """

    if TYPE_CHECKING:
        _tally: MomentTally | GroupedMomentTally
        residual: Tensor
        squares: Tensor

    def __init__(
        self, correction: float = 1, groups: int | Sequence[str] | None = None, **options: Unpack[Options]
    ) -> None:
        self.correction = real_number(correction, "correction")
        if not 0 <= self.correction < inf:
            raise ValueError(f"`correction` must be finite and not negative, got {correction}.")
        self.groups = None if groups is None else checked_groups(groups)
        super().__init__(**options)
        self.add_state("_tally", MomentTally(by_row=False) if self.groups is None else GroupedMomentTally(self.groups))

    @checked_first
    def update(
        self, value: Value, weight: Value | None = None, *, group: int | str | Tensor | Sequence[str] | None = None
    ) -> Commit:
        """Add each value `weight` times. With `groups`, it needs a `group` as `GroupedMean` does."""
        return self._tally.prepare(value, weight, group)

    @formula()
    def compute(self) -> Tensor:
        about_mean = (self.squares - self.residual * (self.residual / self.count)).clamp(min=0)
        divisor = self.count - self.correction
        # Shares that add up to 1 may round to a little more, and dividing by that little would give a huge number.
        variance = torch.where(divisor > 1e-6 * min(self.correction, 1.0), about_mean / divisor, torch.nan)
        return variance.sqrt()[0] if self.groups is None else variance.sqrt()

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result or a list of them. Groups are drawn as `GroupedMean` draws them."""
        val = self.compute() if val is None else val
        if self.groups is None or isinstance(val, Sequence):
            return super().plot(val, ax)
        return plot_breakdown(val, ax, self.name or "standard deviation")
