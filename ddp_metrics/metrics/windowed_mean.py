"""The mean of the latest updates."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final

from torch import Tensor

from ddp_metrics.kernels.inputs import whole_number
from ddp_metrics.kernels.table import Table
from ddp_metrics.metrics.options import Options
from ddp_metrics.metrics.results import Keys, Purpose
from ddp_metrics.metrics.weighted import WeightedMetric

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_WINDOW: Final = 100_000


class WindowedMean(WeightedMetric):
    """The weighted mean of each rank's last `window` updates, at most 100,000.

    >>> recent = WindowedMean(2)
    >>> for loss in (float("nan"), 1.0, 3.0):
    ...     recent.update(loss)
    >>> recent.compute()
    tensor(2., dtype=torch.float64)
    """

    _is_running = True

    def __init__(self, window: int, **options: Unpack[Options]) -> None:
        self.window = whole_number(window, "window", least=1, most=MAX_WINDOW)
        super().__init__(**options)

    def _new_table(self) -> Table:
        return Table(rows=self.window, keep=0.0)

    def _shape(self) -> dict[str, Any]:
        return {"window": self.window}

    def _make_room(self) -> None:
        # Newest first, with no cursor: rows of one age then line up across ranks, checkpoints and graph replays.
        self._table.shift_rows()

    def _rows(self, purpose: Purpose, keys: Keys) -> Tensor:
        rows = super()._rows(purpose, keys)
        if purpose == "state":
            return rows
        return rows[:1] if purpose == "step" else rows.sum(0, keepdim=True)
