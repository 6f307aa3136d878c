"""One line an epoch, with the values that ModelCheckpoint sees."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ddp_metrics.inputs import describe
from ddp_metrics.lightning.compat import LOOPS_BY_STAGE, Callback, LightningModule, Trainer
from ddp_metrics.lightning.coordinator import coordinator_of
from ddp_metrics.lightning.pitfalls import Pitfalls
from ddp_metrics.reporting.formatting import step_field, value_fields
from ddp_metrics.reporting.output import log_line
from ddp_metrics.reporting.report import Report, flat_values
from ddp_metrics.reporting.wildcards import checked_wildcards, matching
from ddp_metrics.sync.collectives import gather_objects


class EpochReport(Callback):
    """Logs one line on rank 0 for each training epoch, `validate` and `test`, through the logger `ddp_metrics`.

    It also makes a manual `compute()` in the module's `on_train_epoch_end` safe under the progress bar, and warns
    once of keys that differ between ranks, of misused metrics and of evaluation samplers that pad.

    Args:
        on_synced: Called with the epoch's `Report` on every rank, once all its metrics are reduced.
        keys: Wildcards for the keys to report; by default all.

    >>> callback = EpochReport(keys=["*/loss", "val/*"])
    """

    def __init__(
        self, on_synced: Callable[[Report], object] | None = None, keys: str | Sequence[str] | None = None
    ) -> None:
        if on_synced is not None and not callable(on_synced):
            raise TypeError(f"`on_synced` must be a function or None, got {describe(on_synced)}.")
        self._on_synced, self._patterns = on_synced, checked_wildcards("*" if keys is None else keys, "keys")
        self._pitfalls = Pitfalls()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        coordinator_of(trainer, self).epoch_reports[id(self)] = self._report

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        coordinator_of(trainer, self).epoch_reports.pop(id(self), None)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._pitfalls.check_padding("validation", trainer.val_dataloaders, trainer.num_val_batches)
        if trainer.state.fn == "validate":
            self._report(trainer, "validate", trainer.callback_metrics)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pitfalls.check_padding("test", trainer.test_dataloaders, trainer.num_test_batches)
        self._report(trainer, "test", trainer.callback_metrics)

    def _report(self, trainer: Trainer, heading: str, monitored: Mapping[str, Any]) -> None:
        # What evaluation logs on step reaches the loggers only, and can be just as wrong.
        ranks = gather_objects((flat_values(monitored), flat_values(trainer.logged_metrics)))
        self._pitfalls.check_agreement([{**logged, **values} for values, logged in ranks])
        loops = LOOPS_BY_STAGE.get(trainer.state.fn or "", ())
        coordinator = coordinator_of(trainer, self)
        self._pitfalls.check_metrics(
            trainer, list(map(coordinator.logged_by_loader, loops)), coordinator.reported_ids()
        )
        # Rank 0's values on every rank, so that what `on_synced` decides is the same everywhere.
        values = {key: ranks[0][0][key] for key in sorted(matching(ranks[0][0], self._patterns))}
        step = trainer.global_step
        if trainer.is_global_zero:
            log_line([heading, step_field(step, None), *value_fields(values)])
        if self._on_synced is not None:
            self._on_synced(
                Report(step=step, epoch=trainer.current_epoch, values=values, is_main=trainer.is_global_zero)
            )
