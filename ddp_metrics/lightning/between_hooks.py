"""Gives the mixin a turn after each of the user's callbacks at the end of an epoch."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Final

from ddp_metrics.lightning import compat
from ddp_metrics.lightning.compat import Callback, Trainer
from ddp_metrics.sync.groups import GroupRanks
from ddp_metrics.sync.rank_check import Agenda, agree

_AGENDA: Final = Agenda("The end of an epoch", advice="Every rank must run the same loops of the Trainer.")
_PACKAGES_THAT_LOG_NOTHING: Final = ("lightning.", "pytorch_lightning.", "ddp_metrics.")


class _Turn(Callback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._action()

    on_validation_epoch_end = on_test_epoch_end = on_train_epoch_end


def add_turns(trainer: Trainer, hook: str, ranks: GroupRanks, action: Callable[[], None]) -> None:
    """Run `action` after each callback that has this hook on all ranks. Every rank must call it."""
    callbacks, seen = compat.callbacks_of(trainer), Counter[str]()
    places: dict[str, int] = {}
    for place, callback in enumerate(callbacks):
        is_foreign = not str(getattr(getattr(callback, hook), "__module__", "")).startswith(_PACKAGES_THAT_LOG_NOTHING)
        if is_foreign and not compat.is_monitor(trainer, callback):
            seen[kind := type(callback).__qualname__] += 1
            places[f"{kind} {seen[kind]}"] = place
    # Some programs add a callback on rank 0 alone.
    anywhere = set(agree(ranks, _AGENDA, {"present": sorted(places)}, None)["present"])
    lacking = agree(ranks, _AGENDA, {"absent": sorted(anywhere - places.keys())}, None)["absent"] if anywhere else []
    for place in sorted((places[name] for name in anywhere.difference(lacking)), reverse=True):
        callbacks.insert(place + 1, _Turn(action))
    compat.set_callbacks(trainer, callbacks)


def remove_turns(trainer: Trainer) -> None:
    compat.set_callbacks(trainer, [kept for kept in compat.callbacks_of(trainer) if not isinstance(kept, _Turn)])
