"""Checks a call of `self.log` the first time that it is made, and finds the weight of a value that has none."""

from inspect import signature
from numbers import Real
from types import SimpleNamespace
from typing import Any, Final, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics import Metric

from ddp_metrics.core.torchmetrics_internals import step_value
from ddp_metrics.inputs import Operand, describe, weighted
from ddp_metrics.kernels.devices import widen
from ddp_metrics.ledger.entry import by_group, reduction_of
from ddp_metrics.lightning import compat
from ddp_metrics.lightning.logged import Key, Logged, LoggedMetric, LoggedNumber
from ddp_metrics.lightning.loop_log import LoopLog
from ddp_metrics.lightning.module_metrics import held_metrics
from ddp_metrics.sync.groups import global_ranks_of
from ddp_metrics.training.padding import size_and_real
from ddp_metrics.warn_once import WarnOnce, warn_on_main

_EVALUATION_ENDS: Final = ("on_validation_epoch_end", "on_test_epoch_end")


class GivenCall(NamedTuple):
    """The arguments of one call of `self.log`."""

    name: str
    value: Any
    options: tuple[Any, ...]
    """Those that Lightning has too, in its order."""
    weight: Any = None
    transform: Any = None
    group: Any = None

    @property
    def needs_us(self) -> bool:
        return self.weight is not None or self.transform is not None or self.group is not None

    @property
    def keywords(self) -> dict[str, Any]:
        """The options that differ from their defaults, so that another `log` may add the rest."""
        pairs = zip(compat.LOG_DEFAULTS.items(), self.options, strict=True)
        return {name: given for (name, default), given in pairs if type(given) is not type(default) or given != default}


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


def path_of(loop_log: LoopLog, metric: Metric) -> str | None:
    """Where the module or a callback holds it, if one does."""
    return next((path for path, held in held_metrics(loop_log.trainer).items() if held is metric), None)


