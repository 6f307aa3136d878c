"""A mixin and callbacks for Lightning. Each works under both `lightning.pytorch` and `pytorch_lightning`."""

from ddp_metrics.lightning.epoch_report import EpochReport
from ddp_metrics.lightning.exact_logging import ExactLogging
from ddp_metrics.lightning.global_mean_gradients import GlobalMeanGradients
from ddp_metrics.lightning.isolate_validation import IsolateValidation
from ddp_metrics.lightning.lockstep import Lockstep
from ddp_metrics.lightning.metric_checkpoint import MetricCheckpoint
from ddp_metrics.lightning.step_report import StepReport

__all__ = [
    "EpochReport",
    "ExactLogging",
    "GlobalMeanGradients",
    "IsolateValidation",
    "Lockstep",
    "MetricCheckpoint",
    "StepReport",
]
