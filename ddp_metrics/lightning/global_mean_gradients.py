"""The gradient of the mean over all ranks and micro-batches, from a module that returns its batch's mean."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ddp_metrics.kernels.devices import transfer
from ddp_metrics.lightning.compat import Callback, LightningModule, Trainer, callbacks_of
from ddp_metrics.sync.collectives import sum_over_ranks
from ddp_metrics.sync.groups import is_distributed
from ddp_metrics.training.accumulation import require_count_function, total_count
from ddp_metrics.training.global_mean import USAGE, reciprocal_or_zero


class GlobalMeanGradients(Callback):
    """Weighs each micro-batch's gradient by `count(batch)`, its number of targets, in one collective a step.

    `training_step` returns its usual mean loss, which must have that one denominator. List this callback before any
    that reads gradients in `on_before_optimizer_step`.

    Args:
        count: A function that gives a batch's number of targets, which is the denominator of its loss.

    >>> callback = GlobalMeanGradients(lambda batch: (batch["labels"] != -100).sum())
    """

    def __init__(self, count: Callable[[Any], Any]) -> None:
        require_count_function(count)
        self._count = count
        self._batch_count = torch.zeros(())
        self._window: list[Tensor] = []
        self._unit: Tensor | None = None
        self._step_at_batch_start = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._window, self._unit = [], None
        if stage == "fit" and (obstacle := self._obstacle(trainer, pl_module)):
            raise ValueError(f"GlobalMeanGradients cannot be right here: {obstacle}")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        count = self._count(batch)
        if isinstance(count, tuple):
            raise TypeError(
                "`count(batch)` returned a tuple, but GlobalMeanGradients is for a loss with one denominator. Remove "
                "it, and return a sum of `global_mean` terms from `training_step`."
            )
        self._batch_count = total_count([0 if USAGE.is_in_a_repeat else count])
        self._step_at_batch_start = trainer.global_step
        USAGE.has_corrected_a_loss = False

    def on_before_zero_grad(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._window.clear()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if USAGE.has_corrected_a_loss:
            raise ValueError(
                "`training_step` calls `global_mean`, so GlobalMeanGradients would correct the gradients twice. Return "
                "the batch's plain mean, or remove the callback. If the call is only for logging, detach its input."
            )
        count = self._batch_count
        if trainer.accumulate_grad_batches == 1:
            total = sum_over_ranks(count, None)
            factor = transfer(count, total.device) * reciprocal_or_zero(total) * trainer.world_size
        else:
            # The window's total is not known yet. A weight near 1 keeps fp16 from overflowing until it is.
            if self._unit is None:
                self._unit = _unit_near(sum_over_ranks(count, None) / trainer.world_size, 1.0)
            factor = transfer(count, self._unit.device) / self._unit
            self._window.append(count)
        loss.register_hook(lambda gradient: (gradient * transfer(factor, gradient.device)).to(gradient.dtype))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not self._window or self._unit is None:
            return
        # Lightning has divided by the full window's length, even in a short one, and the strategy by the ranks.
        typical = sum_over_ranks(total_count(self._window), None) / (
            trainer.world_size * trainer.accumulate_grad_batches
        )
        correction = self._unit * reciprocal_or_zero(typical)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(transfer(correction, parameter.grad.device))
        self._window.clear()
        self._unit = _unit_near(typical, self._unit)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._window and trainer.global_step != self._step_at_batch_start:
            raise RuntimeError(
                "The optimizer stepped without `on_before_optimizer_step`, so GlobalMeanGradients could not correct "
                "the gradients. In `optimizer_step`, call `optimizer.step(closure=optimizer_closure)` on the optimizer "
                "that Lightning passes in."
            )

    def _obstacle(self, trainer: Trainer, pl_module: LightningModule) -> str | None:
        instead = "Use `global_mean` in `training_step` instead, or `accumulation_windows` in a loop of your own."
        if trainer.strategy.handles_gradient_accumulation:
            return f"{type(trainer.strategy).__name__} keeps the gradients out of a callback's reach. {instead}"
        if not pl_module.automatic_optimization:
            return f"under manual optimization it cannot know which losses make up a step. {instead}"
        if "dataloader_iter" in signature(pl_module.training_step).parameters:
            return f"`training_step` takes `dataloader_iter`, so there is no batch to count. {instead}"
        if trainer.world_size > 1 and not is_distributed():
            return f"{type(trainer.strategy).__name__} does not use torch.distributed. Use DDP or FSDP."
        if sum(isinstance(callback, GlobalMeanGradients) for callback in callbacks_of(trainer)) > 1:
            return "the Trainer has two of them. Remove one."
        return None


def _unit_near(count: Tensor, otherwise: Tensor | float) -> Tensor:
    """A power of two near `count`. Dividing by it rounds nothing, so the gradients' bits do not depend on which."""
    return torch.where(count > 0, count.log2().round().exp2(), otherwise)
