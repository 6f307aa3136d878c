"""What a checkpoint holds of `ExactLogging`. It is a promise to users: see docs/saved-format.md before changing it."""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any, Final

from torchmetrics import Metric

from ddp_metrics.core import saved
from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.member import Member
from ddp_metrics.core.member_set import MemberSet, collection_agenda
from ddp_metrics.inputs import describe
from ddp_metrics.lightning.compat import warn_on_main
from ddp_metrics.lightning.ledger import Ledger
from ddp_metrics.lightning.logged import Key, LoggedMetric, LoggedNumber, Sums

KEY: Final = "ddp_metrics_logging"
_SAVED_CLASS: Final = "ExactLogging"
_KEY_FIELDS: Final = tuple(each.name for each in fields(Key))


def entry(ledger: Ledger | None, unlogged: Mapping[str, Member] | None = None) -> dict[str, Any]:
    """The sums of the running training epoch, or with no ledger none. With one, every rank must call it.

    Args:
        ledger: That of training.
        unlogged: By their paths, metrics that may yet be logged when the epoch ends.
    """
    if ledger is None:
        return {**saved.header(_SAVED_CLASS), "numbers": [], "metric_keys": [], "metrics": {}}
    numbers = [{**asdict(key), **sums._asdict()} for key, sums in ledger.epoch_sums().items()]
    metrics = [each for each in ledger.logged.values() if isinstance(each, LoggedMetric) and _is_savable(each, ledger)]
    members = {**(unlogged or {}), **{str(each.key.metric_path): each.member for each in metrics}}
    return {
        **saved.header(_SAVED_CLASS),
        "numbers": numbers,
        "metric_keys": [asdict(each.key) for each in metrics],
        "metrics": saved.save(MemberSet(members, partial(collection_agenda, str, _SAVED_CLASS))),
    }


def _is_savable(logged: LoggedMetric, ledger: Ledger) -> bool:
    if obstacle := logged.member.obstacle_to_saving:
        warn_on_main(
            f"The metric {logged.key.metric_path!r} {obstacle}, so a run that resumes mid-epoch starts it empty."
        )
    return not obstacle and (ledger.trainer.world_size == 1 or logged.member.route() is not None)


def checked(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The entry of a checkpoint, or one that says that it has none."""
    if KEY not in checkpoint:
        return {**entry(None), "is_missing": True}
    found: dict[str, Any] = checkpoint[KEY]
    saved.check_header(found, _SAVED_CLASS)
    for field, names in [("numbers", (*_KEY_FIELDS, *Sums._fields)), ("metric_keys", _KEY_FIELDS)]:
        rows = found.get(field)
        if not isinstance(rows, list) or not all(isinstance(row, dict) and row.keys() >= set(names) for row in rows):
            raise ValueError(f"The checkpoint's {KEY!r} needs a list of dicts as its {field!r}, got {describe(rows)}.")
    return found


def restore(ledger: Ledger, found: dict[str, Any]) -> None:
    """Go on with the saved epoch."""
    if found.get("is_missing"):
        warn_on_main(
            "The checkpoint holds no logged sums, so this epoch's values cover only the batches from here on. It was "
            "saved without ExactLogging, or after an exception, when the ranks could not add up their sums."
        )
    for row in found["numbers"]:
        logged = ledger.entry_for(_key_of(row))
        assert isinstance(logged, LoggedNumber)
        logged.restored = Sums(*(row[field] for field in Sums._fields))
        logged.is_in_epoch = logged.has_news = True
    modules = dict(ledger.trainer.lightning_module.named_modules(remove_duplicate=False))
    members = {path: member_for(each) for path in found["metrics"] if isinstance(each := modules.get(path), Metric)}
    for key in map(_key_of, found["metric_keys"]):
        if isinstance(modules.get(key.metric_path or ""), Metric):
            logged = ledger.entry_for(key)
            assert isinstance(logged, LoggedMetric)
            members[str(key.metric_path)], logged.is_in_epoch, logged.has_news = logged.member, True, True
    saved.load(members, found["metrics"], strict=False, warn=warn_on_main)


def _key_of(row: dict[str, Any]) -> Key:
    key = Key(*(row[field] for field in _KEY_FIELDS))
    return replace(key, ranks=None if key.ranks is None else tuple(key.ranks))
