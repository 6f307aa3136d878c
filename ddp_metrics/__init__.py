"""Metrics for distributed training: the number you log is the number one process would have computed on all the data.

>>> from ddp_metrics import MeanLoss, MetricCollection, Perplexity
>>> metrics = MetricCollection({"loss": MeanLoss(), "perplexity": Perplexity()})
>>> metrics.update(1.0, 100)  # a batch's mean loss, and its number of tokens
>>> metrics.update(3.0, 300)
>>> {name: round(value.item(), 2) for name, value in metrics.compute().items()}  # over all ranks
{'loss': 2.5, 'perplexity': 12.18}

The public interface is the names below, and those of `ddp_metrics.lightning` and `ddp_metrics.testing`.
"""

from ddp_metrics.core.collection import MetricCollection
from ddp_metrics.core.metric import ExactMetric
from ddp_metrics.core.old_pickles import install_aliases as _install_aliases
from ddp_metrics.core.results import Totals
from ddp_metrics.metrics.bits_per_byte import BitsPerByte
from ddp_metrics.metrics.confidence_interval import ConfidenceInterval
from ddp_metrics.metrics.extremes import Maximum, Minimum
from ddp_metrics.metrics.grouped_mean import GroupedMean
from ddp_metrics.metrics.keyed_mean import KeyedMean
from ddp_metrics.metrics.last_value import LastValue
from ddp_metrics.metrics.logits_perplexity import LogitsPerplexity
from ddp_metrics.metrics.mean_loss import MeanLoss
from ddp_metrics.metrics.moving_average import MovingAverage
from ddp_metrics.metrics.perplexity import Perplexity
from ddp_metrics.metrics.quantiles import Quantiles
from ddp_metrics.metrics.rank_spread import RankSpread
from ddp_metrics.metrics.standard_deviation import StandardDeviation
from ddp_metrics.metrics.standard_error import StandardError
from ddp_metrics.metrics.token_accuracy import TokenAccuracy
from ddp_metrics.metrics.token_entropy import TokenEntropy
from ddp_metrics.metrics.token_loss import TokenLoss
from ddp_metrics.metrics.total import Total
from ddp_metrics.metrics.windowed_mean import WindowedMean
from ddp_metrics.reporting.global_state import GlobalState
from ddp_metrics.reporting.report import Report
from ddp_metrics.reporting.reporter import Reporter
from ddp_metrics.reporting.steps import optimizer_steps
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.tokens.losses import token_losses
from ddp_metrics.tokens.statistics import TokenStatistics, token_statistics
from ddp_metrics.training.accumulation import MicroBatch, accumulation_windows
from ddp_metrics.training.eval_sampler import EvalSampler
from ddp_metrics.training.gather_samples import gather_samples
from ddp_metrics.training.global_mean import global_mean
from ddp_metrics.training.lockstep import lockstep
from ddp_metrics.training.padding import real_sample_mask
from ddp_metrics.training.rng import isolated_rng

__all__ = [
    "BitsPerByte",
    "ConfidenceInterval",
    "EvalSampler",
    "ExactMetric",
    "GlobalState",
    "GroupedMean",
    "KeyedMean",
    "LastValue",
    "LogitsPerplexity",
    "Maximum",
    "MeanLoss",
    "MetricCollection",
    "MicroBatch",
    "Minimum",
    "MovingAverage",
    "Perplexity",
    "Quantiles",
    "RankSpread",
    "Report",
    "Reporter",
    "StandardDeviation",
    "StandardError",
    "SyncError",
    "TokenAccuracy",
    "TokenEntropy",
    "TokenLoss",
    "TokenStatistics",
    "Total",
    "Totals",
    "WindowedMean",
    "accumulation_windows",
    "gather_samples",
    "global_mean",
    "isolated_rng",
    "lockstep",
    "optimizer_steps",
    "real_sample_mask",
    "token_losses",
    "token_statistics",
]

_install_aliases(
    {
        "ddp_metrics.kernels.logits": {"token_losses": token_losses},
        "ddp_metrics.metrics.collection": {"MetricCollection": MetricCollection},
        "ddp_metrics.metrics.results": {"Totals": Totals},
    }
)
