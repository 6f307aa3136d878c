"""All that the callbacks assume about Lightning beyond its public hooks."""

import warnings
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Final

from ddp_metrics.sync.groups import global_rank

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch import LightningModule as LightningModule
    from lightning.pytorch import Trainer as Trainer
    from lightning.pytorch.callbacks import Checkpoint as Checkpoint
else:
    _PACKAGES = [
        import_module(name) for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.split(".")[0])
    ]
    if not _PACKAGES:
        raise ModuleNotFoundError("ddp_metrics.lightning needs Lightning: `pip install lightning`.", name="lightning")
    LightningModule, Trainer = _PACKAGES[0].LightningModule, _PACKAGES[0].Trainer

    # The two packages have separate classes, and each Trainer accepts only its own.
    class Callback(*(package.Callback for package in _PACKAGES)):
        pass

    class Checkpoint(*(package.callbacks.Checkpoint for package in _PACKAGES)):
        pass


VALIDATION_LOOP: Final = "fit_loop.epoch_loop.val_loop"
TRAINING_RESULTS: Final = "fit_loop.epoch_loop._results"
VALIDATION_RESULTS: Final = f"{VALIDATION_LOOP}._results"
RESULTS_BY_STAGE: Final = {
    "fit": (TRAINING_RESULTS, VALIDATION_RESULTS),
    "validate": ("validate_loop._results",),
    "test": ("test_loop._results",),
}


def internal(trainer: Trainer, path: str, user: object) -> Any:
    """A private part of the trainer. Callbacks ask for theirs in `setup`, so that a change fails at once."""
    try:
        return attrgetter(path)(trainer)
    except AttributeError:
        raise RuntimeError(
            f"{type(user).__name__} relies on `trainer.{path}`, which this version of Lightning does not have. Upgrade "
            "ddp_metrics, or use a Lightning version that its README lists."
        ) from None


def logged_by_loader(trainer: Trainer, results: str, user: object) -> set[tuple[int, int | None]]:
    """The id of each thing that `self.log` was given in a loop, with the loader's index if there are several."""
    return {(id(entry.value), entry.meta.dataloader_idx) for entry in internal(trainer, results, user).values()}


def logged_ids(trainer: Trainer, results: str, user: object) -> set[int]:
    """Lightning resets these metrics when the loop's epoch ends."""
    return {each for each, _ in logged_by_loader(trainer, results, user)}


def flat_loaders(loaders: Any) -> list[Any]:
    """The iterables in what a `*_dataloader` hook returned, in the order of `dataloader_idx`."""
    loaders = getattr(loaders, "flattened", loaders)
    if isinstance(loaders, (dict, list, tuple)):
        parts = loaders.values() if isinstance(loaders, dict) else loaders
        return [loader for part in parts for loader in flat_loaders(part)]
    return [] if loaders is None else [loaders]


def callbacks_of(trainer: Any) -> list[Any]:
    # Lightning sets this public attribute from outside the class, so type checkers do not see it.
    return list(trainer.callbacks)


def warn_on_main(message: str) -> None:
    if global_rank() == 0:
        warnings.warn(message, stacklevel=2)
