"""Checks a call of `self.log` the first time that it is made, and finds the weight of a value that has none."""

from inspect import signature
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from ddp_metrics.inputs import describe
from ddp_metrics.lightning import compat
from ddp_metrics.lightning.ledger import Ledger
from ddp_metrics.lightning.logged import Key, Logged, LoggedMetric, LoggedNumber
from ddp_metrics.sync.groups import global_ranks_of

_REDUCTIONS: Final[dict[Any, str]] = {
    **{name: name for name in ("mean", "sum", "max", "min")},
    **{"avg": "mean", torch.mean: "mean", torch.sum: "sum", sum: "sum"},
    **{torch.max: "max", max: "max", torch.min: "min", min: "min"},
}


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
    group: Any
    add_dataloader_idx: bool
    lacks_transform: bool
    metric_id: int | None


def first_call(ledger: Ledger, call: Call, value: Any) -> Logged:
    """It refuses what Lightning's own `self.log` does, with the same class of error."""
    trainer, name = ledger.trainer, call.name

    def refusal(reason: str) -> Exception:
        return compat.misconfiguration(trainer, f"`self.log({name!r}, ...)` in `{call.hook}` {reason}")

    if not isinstance(name, str):
        raise TypeError(f"The name for `self.log` must be a string, got {describe(name)}.")
    on_step, on_epoch = compat.logging_levels(trainer, call.hook, call.on_step, call.on_epoch)
    if not on_step and not on_epoch:
        raise refusal("has `on_step=False` and `on_epoch=False`, so it would log nothing.")
    if call.add_dataloader_idx and "/dataloader_idx_" in name:
        raise refusal("must not name the dataloader in its key: that is added.")
    reduction = _REDUCTIONS.get(call.reduce_fx.lower() if isinstance(call.reduce_fx, str) else call.reduce_fx)
    if reduction is None:
        raise refusal(f"takes mean, sum, max or min as its `reduce_fx`, got {describe(call.reduce_fx)}.")
    path = None
    if isinstance(value, Metric):
        path = next((path for path, each in trainer.lightning_module.named_modules() if each is value), None)
        if path is None:
            raise refusal("was given a metric that is no attribute of the module. Make it one.")
    if call.logger and trainer.logger is None:
        compat.warn_on_main(f"You called `self.log({name!r}, ..., logger=True)` but have no logger configured.")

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
        None if call.group is None or path is not None else tuple(global_ranks_of(call.group)),
        path,
    )
    for other in [each for each in ledger.logged.values() if each.key.place == key.place and each.key != key]:
        if other.is_logged_here:
            raise refusal(f"was called twice with different arguments: {key.differences(other.key)}.")
        if other.is_in_epoch:
            compat.warn_on_main(
                f"`self.log({name!r}, ...)` has changed since the checkpoint: {key.differences(other.key)}. So this "
                "epoch's value covers only the batches from here on."
            )
        other.clear()
    logged = ledger.entry_for(key)
    logged.key, logged.is_logged_here = key, True
    if isinstance(logged, LoggedMetric):
        ledger.follow(logged, value)
    if isinstance(logged, LoggedMetric) and on_step and trainer.world_size > 1:
        metric = logged.member.metric
        if not logged.member.has_global_steps and not metric.dist_sync_on_step:
            compat.warn_on_main(
                f"On step, {name!r} is rank 0's value alone, because a {type(metric).__name__} cannot be reduced "
                "later. Log it on epoch, build it with `dist_sync_on_step=True`, or put it on `ExactMetric`."
            )
    return logged


def default_weight(ledger: Ledger, logged: LoggedNumber, value: Any, batch_size: Any) -> Any:
    """For a call with no `weight`: for a mean the batch size, given or inferred as Lightning does."""
    if type(value) is not float and (value.numel() != 1 if isinstance(value, Tensor) else np.size(value) != 1):
        raise ValueError(f"the value must have a single element, got {describe(value)}. Pass its mean, or a `weight`.")
    if not logged.is_mean:
        return None
    if batch_size is not None or ledger.batch_size is not None:
        return ledger.batch_size if batch_size is None else batch_size
    if (
        ledger.trainer.training
        and "dataloader_iter" in signature(ledger.trainer.lightning_module.training_step).parameters
    ):
        raise compat.misconfiguration(
            ledger.trainer,
            f"With `dataloader_iter`, `self.log({logged.key.name!r}, ...)` needs a `batch_size` or a `weight`.",
        )
    if (batch := ledger.results.batch) is None:
        return None
    size_of, sizes_in = compat.batch_size_functions(ledger.trainer)
    if logged.key.on_epoch:
        ledger.batch_size = size_of(batch)
        return ledger.batch_size
    # Lightning needs no size on step, so there must be no error or warning for it.
    try:
        return next(filter(None, sizes_in(batch)), None)
    except RecursionError:
        return None
