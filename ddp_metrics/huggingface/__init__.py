"""Exact language-model metrics in the logs of a Hugging Face `Trainer`, from one call."""

from ddp_metrics.huggingface.tracker import Tracker, track

__all__ = ["Tracker", "track"]
