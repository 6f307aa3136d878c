"""The median and the tails, in a fixed amount of memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ddp_metrics.core.built_in import BuiltInMetric, checked_first, formula
from ddp_metrics.core.options import Options, real_number
from ddp_metrics.core.plots import plot_quantiles
from ddp_metrics.inputs import Value
from ddp_metrics.kernels.buckets import NAN, number_of
from ddp_metrics.kernels.devices import widen
from ddp_metrics.state.histogram import HistogramTally
from ddp_metrics.state.tally import Commit

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Quantiles(BuiltInMetric):
    """For each `q`, the smallest value on any rank at or below which that share of the weight lies.

    It is within 1% for zero and for magnitudes from 1e-12 to 1e12. Well outside that range, a value counts as 0 or as
    infinite. An infinity sorts at its end, and a NaN makes every quantile NaN.

    Args:
        q: Shares from 0 to 1, or one. The result names 0.5 "p50", and 0.999 "p99.9".
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> tail = Quantiles()
    >>> tail.update(torch.arange(1, 101))
    >>> {name: each.item() for name, each in tail.compute().items()}
    {'p50': 50.0, 'p90': 90.0, 'p99': 99.0}
    """

    if TYPE_CHECKING:
        _tally: HistogramTally
        histogram: Tensor

    def __init__(self, q: float | Sequence[float] = (0.5, 0.9, 0.99), **options: Unpack[Options]) -> None:
        shares = _shares_by_name(q)
        self._names, self.q = tuple(shares), tuple(shares.values())
        super().__init__(**options)
        self.add_state("_tally", HistogramTally())

    @checked_first
    def update(self, value: Value, weight: Value | None = None) -> Commit:
        """Add each value `weight` times."""
        return self._tally.prepare(value, weight)

    @formula()
    def compute(self) -> dict[str, Tensor]:
        weights = self.histogram[:NAN]
        shares = torch.stack([widen(share, weights.device) for share in self.q])
        found = number_of(_buckets_reaching(shares, weights), weights.dtype)
        is_defined = (self.count > 0) & (self.histogram[NAN] == 0)
        return dict(zip(self._names, torch.where(is_defined, found, torch.nan).unbind(), strict=True))

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result or a list of them, as a line for each quantile."""
        return plot_quantiles(self.compute() if val is None else val, ax, self.name or "value", self._names)


def _buckets_reaching(shares: Tensor, weights: Tensor) -> Tensor:
    """For each share, the first bucket up to which that much of the weight lies."""
    has_weight = weights > 0
    # A GPU's cumsum may round differently from one bucket to the next, and an empty one must never be found.
    so_far = torch.where(has_weight, weights.cumsum(0), 0.0).cummax(0).values
    # Rounding must not break a tie. A share may be off in its last bits, as 3 * 0.1 is. Whole weights add up exactly,
    # and others with an error that depends on the split into ranks and batches.
    slack = torch.where((weights.frac() == 0).all(), 0.0, 1e-9 * (1 - shares)) + 1e-15
    reached = torch.searchsorted(so_far / so_far[-1], (shares * (1 - slack)).clamp(min=torch.finfo(shares.dtype).tiny))
    # The highest value may weigh too little to show in a sum.
    return torch.where(shares == 1, has_weight.cumsum(0).argmax(), reached)


def _shares_by_name(q: Any) -> dict[str, float]:
    given = q.numpy(force=True) if isinstance(q, Tensor) else q
    given = list(np.atleast_1d(given)) if isinstance(given, np.ndarray) else given
    shares: dict[str, float] = {}
    for number in given if isinstance(given, (list, tuple)) else [given]:
        # Convert a NumPy float by way of its digits, because 0.1 in float32 is more than a tenth.
        share = float(str(number)) if isinstance(number, np.floating) else real_number(number, "q")
        if not 0 <= share <= 1:
            raise ValueError(f"`q` must be between 0 and 1, such as 0.9 for the 90th percentile, got {number}.")
        name = "p" + np.format_float_positional(100 * abs(share), precision=12, fractional=False, trim="-")
        if name in shares:
            raise ValueError(f"`q` has {name} twice.")
        shares[name] = share
    if not shares:
        raise ValueError("`q` is empty. Pass at least one share, such as 0.5 for the median.")
    return shares
