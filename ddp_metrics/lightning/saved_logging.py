"""What a checkpoint holds of `ExactLogging`. It is a promise to users: see docs/reference.md before changing it."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from functools import partial
from typing import Any, Final

from torchmetrics import Metric

from ddp_metrics.core import saved
from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.member import Member
from ddp_metrics.core.reduction import MemberSet, collection_agenda
from ddp_metrics.inputs import describe
from ddp_metrics.ledger.entry import Sums
from ddp_metrics.lightning.compat import Trainer
from ddp_metrics.lightning.logged import EPOCH, Key, LoggedMetric, LoggedNumber
from ddp_metrics.lightning.loop_log import LoopLog
from ddp_metrics.warn_once import warn_on_main

KEY: Final = "ddp_metrics_logging"
_SAVED_CLASS: Final = "ExactLogging"
_VERSION: Final = 2
_KEY_FIELDS: Final = tuple(field.name for field in fields(Key))


def entry(loop_log: LoopLog | None, unlogged: Mapping[str, Member] | None = None) -> dict[str, Any]:
    """The sums of the running training epoch, or with no loop_log none. With one, every rank must call it.

    Args:
        loop_log: That of training.
        unlogged: By their paths, metrics that may yet be logged when the epoch ends.
    """
    if loop_log is None:
        return {**saved.header(_SAVED_CLASS, _VERSION), "epoch": None, "numbers": [], "metric_keys": [], "metrics": {}}
    numbers = [
        {**asdict(logged.key), "group": group, **sums._asdict()} for logged, group, sums in loop_log.epoch_sums()
    ]
    metrics = [
        logged
        for logged in loop_log.logged.values()
        if isinstance(logged, LoggedMetric) and _is_savable(logged, loop_log)
    ]
    members = {**(unlogged or {}), **{str(logged.key.metric_path): logged.member for logged in metrics}}
    return {
        **saved.header(_SAVED_CLASS, _VERSION),
        "epoch": loop_log.trainer.current_epoch,
        "numbers": numbers,
        "metric_keys": [asdict(logged.key) for logged in metrics],
        "metrics": saved.save(MemberSet(members, partial(collection_agenda, str, _SAVED_CLASS))),
    }


def _is_savable(logged: LoggedMetric, loop_log: LoopLog) -> bool:
    if obstacle := logged.member.obstacle_to_saving:
        warn_on_main(
            f"The metric {logged.key.metric_path!r} {obstacle}, so a run that resumes mid-epoch starts it empty."
        )
    return not obstacle and (loop_log.trainer.world_size == 1 or logged.member.route() is not None)


def checked(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The entry of a checkpoint, or one that says that it has none."""
    if KEY not in checkpoint:
        return {**entry(None), "is_missing": True}
    found: dict[str, Any] = checkpoint[KEY]
    saved.check_header(found, _SAVED_CLASS, _VERSION)
    for field, names in [("numbers", (*_KEY_FIELDS, *Sums._fields)), ("metric_keys", _KEY_FIELDS)]:
        rows = found.get(field)
        if not isinstance(rows, list) or not all(isinstance(row, dict) and row.keys() >= set(names) for row in rows):
            raise ValueError(f"The checkpoint's {KEY!r} needs a list of dicts as its {field!r}, got {describe(rows)}.")
    return found


def is_of_running_epoch(saved_epoch: int | None, trainer: Trainer, batch_idx: int) -> bool:
    """Whether a resumed run, at its first batch, goes on with the epoch of a checkpoint's entry."""
    # Entries of version 1 do not name their epoch.
    return batch_idx > 0 if saved_epoch is None else saved_epoch == trainer.current_epoch


def restore(loop_log: LoopLog, found: dict[str, Any]) -> None:
    """Go on with the saved epoch."""
    if found.get("is_missing"):
        warn_on_main(
            "The checkpoint holds no logged sums, so this epoch's values cover only the batches from here on. It was "
            "saved without ExactLogging, or after an exception, when the ranks could not add up their sums."
        )
    for row in found["numbers"]:
        logged = loop_log.entry_for(Key.from_data(row))
        assert isinstance(logged, LoggedNumber)
        if loop_log.trainer.is_global_zero:
            logged.row(row.get("group")).restore(EPOCH, Sums(*(row[field] for field in Sums._fields)))
        logged.is_in_epoch = logged.has_news = True
    modules = dict(loop_log.trainer.lightning_module.named_modules(remove_duplicate=False))
    members = {path: member_for(module) for path in found["metrics"] if isinstance(module := modules.get(path), Metric)}
    for key in map(Key.from_data, found["metric_keys"]):
        if isinstance(modules.get(key.metric_path or ""), Metric):
            logged = loop_log.entry_for(key)
            assert isinstance(logged, LoggedMetric)
            members[str(key.metric_path)], logged.is_in_epoch, logged.has_news = logged.member, True, True
    saved.load(members, found["metrics"], strict=False, warn=warn_on_main)