def first_call(loop_log: LoopLog, hook: str, given: GivenCall) -> Logged:
    """It refuses what Lightning's own `self.log` does, with the same class of error."""
    trainer, name, value, loader = loop_log.trainer, given.name, given.value, loop_log.results.dataloader_idx
    call = SimpleNamespace(**dict(zip(compat.LOG_DEFAULTS, given.options, strict=True)))

    def refusal(reason: str) -> Exception:
        return compat.misconfiguration(trainer, f"`self.log({name!r}, ...)` in `{hook}` {reason}")

    if not isinstance(name, str):
        raise TypeError(f"The name for `self.log` must be a string, got {describe(name)}.")
    if given.transform is not None and not callable(given.transform):
        raise TypeError(f"`self.log({name!r}, ...)`: `transform` must be a function, got {describe(given.transform)}.")
    on_step, on_epoch = compat.logging_levels(trainer, hook, call.on_step, call.on_epoch)
    if not on_step and not on_epoch:
        raise refusal("has `on_step=False` and `on_epoch=False`, so it would log nothing.")
    if call.add_dataloader_idx and "/dataloader_idx_" in name:
        raise refusal("must not name the dataloader in its key: that is added.")
    reduction = reduction_of(call.reduce_fx)
    if reduction is None:
        raise refusal(f"takes mean, sum, max or min as its `reduce_fx`, got {describe(call.reduce_fx)}.")
    path = None
    if isinstance(value, Metric):
        path = path_of(loop_log, value)
        if path is None:
            raise refusal("was given a metric that is no attribute of the module. Make it one.")
    if call.logger and trainer.logger is None:
        warn_on_main(f"You called `self.log({name!r}, ..., logger=True)` but have no logger configured.")

    key = Key(
        hook,
        name,
        loader,
        f"/dataloader_idx_{loader}" if call.add_dataloader_idx and loader is not None else "",
        bool(on_step),
        bool(on_epoch),
        bool(call.prog_bar),
        call.logger is None or bool(call.logger),
        reduction if path is None else "metric",
        given.transform is not None,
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
    is_weighed = given.weight is not None or call.batch_size is not None
    if hook in _EVALUATION_ENDS and (key.reduction == "sum" or (key.reduction == "mean" and is_weighed)):
        _warn_if_it_may_hold_a_repeat(loop_log, name)
    if isinstance(value, Tensor) and given.weight is None:
        _warn_if_returned_by_a_metric(loop_log, key, value)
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


def _warn_if_it_may_hold_a_repeat(loop_log: LoopLog, name: str) -> None:
    if compat.listener_of(loop_log.trainer).repeats.has_a_batch_of_only_a_repeat:
        loop_log.warn_once(
            ("own list", name),
            f"If {name!r} comes from a list or a counter of your own, it counts a sample twice: some ranks end on a "
            "batch of only a sample that the sampler repeats. Log it in the step, or use `ddp_metrics.gather_samples`.",
        )


def _warn_if_returned_by_a_metric(loop_log: LoopLog, key: Key, value: Any) -> None:
    if not key.on_epoch or key.reduction != "mean" or loop_log.trainer.world_size == 1:
        return
    for path, metric in held_metrics(loop_log.trainer).items():
        returned = step_value(metric)
        if any(part is value for part in (returned.values() if isinstance(returned, dict) else [returned])):
            loop_log.warn_once(
                ("returned", key.name),
                f"{key.name!r} is what a call of the metric {path!r} returned, which is one batch's score on one rank. "
                "On epoch that gives a mean of batches' scores, which depends on the number of ranks. Log the metric "
                "object itself instead.",
            )


def add_number(loop_log: LoopLog, logged: LoggedNumber, value: Any, weight: Any, batch_size: Any, group: Any) -> None:
    """Bad input raises, and changes nothing."""
    if group is None:
        # The usual call needs no closer look, which would take a quarter of its time.
        is_plain = type(value) is float or (type(value) is Tensor and not value.ndim and value.is_floating_point())
        if weight is None:
            is_given = is_plain and batch_size is not None and logged.is_mean
            weight = batch_size if is_given else _default_weight(loop_log, logged, value, batch_size)
        if not is_plain or (weight is not None and (type(weight) is not int or weight < 0)):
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
    if batch_size is not None:
        return batch_size
    if loop_log.batch_size is None:
        guess = _guessed_batch_size(loop_log, logged)
        if guess is None:
            return None
        loop_log.batch_size, loop_log.is_batch_size_wrong = guess, _differs_from_the_loaders(loop_log, guess)
    if loop_log.is_batch_size_wrong:
        loader, batch_idx = loop_log.loader_and_place
        loop_log.warn_once(
            ("batch size", logged.name),
            f"{logged.name!r} is weighed by a batch size of {loop_log.batch_size} that Lightning has guessed from the "
            "first tensor, but the loader put another number of samples into the batch. Pass `batch_size` or `weight`.",
            # Only in the last batch may the ranks differ.
            on_any_rank=batch_idx == len(loader) - 1,
        )
    return loop_log.batch_size


def _differs_from_the_loaders(loop_log: LoopLog, guess: int) -> bool:
    loader, batch_idx = loop_log.loader_and_place
    if loop_log.trainer.world_size == 1 or not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        return False
    # After a resume, a training loader may start again while the batches' index goes on.
    if loop_log.trainer.training and guess == getattr(loader.batch_sampler, "batch_size", None):
        return False
    try:
        return guess != size_and_real(loader, batch_idx)[0]
    except ValueError:
        return False


def _guessed_batch_size(loop_log: LoopLog, logged: LoggedNumber) -> int | None:
    if (
        loop_log.trainer.training
        and "dataloader_iter" in signature(loop_log.trainer.lightning_module.training_step).parameters
    ):
        raise compat.misconfiguration(
            loop_log.trainer,
            f"With `dataloader_iter`, `self.log({logged.key.name!r}, ...)` needs a `batch_size` or a `weight`.",
        )
    if (batch := loop_log.results.batch) is None:
        logged.is_of_no_batch = not compat.is_in_batches(loop_log.trainer) and logged.key.ranks is None
        return None
    size_of, sizes_in = compat.batch_size_functions(loop_log.trainer)
    if logged.key.on_epoch:
        return size_of(batch)
    # Lightning needs no size on step, so there must be no error or warning for it.
    try:
        return next(filter(None, sizes_in(batch)), None)
    except RecursionError:
        return None
