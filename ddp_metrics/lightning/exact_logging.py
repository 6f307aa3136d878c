"""The mixin that makes plain `self.log` exact."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.compiler import is_compiling
from torchmetrics import Metric

from ddp_metrics.core.reduction import uncompiled
from ddp_metrics.inputs import Value
from ddp_metrics.lightning import compat, other_logs
from ddp_metrics.lightning.coordinator import coordinator_of
from ddp_metrics.lightning.log_call import GivenCall, add_number, checked_prog_bar, first_call, path_of
from ddp_metrics.training.global_mean import USAGE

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
        if any(map(compat.is_module_class, cls.__mro__[: cls.__mro__.index(ExactLogging)])):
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
            value: A number, a tensor or a metric that the module or a callback holds.
            weight: What the value is a mean over, such as a number of tokens; or a mask or weights for many values.
                By default the batch size.
            transform: A function applied last, to the reduced value, such as `torch.exp` for a perplexity.
            group: A name, or a list with a name for each row of `value`. Each is logged as ``name/group``. With no
                `weight`, each row weighs 1.
        """
        options = prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist, sync_dist_group
        more = add_dataloader_idx, batch_size, metric_attribute, rank_zero_only
        if is_compiling():
            ours = {"weight": weight, "transform": transform, "group": group}
            return uncompiled(lambda: ExactLogging.log(self, name, value, *options, *more, **ours))  # type: ignore[arg-type]
        trainer, hook = compat.trainer_and_hook(self)
        coordinator = compat.listener_of(trainer)
        if prog_bar is not False and prog_bar is not True and coordinator is not None:
            options = (checked_prog_bar(coordinator.warn_once, name, prog_bar), *options[1:])
        loop_log = None if coordinator is None or hook is None else coordinator.running_loop_log()
        is_metric = type(value) is not Tensor and type(value) is not float and isinstance(value, Metric)
        needs_us = weight is not None or transform is not None or group is not None
        if needs_us and (is_metric or rank_zero_only or enable_graph):
            raise ValueError(
                f"`self.log({name!r}, ...)` takes no `weight`, `transform` or `group` with a metric, nor "
                "with `rank_zero_only` or `enable_graph`, which leave the value to Lightning."
            )
        if loop_log is None or rank_zero_only or enable_graph:
            given = GivenCall(name, value, (*options, *more), weight, transform, group)
            return other_logs.leave_to_lightning(self, super().log, given)
        if loop_log.goes_through_other_log is None:
            loop_log.goes_through_other_log = not compat.is_lightnings_own(super().log)
        if loop_log.goes_through_other_log:
            given = GivenCall(name, value, (*options, *more), weight, transform, group)
            return other_logs.pass_through(loop_log, super().log, partial(ExactLogging.log, self), self, given)

        metric_id = id(value) if is_metric else None
        logged: Any = None
        call = hook, name, loop_log.results.dataloader_idx, options, add_dataloader_idx, transform is None, metric_id
        try:
            if (logged := loop_log.by_call.get(call)) is None:
                given = GivenCall(name, value, (*options, *more), weight, transform, group)
                if is_metric and metric_attribute is not None and path_of(loop_log, value) is None:
                    # The other ranks could not find it. Lightning computes it on each, which is exact on epoch.
                    return other_logs.leave_to_lightning(self, super().log, given)
                logged = first_call(loop_log, str(hook), given)
            if USAGE.is_in_a_repeat:
                pass
            elif is_metric:
                logged.add(loop_log.step)
            else:
                add_number(loop_log, logged, value, weight, batch_size, group)
        except Exception as error:
            if not needs_us:
                other_logs.raise_lightnings_error(self, loop_log, GivenCall(name, value, (*options, *more)))
            if logged is not None and isinstance(error, (TypeError, ValueError)):
                # Lightning raises a ValueError for a wrong type too.
                raise ValueError(f"`self.log({name!r}, ...)`: {error}") from None
            raise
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
        more = add_dataloader_idx, batch_size, None, rank_zero_only
        if weight is None and transform is None and group is None:
            other_logs.warn_under_fabric(self)
            return super().log_dict(dictionary, **GivenCall("", None, (*arguments, *more)).keywords)
        for name, value in dictionary.items():
            self.log(name, value, *arguments, *more, weight=weight, transform=transform, group=group)
        return None

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Lightning's. Where cutting the repeats has left a rank one row short, another row is repeated there."""
        if (coordinator := compat.listener_of(compat.trainer_and_hook(self)[0])) is None or is_compiling():
            return super().all_gather(data, group, sync_grads)
        with coordinator.repeats.filled_up(data, group) as whole:
            return super().all_gather(whole, group, sync_grads)
