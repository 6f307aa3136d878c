"""The weighted sum."""

from torch import Tensor

from ddp_metrics.metrics.weighted import WeightedMetric


class Total(WeightedMetric):
    """The sum of ``value * weight`` on all ranks, such as the tokens seen so far. It is 0 before any update.

    >>> tokens = Total()
    >>> tokens.update(512)
    >>> tokens.update(384)
    >>> tokens.compute()
    tensor(896., dtype=torch.float64)
    """

    _is_running = True

    def _evaluate(self, rows: Tensor) -> Tensor:
        return rows[0, 0]
