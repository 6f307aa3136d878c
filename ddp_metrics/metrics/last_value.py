"""The latest step's value."""

from ddp_metrics.kernels.table import Table
from ddp_metrics.metrics.weighted import WeightedMetric


class LastValue(WeightedMetric):
    """The weighted mean of each rank's most recent update. An update of weight 0 is still a step.

    >>> last = LastValue()
    >>> last.update(9.0, 5)
    >>> last.update(1.0, 10)
    >>> last.compute()
    tensor(1., dtype=torch.float64)
    """

    _is_plain_mean = True

    def _new_table(self) -> Table:
        return Table(rows=1, keep=0.0)
