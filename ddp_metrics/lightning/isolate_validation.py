"""Keeps validation from shifting the random numbers of training."""

from collections.abc import Callable
from functools import partial
from random import SystemRandom
from typing import Any, Final

from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Subset

from ddp_metrics.lightning import compat
from ddp_metrics.lightning.compat import Callback, LightningModule, Trainer
from ddp_metrics.training.rng import Generator, isolated_rng, restorer

# No public hook will do: by `on_validation_start` the loader's iterator has drawn its seed. The last method makes an
# iterator too, when a run resumes.
_METHODS: Final = ("run", "setup_data", "increment_progress_to_evaluation_end")


class IsolateValidation(Callback):
    """Makes training bit-identical with validation on, off or at another batch size.

    Around each validation it restores the generators that `isolated_rng` does, those of the training loaders, those
    that are attributes of the model or the data module, and any given here.

    Args:
        generators: Further generators of torch, NumPy or Python to restore.

    >>> callback = IsolateValidation()
    """

    def __init__(self, *generators: Generator) -> None:
        for generator in generators:
            restorer(generator)
        self._generators = generators

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            methods = {name: compat.internal(trainer, f"{compat.VALIDATION_LOOP}.{name}", self) for name in _METHODS}
            loop = compat.internal(trainer, compat.VALIDATION_LOOP, self)
            for name, method in methods.items():
                setattr(loop, name, partial(self._isolated, trainer, method))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for name in _METHODS:
            vars(trainer.fit_loop.epoch_loop.val_loop).pop(name, None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def _isolated(self, trainer: Trainer, method: Callable[[], Any]) -> Any:
        owners = [*trainer.lightning_module.modules(), getattr(trainer, "datamodule", None)]
        with isolated_rng(*self._generators, *_held_by(owners), *_of_loaders(trainer.train_dataloader)):
            if not trainer.sanity_checking:
                return method()
            # The training loaders do not exist yet, and may share a generator with the validation loaders.
            loop = trainer.fit_loop.epoch_loop.val_loop
            type(loop).setup_data(loop)
            with isolated_rng(*_of_loaders(trainer.val_dataloaders)):
                return method()


def _of_loaders(loaders: Any) -> list[Generator]:
    return _held_by(
        [
            part
            for loader in compat.flat_loaders(loaders)
            if isinstance(loader, DataLoader)
            for part in (
                loader,
                *_datasets(loader.dataset),
                loader.sampler,
                getattr(loader.batch_sampler, "sampler", None),
            )
        ]
    )


def _datasets(dataset: Any) -> list[Any]:
    """A dataset, and those that it is made of. The parts of a `random_split` share one."""
    if isinstance(dataset, Subset):
        return [dataset, *_datasets(dataset.dataset)]
    parts = dataset.datasets if isinstance(dataset, (ConcatDataset, ChainDataset)) else ()
    return [dataset, *(inner for part in parts for inner in _datasets(part))]


def _held_by(owners: list[Any]) -> list[Generator]:
    attributes = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    # A SystemRandom has no state to restore.
    return [value for value in attributes if isinstance(value, Generator) and not isinstance(value, SystemRandom)]
