"""Metrics for distributed training: the number you log is the number one process would have computed on all the data.

>>> from ddp_metrics import MeanLoss, MetricCollection, Perplexity
>>> metrics = MetricCollection({"loss": MeanLoss(), "perplexity": Perplexity()})
>>> metrics.update(1.0, 100)  # a batch's mean loss, and its number of tokens
>>> metrics.update(3.0, 300)
>>> {name: round(value.item(), 2) for name, value in metrics.compute().items()}  # over all ranks
{'loss': 2.5, 'perplexity': 12.18}

The names below and those of `ddp_metrics.lightning` are the public interface. The modules behind them are not.
"""

from ddp_metrics.kernels.logits import token_losses
from ddp_metrics.metrics.bits_per_byte import BitsPerByte
from ddp_metrics.metrics.collection import MetricCollection
from ddp_metrics.metrics.extremes import Maximum, Minimum
from ddp_metrics.metrics.grouped_mean import GroupedMean
from ddp_metrics.metrics.keyed_mean import KeyedMean
from ddp_metrics.metrics.last_value import LastValue
from ddp_metrics.metrics.logits_perplexity import LogitsPerplexity
from ddp_metrics.metrics.mean_loss import MeanLoss
from ddp_metrics.metrics.moving_average import MovingAverage
from ddp_metrics.metrics.perplexity import Perplexity
from ddp_metrics.metrics.results import Totals
from ddp_metrics.metrics.total import Total
from ddp_metrics.metrics.windowed_mean import WindowedMean
from ddp_metrics.sync.errors import SyncError

__all__ = [
    "BitsPerByte",
    "GroupedMean",
    "KeyedMean",
    "LastValue",
    "LogitsPerplexity",
    "Maximum",
    "MeanLoss",
    "MetricCollection",
    "Minimum",
    "MovingAverage",
    "Perplexity",
    "SyncError",
    "Total",
    "Totals",
    "WindowedMean",
    "token_losses",
]
