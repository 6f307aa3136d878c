"""Carries the module's metrics through a checkpoint."""

from typing import Any, Final

from torchmetrics import Metric

from ddp_metrics.lightning import compat
from ddp_metrics.lightning.compat import Callback, LightningModule, Trainer
from ddp_metrics.lightning.module_metrics import metrics_of
from ddp_metrics.lightning.step_report import StepReport
from ddp_metrics.metrics import saved, stock
from ddp_metrics.metrics.collection import MetricCollection
from ddp_metrics.metrics.reduction import route_of
from ddp_metrics.reporting.intervals import is_running

# The key in a checkpoint, and the entry's class. The entry is a promise to users: see docs/saved-format.md.
_KEY: Final = "ddp_metrics"
_SAVED_CLASS: Final = "MetricCheckpoint"


class MetricCheckpoint(Callback):
    """Saves the module's metrics, summed over all ranks, in each checkpoint, and restores them at any world size.

    A run that resumes mid-epoch goes on with that epoch's metrics. One that resumes with a new epoch leaks nothing
    into it.

    >>> callback = MetricCheckpoint()
    """

    _to_load: dict[str, Any] | None
    _cut_short: dict[str, Any] | None
    _has_epoch_ended: bool
    # Restored metrics that belong to the epoch in which they were saved.
    _logged: list[Metric]
    _hand_reset: list[Metric]

    def __init__(self) -> None:
        self._forget()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for results in compat.RESULTS_BY_STAGE["fit"]:
            compat.internal(trainer, results, self)
        if stage == "fit":
            self._forget()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # After an exception this may run on one rank only, so there must be no collective.
        if not trainer.interrupted or trainer.world_size == 1:
            checkpoint[_KEY] = self._cut_short or self._entry(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        if _KEY in checkpoint:
            saved.check_header(checkpoint[_KEY], _SAVED_CLASS)
            self._to_load = checkpoint[_KEY]
        else:
            compat.warn_on_main(
                "The checkpoint holds no metrics, so they start empty. It was saved without MetricCheckpoint, or after "
                "an exception, when the ranks could not add up their states."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not earlier, since the sanity check may update or reset metrics.
        metrics = _shared_metrics(trainer)
        if unsavable := [path for path, metric in metrics.items() if not stock.is_savable(metric)]:
            compat.warn_on_main(
                f"MetricCheckpoint leaves out {unsavable}: a metric that wraps others or has its own reduction cannot "
                "be restored at another world size."
            )
        if (entry := self._to_load) is None:
            return
        if missing := [path for path in entry["metrics"] if path not in metrics]:
            compat.warn_on_main(f"The checkpoint has the metrics {missing}, which the module does not.")
        states = {path: state for path, state in entry["metrics"].items() if path in metrics}
        members = {_member_key(path): state for path, state in states.items()}
        _together({path: metrics[path] for path in states}).load_global_state_dict(
            {**saved.header("MetricCollection"), "members": members}
        )
        self._to_load = None
        self._logged = [metrics[path] for path in entry["logged"] if path in states]
        self._hand_reset = [metrics[path] for path in entry["unfinished"] if path in states]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Resumed after an epoch's last batch, Lightning moves on without the resets that end an epoch.
        if batch_idx == 0:
            for metric in (*self._logged, *self._hand_reset):
                metric.reset()
        self._forget()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The progress bar may have begun to compute the logged metrics on rank 0. They must go before any save does.
        _ = trainer.callback_metrics
        # The module's own hook runs next, and resets what it means to.
        self._hand_reset = []
        if not trainer.is_last_batch and trainer.fit_loop.batch_idx + 1 < trainer.num_training_batches:
            # Stopped mid-epoch, by `max_steps` or early stopping. The resets are about to run, but a resumed run goes
            # on with the next batch.
            self._cut_short = self._cut_short or self._entry(trainer)
        else:
            self._has_epoch_ended = True

    def _forget(self) -> None:
        self._to_load, self._cut_short, self._has_epoch_ended = None, None, False
        self._logged, self._hand_reset = [], []

    def _entry(self, trainer: Trainer) -> dict[str, Any]:
        reports = [each for each in compat.callbacks_of(trainer) if isinstance(each, StepReport)]
        reported = {id(metric) for each in reports for metric in each._members()}
        logged = compat.logged_ids(trainer, compat.TRAINING_RESULTS, self) | set(map(id, self._logged))
        # Checkpoints are written just before these are reset.
        finished = compat.logged_ids(trainer, compat.VALIDATION_RESULTS, self)
        finished |= {id(metric) for each in reports for metric in each._about_to_reset(trainer)}
        finished |= logged if self._has_epoch_ended else set()

        metrics = {
            path: metric
            for path, metric in _shared_metrics(trainer).items()
            if id(metric) not in finished and stock.is_savable(metric)
        }
        members = _together(metrics).global_state_dict()["members"]
        by_hand = [path for path, metric in metrics.items() if id(metric) not in logged | reported]
        return {
            **saved.header(_SAVED_CLASS),
            "metrics": {path: members[_member_key(path)] for path in metrics},
            "logged": [path for path, metric in metrics.items() if id(metric) in logged],
            "unfinished": [path for path in by_hand if not self._has_epoch_ended and not is_running(metrics[path])],
        }


def _shared_metrics(trainer: Trainer) -> dict[str, Metric]:
    """The module's metrics by attribute path, less those that each of several ranks keeps to itself."""
    metrics = metrics_of(trainer.lightning_module).items()
    return {path: metric for path, metric in metrics if trainer.world_size == 1 or route_of(metric, "state")}


def _member_key(path: str) -> str:
    """A member's key may have no dot, nor be an attribute of the collection."""
    return "/" + path.replace("/", "//").replace(".", "/")


def _together(metrics: dict[str, Metric]) -> MetricCollection:
    return MetricCollection({_member_key(path): metric for path, metric in metrics.items()}, name=_SAVED_CLASS)
