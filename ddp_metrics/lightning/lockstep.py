"""Equally many steps on every rank, under Lightning."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor

from ddp_metrics.lightning import compat
from ddp_metrics.lightning.compat import Callback, LightningModule, Trainer
from ddp_metrics.lightning.evened_loader import EvenedLoader
from ddp_metrics.lightning.muting import muted
from ddp_metrics.patching import preceded_by, wrap
from ddp_metrics.sync.groups import is_distributed
from ddp_metrics.training.lockstep import checked_until
from ddp_metrics.warn_once import WarnOnce

_STEPS_BY_STAGE = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
}


class Lockstep(Callback):
    """Gives all ranks equally many training steps in every epoch, though their loaders differ in length.

    A rank that has run out repeats its last batch. That adds no gradient, no logged value and no metric update, and
    counts as no targets for `GlobalMeanGradients` and `global_mean`. Where the strategy communicates in each step of an
    evaluation too, as FSDP does, those are evened out in the same way, always up to the last batch.

    Args:
        until: With "last", an epoch goes on until the last rank has run out. With "first", it ends as soon as one has.

    >>> callback = Lockstep()
    """

    def __init__(self, until: Literal["first", "last"] = "last") -> None:
        self._until = checked_until(until)
        self._undo: list[Callable[[], None]] = []
        self._muting: ExitStack | None = None
        self._evened: dict[Any, EvenedLoader] = {}
        """By Lightning's loop."""
        self._warn_once = WarnOnce()

    def __reduce__(self) -> tuple[Any, ...]:
        # All else belongs to one run.
        return type(self), (self._until,)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end_run()
        if trainer.world_size == 1 or stage not in _STEPS_BY_STAGE:
            return
        evens_evaluation = compat.communicates_in_evaluation(trainer)
        hooks = [hook for hook in _STEPS_BY_STAGE[stage] if evens_evaluation or hook == "training_step"]
        if obstacle := self._obstacle(trainer, pl_module, hooks):
            raise ValueError(f"Lockstep cannot serve here: {obstacle}")
        compat.require_internals(trainer, "Lockstep", compat.OF_LOCKSTEP)
        # It goes first, so that a repeat is known as such before any other callback sees it.
        compat.set_callbacks(trainer, sorted(compat.callbacks_of(trainer), key=lambda callback: callback is not self))
        if stage == "fit":
            compat.forget_training_loader(trainer)
        moments = [(loop, "reset") for loop in compat.evaluation_loops(trainer) if evens_evaluation]
        for loop, method in [(trainer.fit_loop, compat.BEFORE_TRAINING_BATCHES), *moments]:
            self._undo.append(wrap(loop, method, partial(preceded_by, partial(self._even_out, trainer, loop))))

    def _obstacle(self, trainer: Trainer, pl_module: LightningModule, hooks: list[str]) -> str | None:
        if not is_distributed():
            return f"{type(trainer.strategy).__name__} does not use torch.distributed. Use DDP or FSDP."
        if sum(isinstance(callback, Lockstep) for callback in compat.callbacks_of(trainer)) > 1:
            return "the Trainer has two of them. Remove one."
        for hook in hooks:
            if "dataloader_iter" in signature(getattr(pl_module, hook)).parameters:
                return f"`{hook}` takes `dataloader_iter`, so a step has no one batch that could be a repeat."
        return None

    def _even_out(self, trainer: Trainer, loop: Any) -> None:
        if loop in self._evened:
            self._evened.pop(loop).restore()
        until = self._until if loop is trainer.fit_loop else None
        is_resumed = compat.has_loader_states_to_load(trainer)
        self._evened[loop] = EvenedLoader(compat.combined_loader_of(loop), until, is_resumed=is_resumed)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._start_batch(trainer, trainer.fit_loop)

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._start_batch(trainer, compat.running_evaluation_loop(trainer))

    on_test_batch_start = on_validation_batch_start

    def _start_batch(self, trainer: Trainer, loop: Any) -> None:
        # The module's hook for the end of a batch runs after ours, so a repeat lasts until whatever comes next.
        if self._muting is not None:
            self._unmute()
        if (evened := self._evened.get(loop)) and not evened.are_real[-1 - compat.batches_read_ahead(loop)]:
            self._muting = ExitStack()
            self._muting.enter_context(muted(trainer, self._warn_once))

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        # The backward pass must run, since the other ranks wait for its collectives.
        if self._muting is not None and loss.requires_grad:
            loss.register_hook(torch.zeros_like)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        evened = self._evened.get(trainer.fit_loop)
        if evened is not None and evened.has_run_out_of_a_saved_loader and not trainer.is_last_batch:
            self._warn_once(
                "loader state",
                "Lightning saves only rank 0's loader state, and rank 0 has run out of batches. Resumed from this "
                "checkpoint, the other ranks would go on from the wrong place, unless the loader's `state_dict()` "
                "gathers all ranks' places. Otherwise give rank 0 the longest shard.",
            )

    def _unmute(self, *_: Any, **__: Any) -> None:
        muting, self._muting = self._muting, None
        if muting is not None:
            muting.close()

    on_train_epoch_end = on_validation_start = on_validation_epoch_end = on_test_epoch_end = _unmute

    def _end_run(self, *_: Any, **__: Any) -> None:
        self._unmute()
        while self._evened:
            self._evened.popitem()[1].restore()
        while self._undo:
            self._undo.pop()()

    on_exception = teardown = _end_run
