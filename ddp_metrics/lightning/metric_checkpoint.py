"""Carries the module's metrics through a checkpoint."""

from functools import partial
from typing import Any, Final

from torchmetrics import Metric

from ddp_metrics.core import saved
from ddp_metrics.core.member import Member
from ddp_metrics.core.reduction import MemberSet, collection_agenda
from ddp_metrics.lightning import compat
from ddp_metrics.lightning.compat import Callback, LightningModule, Trainer
from ddp_metrics.lightning.coordinator import coordinator_of
from ddp_metrics.lightning.module_metrics import metrics_of, shared_members
from ddp_metrics.lightning.saved_logging import is_of_running_epoch
from ddp_metrics.warn_once import warn_on_main

# The key in a checkpoint, and the entry's class. The entry is a promise to users: see docs/reference.md.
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
    _saved_epoch: int | None = None
    _logged: list[Metric]
    _hand_reset: list[Metric]

    def __init__(self) -> None:
        self._forget()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        coordinator_of(trainer, self)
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
            warn_on_main(
                "The checkpoint holds no metrics, so they start empty. It was saved without MetricCheckpoint, or after "
                "an exception, when the ranks could not add up their states."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Load no earlier than this, since the sanity check may update or reset metrics.
        members = _shared_members(trainer)
        if unsavable := [path for path, member in members.items() if member.obstacle_to_saving]:
            warn_on_main(
                f"MetricCheckpoint leaves out {unsavable}: a metric that wraps others or has its own reduction cannot "
                "be restored at another world size."
            )
        self._load(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Training never starts in a run that had finished, nor after a tuner has put back what it found.
        if stage == "fit":
            self._load(trainer)

    def _load(self, trainer: Trainer) -> None:
        if (entry := self._to_load) is None:
            return
        members = _shared_members(trainer)
        # A metric that was left out on purpose is no cause for a warning. An older checkpoint does not name those.
        left_out = entry.get("left_out", members.keys() - entry["metrics"].keys())
        members = {path: member for path, member in members.items() if path in entry["metrics"] or path not in left_out}
        saved.load(members, entry["metrics"], strict=False, warn=warn_on_main)
        self._to_load, self._saved_epoch = None, entry.get("epoch")
        self._logged = [members[path].metric for path in entry["logged"] if path in members]
        self._hand_reset = [members[path].metric for path in entry["unfinished"] if path in members]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Resumed after an epoch's last batch, Lightning moves on without the resets that end an epoch.
        if not is_of_running_epoch(self._saved_epoch, trainer, batch_idx):
            for metric in (*self._logged, *self._hand_reset):
                metric.reset()
        self._forget()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The module's own hook runs next, and resets what it means to.
        self._hand_reset = []
        if compat.is_epoch_cut_short(trainer):
            # The resets are about to run, but a resumed run goes on with this epoch.
            self._cut_short = self._cut_short or self._entry(trainer)
        else:
            self._has_epoch_ended = True

    def _forget(self) -> None:
        self._to_load, self._cut_short, self._has_epoch_ended = None, None, False
        self._logged, self._hand_reset = [], []

    def _entry(self, trainer: Trainer) -> dict[str, Any]:
        coordinator = coordinator_of(trainer, self)
        validated = coordinator.logged_ids(compat.VALIDATION_LOOP)
        logged = coordinator.logged_ids(compat.TRAINING_LOOP) | set(map(id, self._logged))
        # Checkpoints are written just before these are reset.
        finished = coordinator.ids_of_ended_intervals() | (validated if trainer.validating else set())
        finished |= logged if self._has_epoch_ended else set()

        members = {
            path: member
            for path, member in _shared_members(trainer).items()
            if id(member.metric) not in finished and not member.obstacle_to_saving
        }
        managed = logged | validated | coordinator.reported_ids()
        by_hand = [path for path, member in members.items() if id(member.metric) not in managed]
        return {
            **saved.header(_SAVED_CLASS),
            # What has been restored and has had no batch since is still that of the epoch in which it was saved.
            "epoch": self._saved_epoch if self._logged or self._hand_reset else trainer.current_epoch,
            "metrics": saved.save(MemberSet(members, partial(collection_agenda, str, _SAVED_CLASS))),
            "left_out": [path for path in metrics_of(trainer.lightning_module) if path not in members],
            "logged": [path for path, member in members.items() if id(member.metric) in logged],
            "unfinished": [path for path in by_hand if not self._has_epoch_ended and not members[path].spans_reports],
        }


def _shared_members(trainer: Trainer) -> dict[str, Member]:
    return shared_members(trainer.lightning_module, trainer.world_size)
