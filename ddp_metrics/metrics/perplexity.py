"""Perplexity from a loss."""

from torch import Tensor

from ddp_metrics.metrics.weighted import WeightedMetric


class Perplexity(WeightedMetric):
    """The exponential of the weighted mean of a loss in nats. It is not a mean of perplexities.

    >>> from math import log
    >>> perplexity = Perplexity()
    >>> perplexity.update(log(2))
    >>> perplexity.update(log(8))
    >>> round(perplexity.compute().item(), 9)
    4.0
    """

    higher_is_better = False
    _is_plain_mean = True

    def _from_mean(self, mean: Tensor) -> Tensor:
        return mean.exp()
