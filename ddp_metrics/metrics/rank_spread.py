"""The ranks whose own means are the lowest and the highest."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ddp_metrics.core.built_in import WeightedMetric, formula
from ddp_metrics.core.options import Options
from ddp_metrics.core.plots import plot_rank_spread
from ddp_metrics.state.by_rank import RankTally
from ddp_metrics.sync.groups import rank_and_size

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RankSpread(WeightedMetric):
    """The lowest and the highest of the ranks' own means, and the global ranks that have them.

    Idle ranks are left out, a NaN counts as highest, and a tie goes to the first rank. It is saved as empty.

    Args:
        options: Those that all metrics take. A `transform` leaves the ranks' numbers alone.

    >>> seconds = RankSpread()
    >>> seconds.update(0.25)
    >>> seconds.update(0.75)
    >>> {name: each.item() for name, each in seconds.compute().items()}  # one process is rank 0
    {'low': 0.5, 'high': 0.5, 'low_rank': 0.0, 'high_rank': 0.0}
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.add_state("_tally", RankTally(partial(rank_and_size, None)))

    @formula(untransformed=("low_rank", "high_rank"))
    def compute(self) -> dict[str, Tensor]:
        means, is_busy = self.sum / self.count, self.count != 0
        low = torch.where(means.isnan().all(), torch.nan, means.masked_fill(means.isnan(), torch.inf).amin())
        ends = torch.stack([low, means.masked_fill(~is_busy, -torch.inf).amax()])
        is_at_end = is_busy & ((means == ends[:, None]) | (means.isnan() & ends[:, None].isnan()))
        found = torch.where(is_busy.any(), torch.cat([ends, is_at_end.int().argmax(1).to(ends.dtype)]), torch.nan)
        return dict(zip(("low", "high", "low_rank", "high_rank"), found.unbind(), strict=True))

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result or a list of them, as a band whose furthest points are marked with their ranks."""
        return plot_rank_spread(self.compute() if val is None else val, ax, self.name or "mean of a rank")
