"""The mean of the latest updates."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from ddp_metrics.core.built_in import WeightedMetric, formula_of_mean
from ddp_metrics.core.options import Options
from ddp_metrics.inputs import whole_number
from ddp_metrics.state.weighted import WindowTally

if TYPE_CHECKING:
    from typing_extensions import Unpack


MAX_WINDOW: Final = 100_000


class WindowedMean(WeightedMetric):
    """The weighted mean of each rank's last `window` updates, at most 100,000.

    Args:
        window: How many of the latest updates count.
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> recent = WindowedMean(2)
    >>> for loss in (float("nan"), 1.0, 3.0):
    ...     recent.update(loss)
    >>> recent.compute()
    tensor(2., dtype=torch.float64)
    """

    def __init__(self, window: int, **options: Unpack[Options]) -> None:
        self.window = whole_number(window, "window", least=1, most=MAX_WINDOW)
        super().__init__(**options)
        self.add_state("_tally", WindowTally(self.window))

    compute = formula_of_mean()
