"""Has stock metrics sync through us when their own `compute` is called.

torchmetrics gathers a list item by item, so it hangs or aborts unless the ranks hold equally many. It does the same if
a rank holds nothing, and so has states of another shape or dtype.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.member import route_through
from ddp_metrics.core.reduction import SyncSettings, reduce_now
from ddp_metrics.core.results import UPDATE_COUNT
from ddp_metrics.core.stock_member import StockMember
from ddp_metrics.patching import replaced, wrapping_all
from ddp_metrics.sync.rank_check import Agenda


def stock_metrics_sync_through_us() -> AbstractContextManager[None]:
    """Inside the block that holds for every stock metric, even one that is built there."""
    return wrapping_all(Metric, "sync", _sync)


def _sync(found: Callable[..., None], metric: Metric, *args: Any, **options: Any) -> None:
    if args or options.get("dist_sync_fn") or not options.get("should_sync", True) or not _can_take_over(metric):
        return found(metric, *args, **options)
    with replaced(metric, internals.GATHERING_METHOD, partial(_take_on_global_states, metric)):
        return found(metric, **options)


def _can_take_over(metric: Metric) -> bool:
    # The stock gather keeps this rank's gradients, which a call with `dist_sync_on_step` may need.
    has_gradients = internals.is_in_a_call(metric) and any(
        isinstance(item, Tensor) and item.requires_grad
        for state in metric.metric_state.values()
        for item in (state if isinstance(state, list) else [state])
    )
    return internals.gathers_in_torchmetrics_way(metric) and bool(metric.metric_state) and not has_gradients


def _take_on_global_states(metric: Metric, _: object, process_group: Any = None) -> None:
    member = StockMember(metric)
    snapshot, route = member.snapshot(), route_through(process_group or metric.process_group, None)
    reduce_now([snapshot], SyncSettings(route, Agenda(f"compute() of {member.layout}"), check_ranks=True))
    values = snapshot.values()
    if UPDATE_COUNT in values:
        internals.set_update_count_until_unsync(metric, int(values.pop(UPDATE_COUNT)))
    for name, value in values.items():
        setattr(metric, name, value)


class WatchedCompute:
    """Stands in for one stock metric's `compute`, so that it syncs through us for good.

    torchmetrics leaves that attribute out of copies and pickles, so those are plain stock metrics.
    """

    batches: list[dict[str, Any]] | None = None
    """If this is a list, each call of the metric appends the states that it has worked out for its batch."""

    def __init__(self, metric: Metric) -> None:
        self._metric, self._found = metric, metric.compute
        update_wrapper(self, self._found)

    @classmethod
    def of(cls, metric: Metric) -> "WatchedCompute":
        if not isinstance(watched := vars(metric).get("compute"), cls):
            watched = vars(metric)["compute"] = cls(metric)
        return watched

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not internals.is_in_a_call(self._metric):
            with stock_metrics_sync_through_us():
                return self._found(*args, **kwargs)
        if self.batches is not None:
            self.batches.append(self._metric.metric_state)
        return self._found(*args, **kwargs)


@contextmanager
def computed_on_this_rank(metrics: list[Metric]) -> Iterator[None]:
    """Compute them on this rank alone, and leave no trace of it."""
    with internals.unchanged_afterwards(metrics), internals.computed_afresh(metrics, internals.kept_local):
        yield


@contextmanager
def computed_over_all_ranks(metrics: list[Metric]) -> Iterator[None]:
    """Compute them over all ranks, in a way that an idle rank or lists of unequal length cannot break."""
    with stock_metrics_sync_through_us(), internals.computed_afresh(metrics, internals.unwarned):
        yield
