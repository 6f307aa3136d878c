"""The weighted mean."""

from ddp_metrics.metrics.weighted import WeightedMetric


class MeanLoss(WeightedMetric):
    """The weighted mean of all updates on all ranks.

    >>> loss = MeanLoss()
    >>> loss.update(1.0, 1)  # a mean loss and its token count
    >>> loss.update(3.0, 3)
    >>> loss.compute()
    tensor(2.5000, dtype=torch.float64)
    """

    higher_is_better = False
    _is_plain_mean = True
