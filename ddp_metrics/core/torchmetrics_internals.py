"""All that this package reads or writes of torchmetrics' private attributes. They have been stable since 1.7.1."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, Final

from torch import Tensor
from torch.compiler import is_compiling
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum

from ddp_metrics.core.method_code import code_of

_REDUCTION_NAMES: Final[dict[Any, str]] = {
    dim_zero_sum: "sum",
    dim_zero_max: "max",
    dim_zero_min: "min",
    dim_zero_cat: "cat",
}
GATHERING_METHOD: Final = "_sync_dist"
"""The method that `sync` calls to replace each state by that of all ranks."""
_LOCAL_LOOK: Final = "_ddp_metrics_local_look"
_LOADED_ALONE: Final = "loaded before there was a process group"


def reduction_name(reduction: Any) -> Any:
    """The name that `add_state` turned into this function, or else the function."""
    return next((name for function, name in _REDUCTION_NAMES.items() if reduction is function), reduction)


def is_mean(reduction: Any) -> bool:
    return reduction == "mean" or reduction is dim_zero_mean


def states_of(metric: Metric) -> dict[str, tuple[Any, Any]]:
    """Each state's default and reduction, which no public member gives."""
    return {name: (default, reduction_name(metric._reductions[name])) for name, default in metric._defaults.items()}


def register_state(metric: Metric, name: str, default: Any, reduction: Any, persistent: bool) -> None:
    """What `add_state` records for wrappers, compute groups and `state_dict`, without assigning the default."""
    functions = {known: function for function, known in _REDUCTION_NAMES.items()}
    metric._defaults[name], metric._persistent[name] = default, persistent
    metric._reductions[name] = functions[reduction] if isinstance(reduction, str) else reduction


def update_signature(metric: Metric) -> inspect.Signature:
    return metric._update_signature


def wants_sync(metric: Metric, *, on_step: bool) -> bool:
    """`forward` and wrappers switch syncing off for a while, and a synced metric holds global states already."""
    wanted = metric.dist_sync_on_step if on_step else metric.sync_on_compute and metric._to_sync
    return wanted and not metric._is_synced and metric.distributed_available_fn()


def is_kept_local(metric: Metric) -> bool:
    """Whether `computed_afresh` has switched its syncing off."""
    return _LOCAL_LOOK in vars(metric)


def set_synced(metric: Metric, is_synced: bool) -> None:
    vars(metric)["_is_synced"] = is_synced


def step_value(metric: Metric) -> Any:
    """What the latest call returned, and Lightning logs on step."""
    return metric._forward_cache


def set_step_value(metric: Metric, value: Any) -> None:
    metric._forward_cache = value


def own_buffers(metric: Metric) -> list[Any]:
    # `buffers()` costs as much as a small update.
    return list(metric._buffers.values())


def version_of(tensor: Tensor | None) -> int:
    """A counter that grows with each in-place change of the tensor."""
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def note_update(metric: Metric) -> None:
    """What the stock wrapper of `update` does, for an update that has bypassed the wrapper."""
    attributes = vars(metric)
    attributes["_computed"] = None
    attributes["_update_count"] += 1


def with_update_count(count: int) -> dict[str, int]:
    """The attributes that make a stock metric report that many updates."""
    return {"_update_count": count}


def loaded_alone_at(metric: Metric) -> int | None:
    """The mark lives in the cache for `unsync`, because a stock `reset` clears that and a pickle keeps it."""
    mark: Any = (metric._cache or {}).get(_LOADED_ALONE)
    return mark  # type: ignore[no-any-return]


def mark_loaded_alone(metric: Metric, update_count: int | None) -> None:
    vars(metric)["_cache"] = None if update_count is None else {_LOADED_ALONE: update_count}


def inner_metrics(metric: Metric) -> list[Metric]:
    # Most metrics have no child, and asking for none through the public methods costs as much as an update.
    if not metric._modules:
        return []
    return [module for module in metric.modules() if isinstance(module, Metric) and module is not metric]


def syncs_the_stock_way(metric: Metric) -> bool:
    return all(getattr(type(metric), name) is getattr(Metric, name) for name in ("sync", "_sync_dist", "_wrap_compute"))


def gathers_in_torchmetrics_way(metric: Metric) -> bool:
    """Whether it leaves that to torchmetrics. Its detection metrics have a way of their own, to the same end."""
    return GATHERING_METHOD not in vars(metric) and metric._sync_dist.__module__.startswith("torchmetrics.")


def is_in_a_call(metric: Metric) -> bool:
    """Whether its `forward` is working out a batch's value."""
    return metric._enable_grad


def cached_result(metric: Metric) -> Any:
    """What `compute` would return at once, with no collective. None once there has been an update."""
    return metric._computed


def forget_cached_result(metric: Metric) -> None:
    vars(metric)["_computed"] = None


def set_update_count_until_unsync(metric: Metric, count: int) -> None:
    assert metric._cache is not None
    metric._cache["_update_count"], metric._update_count = metric._update_count, count  # type: ignore[assignment]


@contextmanager
def computed_afresh(metrics: list[Metric], changes: Callable[[Metric], Mapping[str, Any]]) -> Iterator[None]:
    """Compute with some attributes changed and no cache.

    A cached value would be of the wrong scope, or make one rank skip the collectives that its peers issue.
    """
    originals = []
    for metric in metrics:
        attributes, changed = vars(metric), changes(metric)
        originals.append((attributes, changed, {name: attributes[name] for name in changed if name in attributes}))
        attributes.update(changed, _computed=None)
    try:
        yield
    finally:
        for attributes, changed, original in originals:
            for name in changed:
                attributes.pop(name, None)
            attributes.update(original, _computed=None)


def kept_local(_: Metric) -> dict[str, Any]:
    """The changes for `computed_afresh` that keep a metric to its rank."""
    return {"_to_sync": False, _LOCAL_LOOK: True}


def unwarned(metric: Metric) -> dict[str, Any]:
    """The changes for `computed_afresh` that keep a stock metric on an idle rank from warning that it has no data."""
    is_idle = not metric._update_count and not code_of(type(metric), "compute").reads_update_count
    return {"_update_count": 1} if is_idle and "_update_count" in vars(metric) else {}


def undoing(metrics: list[Metric]) -> Callable[[], None]:
    """A function that puts the attributes back as they are now."""
    saved = [(vars(metric), dict(vars(metric))) for metric in metrics]
    # A stock `reset` empties its lists in place.
    lists = [(value, list(value)) for attributes, _ in saved for value in attributes.values() if type(value) is list]

    def undo() -> None:
        for attributes, original in saved:
            attributes.clear()
            attributes.update(original)
        for live, items in lists:
            live[:] = items

    return undo


@contextmanager
def unchanged_afterwards(metrics: list[Metric]) -> Iterator[None]:
    """Put the attributes back, such as the extremes that `MinMaxMetric` notes when it is computed."""
    undo = undoing(metrics)
    try:
        yield
    finally:
        undo()


@contextmanager
def unchanged_if_it_raises(metrics: list[Metric]) -> Iterator[None]:
    undo = undoing([] if is_compiling() else metrics)
    try:
        yield
    except BaseException:
        undo()
        raise


@cache
def base_attributes() -> frozenset[str]:
    """The names that every metric has, whatever it measures."""

    class Bare(Metric):
        update = compute = lambda self: None

    return frozenset(vars(Bare())) - {"_device", "_dtype"}
