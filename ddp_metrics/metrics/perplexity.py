"""Perplexity from a loss."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ddp_metrics.core.built_in import WeightedMetric, formula_of_mean
from ddp_metrics.core.options import Options
from ddp_metrics.state.tally import Tally

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Perplexity(WeightedMetric):
    """The exponential of the weighted mean of a loss in nats. It is not a mean of perplexities.

    Args:
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> from math import log
    >>> perplexity = Perplexity()
    >>> perplexity.update(log(2))
    >>> perplexity.update(log(8))
    >>> round(perplexity.compute().item(), 9)
    4.0
    """

    higher_is_better = False

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.add_state("_tally", Tally())

    compute = formula_of_mean(torch.exp)
