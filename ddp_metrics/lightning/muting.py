"""Runs a batch that is only there to keep the ranks in step, so that it leaves no trace in any value."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Final

import torchmetrics
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.collection import MetricCollection
from ddp_metrics.core.exact_member import exact_member_of
from ddp_metrics.core.reduction import uncompiled
from ddp_metrics.core.stock_sync import WatchedCompute
from ddp_metrics.lightning import compat
from ddp_metrics.lightning.compat import Trainer
from ddp_metrics.lightning.module_metrics import held_metrics
from ddp_metrics.patching import replaced, wrapping_all
from ddp_metrics.training.global_mean import USAGE
from ddp_metrics.warn_once import WarnOnce

_UPDATES_OF_COLLECTIONS: Final = (
    (torchmetrics.MetricCollection, "update"),
    (MetricCollection, "update"),
    (MetricCollection, "update_each"),
)


@contextmanager
def muted(trainer: Trainer, warn_once: WarnOnce) -> Iterator[None]:
    """Inside the block nothing is logged, and the metrics of the module and of the callbacks take no data."""
    if USAGE.is_in_a_repeat:
        yield
        return
    updates = _Updates(list(held_metrics(trainer).values()))
    with ExitStack() as stack:
        stack.enter_context(compat.records_unchanged(trainer, partial(_warn_of_step_value, warn_once)))
        # All but the first of these are wrapped in the class, since a checkpoint may pickle the instances.
        for metric in updates.held.values():
            stack.enter_context(replaced(metric, "update", partial(updates.update, metric, metric.update)))
        for kind, name in _UPDATES_OF_COLLECTIONS:
            stack.enter_context(wrapping_all(kind, name, updates.update_collection))
        for called in (Metric, torchmetrics.MetricCollection):
            stack.enter_context(wrapping_all(called, "__call__", updates.call))
        stack.callback(setattr, USAGE, "is_in_a_repeat", False)
        USAGE.is_in_a_repeat = True
        yield
    built = [metric for metric in held_metrics(trainer).values() if id(metric) not in updates.held]
    for metric in (*built, *updates.scratch.values()):
        metric.reset()


def _warn_of_step_value(warn_once: WarnOnce, name: str, is_synced: bool) -> None:
    cure = "Put `ExactLogging` first among the module's bases, and leave out `rank_zero_only`."
    if is_synced:
        problem = "includes the value of a repeated batch, since with `sync_dist=True` Lightning takes every rank's"
    else:
        problem = "is rank 0's alone, so it is not written once that rank has run out of batches"
    warn_once(("repeat on step", name), f"On step, {name!r} {problem}. {cure}", on_any_rank=is_synced)


class _Updates:
    """Updates are skipped rather than undone, so that a reset, a report or a checkpoint in between stays right."""

    def __init__(self, held: list[Metric]) -> None:
        self.held = {id(metric): metric for metric in held}
        self.scratch: dict[int, Metric] = {}
        """Empty metrics that keep to this rank. The step may compute those at once, so they are reset afterwards."""
        self._lets_through = False

    def update(self, owner: Module, found: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(lambda: self._update(self._held_in(owner), partial(found, *args, **kwargs)))

    def update_collection(self, found: Callable[..., Any], owner: Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.update(owner, found, owner, *args, **kwargs)

    def call(self, found: Callable[..., Any], owner: Module, /, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(lambda: self._call(self._held_in(owner), partial(found, owner, *args, **kwargs)))

    def _held_in(self, owner: Module) -> list[Metric]:
        return [] if self._lets_through else [self.held[id(part)] for part in owner.modules() if id(part) in self.held]

    def _update(self, metrics: list[Metric], update: Callable[[], Any]) -> Any:
        if all(
            id(metric) in self.scratch or not (metric.sync_on_compute or member_for(metric).holds_data)
            for metric in metrics
        ):
            self.scratch.update((id(metric), metric) for metric in metrics)
            return self._let_through(update) if metrics else update()
        for metric in metrics:
            # As on the other ranks, so that all join the collective of the next `compute`.
            internals.forget_cached_result(metric)
        return None

    def _call(self, metrics: list[Metric], call: Callable[[], Any]) -> Any:
        """The step may need the batch's value, so a call does run."""
        if not metrics:
            return call()
        stock = [metric for metric in metrics if exact_member_of(metric) is None]
        with ExitStack() as restore:
            for metric in stock:
                restore.callback(internals.forget_cached_result, metric)
            restore.enter_context(internals.unchanged_afterwards(stock))
            for metric in stock:
                # An update may work in place, so it gets copies.
                states = metric.metric_state.items()
                vars(metric).update({name: state.clone() for name, state in states if isinstance(state, Tensor)})
                if isinstance(watched := vars(metric).get("compute"), WatchedCompute):
                    restore.enter_context(replaced(watched, "batches", None))
            for member in filter(None, map(exact_member_of, metrics)):
                restore.enter_context(member.states.restored_afterwards())
            return self._let_through(call)

    def _let_through(self, work: Callable[[], Any]) -> Any:
        self._lets_through = True
        try:
            return work()
        finally:
            self._lets_through = False
