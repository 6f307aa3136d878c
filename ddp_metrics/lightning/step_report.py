"""Global values for each interval of steps, sent to the trainer's loggers."""

from contextlib import suppress
from math import inf
from operator import attrgetter
from typing import Any

from ddp_metrics.inputs import describe, whole_number
from ddp_metrics.lightning import compat
from ddp_metrics.lightning.compat import Callback, LightningModule, Trainer
from ddp_metrics.lightning.coordinator import coordinator_of
from ddp_metrics.reporting.intervals import Intervals
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.warn_once import warn_on_main


class StepReport(Callback):
    """Every `every` optimizer steps, logs the module's attribute `metrics` over all ranks, without blocking.

    A report resets the metrics, except the running ones, so they must not also go to `self.log`. Values are logged at
    the number of optimizer steps done, or of batches under manual optimization, and the remainder when training ends.

    Args:
        metrics: The name of the module's attribute that holds a metric or a collection.
        every: The number of steps between two reports.

    >>> callback = StepReport("step_metrics", every=50)
    """

    def __init__(self, metrics: str, every: int) -> None:
        if not isinstance(metrics, str):
            raise TypeError(f"`metrics` must be the name of the module's attribute, got {describe(metrics)}.")
        self._attribute, self._every = metrics, whole_number(every, "every", least=1)
        self._intervals: Intervals | None = None

    @property
    def state_key(self) -> str:
        return self._generate_state_key(metrics=self._attribute)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        coordinator_of(trainer, self)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Drop what a tuner or a failed fit has left before the first interval. MetricCheckpoint loads after this.
        self._open(trainer, pl_module).discard()

    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer, pl_module).discard()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._intervals = self._open(trainer, pl_module)
        self._intervals.warm_up()
        coordinator_of(trainer, self).intervals[self.state_key] = self._intervals
        if not trainer.loggers:
            warn_on_main(f"StepReport({self._attribute!r}) has nowhere to write: the Trainer has no logger.")

    # Not `on_train_batch_end`: the module's own hook of that name runs after ours, and may still update the metrics.
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._advance(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._advance(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._intervals is not None and compat.steps_done(trainer) > self._intervals.opened_at:
            self._intervals.close(compat.steps_done(trainer))
        self._send(trainer, wait_through=inf)
        if self._intervals is not None:
            self._intervals.leave()
        self._close(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._intervals is not None:
            self._intervals.wait_briefly()
        with suppress(SyncError):
            self._send(trainer)
        self._close(trainer)

    def _close(self, trainer: Trainer) -> None:
        self._intervals = None
        coordinator_of(trainer, self).intervals.pop(self.state_key, None)

    def _open(self, trainer: Trainer, pl_module: LightningModule) -> Intervals:
        try:
            metrics = attrgetter(self._attribute)(pl_module)
        except AttributeError:
            raise ValueError(
                f"StepReport was given {self._attribute!r}, which is no attribute of {type(pl_module).__name__}."
            ) from None
        return Intervals(metrics, self._every, compat.steps_done(trainer))

    def _advance(self, trainer: Trainer) -> None:
        if self._intervals is None:
            return
        logged = coordinator_of(trainer, self).logged_ids(*compat.LOOPS_BY_STAGE["fit"])
        for name, member in self._intervals.members.items():
            if id(member.metric) in logged:
                raise ValueError(
                    f"The metric {name!r} of {self._attribute!r} goes to both StepReport and `self.log`, and each "
                    "would reset it under the other. Give one a `clone()` with another prefix, and update both."
                )
        if compat.steps_done(trainer) >= self._intervals.due_at:
            self._intervals.close(compat.steps_done(trainer))
        self._send(trainer)

    def _send(self, trainer: Trainer, wait_through: float = -1) -> None:
        for report, reading in () if self._intervals is None else self._intervals.finished(wait_through):
            for logger in trainer.loggers:
                logger.log_metrics(dict(reading.with_data), step=report.step)
                logger.save()
