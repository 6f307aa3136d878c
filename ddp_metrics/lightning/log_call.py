"""Checks a call of `self.log` the first time that it is made, and finds the weight of a value that has none."""

from inspect import signature
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torchmetrics import Metric

from ddp_metrics.inputs import Operand, describe, weighted
from ddp_metrics.kernels.devices import widen
from ddp_metrics.ledger.entry import by_group, reduction_of
from ddp_metrics.lightning import compat
from ddp_metrics.lightning.logged import Key, Logged, LoggedMetric, LoggedNumber
from ddp_metrics.lightning.loop_log import LoopLog
from ddp_metrics.sync.groups import global_ranks_of
from ddp_metrics.warn_once import WarnOnce, warn_on_main


class Call(NamedTuple):
    """The arguments that decide what is logged, and where."""

    hook: str
    name: str
    loader: int | None
    prog_bar: bool
    logger: bool | None
    on_step: bool | None
    on_epoch: bool | None
    reduce_fx: Any
    sync_dist_group: Any
    add_dataloader_idx: bool
    lacks_transform: bool
    metric_id: int | None


def checked_prog_bar(warn_once: WarnOnce, name: str, prog_bar: Any) -> bool:
    """In a raw loop the third argument of `log` is the weight, so users put one there under Lightning too."""
    if isinstance(prog_bar, (Tensor, np.ndarray)) or (isinstance(prog_bar, Real) and prog_bar not in (0, 1)):
        warn_once(
            ("prog_bar", name),
            f"The third argument of `self.log({name!r}, ...)` is `prog_bar`, and was given {describe(prog_bar)}. If "
            "that is the value's weight, pass it as `weight=`.",
        )
        # To read a tensor would be a host sync.
        return True
    return bool(prog_bar)


def first_call(loop_log: LoopLog, call: Call, value: Any) -> Logged:
    """It refuses what Lightning's own `self.log` does, with the same class of error."""
    trainer, name = loop_log.trainer, call.name

    def refusal(reason: str) -> Exception:
        return compat.misconfiguration(trainer, f"`self.log({name!r}, ...)` in `{call.hook}` {reason}")

    if not isinstance(name, str):
        raise TypeError(f"The name for `self.log` must be a string, got {describe(name)}.")
    on_step, on_epoch = compat.logging_levels(trainer, call.hook, call.on_step, call.on_epoch)
    if not on_step and not on_epoch:
        raise refusal("has `on_step=False` and `on_epoch=False`, so it would log nothing.")
    if call.add_dataloader_idx and "/dataloader_idx_" in name:
        raise refusal("must not name the dataloader in its key: that is added.")
    reduction = reduction_of(call.reduce_fx)
    if reduction is None:
        raise refusal(f"takes mean, sum, max or min as its `reduce_fx`, got {describe(call.reduce_fx)}.")
    path = None
    if isinstance(value, Metric):
        path = next((path for path, module in trainer.lightning_module.named_modules() if module is value), None)
        if path is None:
            raise refusal("was given a metric that is no attribute of the module. Make it one.")
    if call.logger and trainer.logger is None:
        warn_on_main(f"You called `self.log({name!r}, ..., logger=True)` but have no logger configured.")

    key = Key(
        call.hook,
        name,
        call.loader,
        f"/dataloader_idx_{call.loader}" if call.add_dataloader_idx and call.loader is not None else "",
        bool(on_step),
        bool(on_epoch),
        bool(call.prog_bar),
        call.logger is None or bool(call.logger),
        reduction if path is None else "metric",
        not call.lacks_transform,
        None if call.sync_dist_group is None or path is not None else tuple(global_ranks_of(call.sync_dist_group)),
        path,
    )
    for other in [entry for entry in loop_log.logged.values() if entry.key.place == key.place and entry.key != key]:
        if other.is_logged_here:
            raise refusal(f"was called twice with different arguments: {key.differences(other.key)}.")
        if other.is_in_epoch:
            warn_on_main(
                f"`self.log({name!r}, ...)` has changed since the checkpoint: {key.differences(other.key)}. So this "
                "epoch's value covers only the batches from here on."
            )
        other.clear()
    logged = loop_log.entry_for(key)
    logged.key = key
    if isinstance(logged, LoggedMetric):
        loop_log.follow(logged, value)
        if not on_step and logged.step_states is not None:
            logged.step_states.may_be_wanted = False
    if isinstance(logged, LoggedMetric) and on_step and trainer.world_size > 1:
        metric = logged.member.metric
        if logged.step_states is None and not metric.dist_sync_on_step:
            warn_on_main(
                f"On step, {name!r} is rank 0's value alone, because a {type(metric).__name__} cannot be reduced "
                "later. Log it on epoch, build it with `dist_sync_on_step=True`, or put it on `ExactMetric`."
            )
    return logged


def add_number(loop_log: LoopLog, logged: LoggedNumber, value: Any, weight: Any, batch_size: Any, group: Any) -> None:
    """Bad input raises, and changes nothing."""
    if group is None:
        if weight is None:
            weight = _default_weight(loop_log, logged, value, batch_size)
        weighted(value, weight)
        logged.add(None, value, weight, loop_log.step)
        return
    if weight is None:
        value = weighted(value, None)[0]
        is_batch_mean = isinstance(group, str) and (isinstance(value, float) or not value.ndim)
        weight = _default_weight(loop_log, logged, value, batch_size) if is_batch_mean else _one_a_row(logged, value)
    shares = by_group(value, weight, group)
    loop_log.require_room_for(logged, shares)
    for name, (values, weights) in shares.items():
        logged.add(name, values, weights, loop_log.step)


def _one_a_row(logged: LoggedNumber, value: Operand) -> Tensor | None:
    """The weight of each element, such that each row of a mean weighs 1."""
    if not logged.is_mean or isinstance(value, float) or value.ndim < 2 or not value.numel():
        return None
    return widen(len(value) / value.numel(), value.device).view([1] * value.ndim)


def _default_weight(loop_log: LoopLog, logged: LoggedNumber, value: Any, batch_size: Any) -> Any:
    """For a call with no `weight`: for a mean the batch size, given or inferred as Lightning does."""
    if type(value) is not float and (value.numel() != 1 if isinstance(value, Tensor) else np.size(value) != 1):
        raise ValueError(f"the value must have a single element, got {describe(value)}. Pass its mean, or a `weight`.")
    if not logged.is_mean:
        return None
    if batch_size is not None or loop_log.batch_size is not None:
        return loop_log.batch_size if batch_size is None else batch_size
    if (
        loop_log.trainer.training
        and "dataloader_iter" in signature(loop_log.trainer.lightning_module.training_step).parameters
    ):
        raise compat.misconfiguration(
            loop_log.trainer,
            f"With `dataloader_iter`, `self.log({logged.key.name!r}, ...)` needs a `batch_size` or a `weight`.",
        )
    if (batch := loop_log.results.batch) is None:
        return None
    size_of, sizes_in = compat.batch_size_functions(loop_log.trainer)
    if logged.key.on_epoch:
        loop_log.batch_size = size_of(batch)
        return loop_log.batch_size
    # Lightning needs no size on step, so there must be no error or warning for it.
    try:
        return next(filter(None, sizes_in(batch)), None)
    except RecursionError:
        return None
