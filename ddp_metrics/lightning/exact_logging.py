"""The mixin that makes plain `self.log` exact."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.compiler import is_compiling
from torchmetrics import Metric

from ddp_metrics.core.reduction import uncompiled
from ddp_metrics.inputs import Value, describe
from ddp_metrics.lightning import compat
from ddp_metrics.lightning.coordinator import coordinator_of
from ddp_metrics.lightning.log_call import Call, add_number, checked_prog_bar, first_call
from ddp_metrics.sync.collectives import gather_objects
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.warn_once import warn_on_main

if TYPE_CHECKING:
    from ddp_metrics.lightning.compat import LightningModule as _Module
else:
    # It has no base of its own, so that it goes with either package's `LightningModule`.
    _Module = object


class ExactLogging(_Module):
    """Makes `self.log` give the value that one process would have computed on all ranks' data.

    List it first among the bases. `self.log` and `self.log_dict` keep Lightning's arguments, and gain `weight`,
    `transform` and `group`. Between logging steps they make no collective and no host sync.

    >>> import lightning, torch
    >>> class Model(ExactLogging, lightning.LightningModule):
    ...     def training_step(self, batch):
    ...         loss, tokens = self.loss_and_count(batch)
    ...         self.log("loss", loss, weight=tokens)
    ...         self.log("perplexity", loss, weight=tokens, transform=torch.exp, on_epoch=True)
    ...         return loss
    """

    drop_repeats = True
    """Whether to cut the samples that a distributed sampler repeats out of validation and test batches."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if any(base in compat.MODULE_CLASSES for base in cls.__mro__[: cls.__mro__.index(ExactLogging)]):
            raise TypeError(
                f"Lightning's own `self.log` would win in {cls.__name__}. Put ExactLogging first: "
                f"`class {cls.__name__}(ExactLogging, LightningModule)`."
            )

    @property
    def trainer(self) -> compat.Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        super(ExactLogging, type(self)).trainer.fset(self, trainer)  # type: ignore[attr-defined]
        # Lightning also hands the trainer to modules inside the one that it runs.
        if compat.is_trainer(trainer) and trainer.lightning_module is self:
            coordinator_of(trainer, "ExactLogging").begin_exact_run(self)

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
        *,
        weight: Value | None = None,
        transform: Callable[[Tensor], Any] | None = None,
        group: str | Sequence[str] | None = None,
    ) -> None:
        """Log a value over all ranks. The other arguments are Lightning's; `sync_dist` is not needed.

        Args:
            name: The key.
            value: A number, a tensor or a metric that is an attribute of the module.
            weight: What the value is a mean over, such as a number of tokens; or a mask or weights for many values.
                By default the batch size.
            transform: A function applied last, to the reduced value, such as `torch.exp` for a perplexity.
            group: A name, or a list with a name for each row of `value`. Each is logged as ``name/group``. With no
                `weight`, each row weighs 1.
        """
        if is_compiling():
            arguments = name, value, prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist
            more = sync_dist_group, add_dataloader_idx, batch_size, metric_attribute, rank_zero_only
            ours = {"weight": weight, "transform": transform, "group": group}
            return uncompiled(lambda: ExactLogging.log(self, *arguments, *more, **ours))  # type: ignore[arg-type]
        trainer, hook = compat.trainer_and_hook(self)
        coordinator = compat.listener_of(trainer)
        if prog_bar is not False and prog_bar is not True and coordinator is not None:
            prog_bar = checked_prog_bar(coordinator.warn_once, name, prog_bar)
        loop_log = None if coordinator is None or hook is None else coordinator.running_loop_log()
        is_metric = type(value) is not Tensor and type(value) is not float and isinstance(value, Metric)
        needs_us = weight is not None or transform is not None or group is not None
        if needs_us and (is_metric or rank_zero_only or enable_graph):
            raise ValueError(
                f"`self.log({name!r}, ...)` takes no `weight`, `transform` or `group` with a metric, nor "
                "with `rank_zero_only` or `enable_graph`, which leave the value to Lightning."
            )
        if loop_log is None or rank_zero_only or enable_graph:
            is_inner = trainer is not None and not isinstance(trainer.lightning_module, ExactLogging)
            if is_inner and needs_us:
                raise ValueError(
                    f"`self.log({name!r}, ...)` takes a `weight`, a `transform` or a `group` only if the module "
                    "that the Trainer runs has the mixin too. Put ExactLogging first in "
                    f"{type(trainer.lightning_module).__name__}."
                )
            if loop_log is None and trainer is not None and (weight is not None or group is not None):
                # Lightning logs nothing here, and its own warning or error says why.
                value = 0.0
            elif loop_log is None and trainer is None and needs_us:
                return warn_on_main(f"`self.log({name!r}, ...)` logs nothing: the module has no Trainer.")
            arguments = name, value, prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist
            return super().log(
                *arguments, sync_dist_group, add_dataloader_idx, batch_size, metric_attribute, rank_zero_only
            )

        call: tuple[Any, ...] = (
            *(hook, name, loop_log.results.dataloader_idx, prog_bar, logger, on_step, on_epoch, reduce_fx),
            *(sync_dist_group, add_dataloader_idx, transform is None, id(value) if is_metric else None),
        )
        if (logged := loop_log.by_call.get(call)) is None:
            if transform is not None and not callable(transform):
                raise TypeError(
                    f"`self.log({name!r}, ...)`: `transform` must be a function, got {describe(transform)}."
                )
            logged = first_call(loop_log, Call(*call), value)
        if coordinator.is_muted:
            pass
        elif is_metric:
            logged.add(loop_log.step)
        else:
            try:
                add_number(loop_log, logged, value, weight, batch_size, group)
            except (TypeError, ValueError) as error:
                # Lightning raises a ValueError for a wrong type too.
                raise ValueError(f"`self.log({name!r}, ...)`: {error}") from None
        # Only now, so that a call that has raised settles none of the key's arguments.
        loop_log.by_call[call], logged.is_logged_here, logged.transform = logged, True, transform
        loop_log.is_stale = True
        return None

    def log_dict(
        self,
        dictionary: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        rank_zero_only: bool = False,
        *,
        weight: Value | None = None,
        transform: Callable[[Tensor], Any] | None = None,
        group: str | Sequence[str] | None = None,
    ) -> None:
        """`log` for each entry of a dict or a collection, all with the same `weight`, `transform` and `group`."""
        arguments = prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist, sync_dist_group
        if weight is None and transform is None and group is None:
            return super().log_dict(dictionary, *arguments, add_dataloader_idx, batch_size, rank_zero_only)
        more = add_dataloader_idx, batch_size, None, rank_zero_only
        for name, value in dictionary.items():
            self.log(name, value, *arguments, *more, weight=weight, transform=transform, group=group)
        return None

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Lightning's, but it raises, and does not hang, if cutting the repeats has left unequal shapes."""
        trainer, _ = compat.trainer_and_hook(self)
        coordinator = compat.listener_of(trainer)
        has_cut_repeats = coordinator is not None and coordinator.has_cut_repeats
        if has_cut_repeats and not (trainer.training and compat.is_in_batches(trainer)):
            own: list[list[int]] = []
            apply_to_collection(
                data, (Tensor, np.ndarray, int, float), lambda item: own.append(list(getattr(item, "shape", ())))
            )
            shapes = gather_objects(own, group)
            if any(theirs != shapes[0] for theirs in shapes):
                raise SyncError(
                    f"`self.all_gather` was given other shapes on other ranks: {shapes!r:.300}. ExactLogging has cut "
                    "the sampler's repeats, so the ranks hold unequal numbers of samples. Log with a `weight` or a "
                    "metric instead, or set `drop_repeats = False` on the module to keep the repeats."
                )
        return super().all_gather(data, group, sync_grads)
