"""torchmetrics' own metrics as members of our collection."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from ddp_metrics.kernels.devices import CPU, transfer, widest_dtype
from ddp_metrics.metrics import saved
from ddp_metrics.metrics.results import Purpose, States
from ddp_metrics.sync.collectives import gather_objects, gather_state
from ddp_metrics.sync.groups import rank_and_size
from ddp_metrics.sync.payload import Parts, Route

_WORD: Final = 2**32
_SIGNS: Final[dict[Any, float]] = {dim_zero_max: 1.0, dim_zero_min: -1.0}


def is_ours(metric: Metric) -> bool:
    return "_table" in vars(metric)


def overrides(metric: Metric, method: str) -> bool:
    """Whether a user's subclass of one of our metrics has its own `method`, which a fast path would bypass."""
    return not getattr(type(metric), method).__module__.startswith("ddp_metrics.")


def _is_simple(metric: Metric) -> bool:
    """Whether the named states are all there is to `metric`: it wraps no other metric, and syncs the stock way."""
    kind = type(metric)
    stock_sync = kind.sync is Metric.sync and kind._sync_dist is Metric._sync_dist
    stock_sync = stock_sync and kind._wrap_compute is Metric._wrap_compute
    return stock_sync and not any(isinstance(child, Metric) for child in metric.modules() if child is not metric)


def _is_packable_state(metric: Metric, name: str) -> bool:
    state, reduction = getattr(metric, name), metric._reductions[name]
    if not isinstance(state, Tensor) or state.is_complex():
        return False
    return reduction is dim_zero_sum or (reduction in _SIGNS and state.is_floating_point())


def is_packable(metric: Metric) -> bool:
    return (
        bool(metric._defaults)
        and _is_simple(metric)
        and all(_is_packable_state(metric, name) for name in metric._defaults)
    )


def layout_text(metric: Metric) -> str:
    if not is_packable(metric):
        return type(metric).__name__
    states = metric.metric_state.items()
    layout = (f"{name}: {'float' if each.is_floating_point() else 'int'}{list(each.shape)}" for name, each in states)  # type: ignore[union-attr]
    return f"{type(metric).__name__}({', '.join(layout)})"


class StockShare:
    """A stock metric whose states are all sums, maxima or minima."""

    def __init__(self, key: str, metric: Metric, purpose: Purpose) -> None:
        self._key, self._metric, self._purpose = key, metric, purpose
        self._like: dict[str, Tensor] = {name: getattr(metric, name).detach() for name in metric._defaults}

    def pack(self) -> Parts:
        sums, peaks = [], []
        for name, state in self._like.items():
            # A device without float64 would round the counts, so those go by way of the CPU.
            flat = state.flatten() if widest_dtype(state.device) is torch.float64 else state.flatten().cpu()
            if sign := _SIGNS.get(self._metric._reductions[name]):
                # gloo's MAX hands a NaN to some ranks and not to others, so NaNs travel as a count.
                sums.append(flat.isnan().double())
                peaks.append((flat.double() * sign).nan_to_num(-torch.inf, torch.inf, -torch.inf))
            elif state.is_floating_point():
                sums.append(flat.double())
            else:
                # In two halves, since float64 holds integers exactly only up to 2**53.
                sums += [(flat.long() // _WORD).double(), (flat.long() % _WORD).double()]
        return Parts(torch.cat(sums), torch.cat(peaks) if peaks else None)

    def unpack(self, parts: Parts) -> dict[str, Any]:
        sums, peaks = parts
        states = {}
        for name, like in self._like.items():
            size = like.numel()
            reduced, sums = sums[:size], sums[size:]
            if (sign := _SIGNS.get(self._metric._reductions[name])) and peaks is not None:
                reduced, peaks = torch.where(reduced > 0, torch.nan, peaks[:size] * sign), peaks[size:]
            elif not like.is_floating_point():
                reduced, sums = reduced.long() * _WORD + sums[:size].long(), sums[size:]
            dtype = like.dtype if like.is_floating_point() else torch.int64
            states[name] = transfer(reduced.to(dtype), like.device).view(like.shape)
        return {self._key: States(states) if self._purpose == "state" else self._compute_from(states)}

    def _compute_from(self, states: dict[str, Tensor]) -> Any:
        attributes = vars(self._metric)
        live = {name: attributes[name] for name in states}
        attributes.update(states)
        try:
            value = type(self._metric).compute(self._metric)
        finally:
            attributes.update(live)
        return apply_to_collection(value, Tensor, lambda each: each.squeeze() if each.numel() == 1 else each)


@contextmanager
def _uncached(metric: Metric, *, local: bool) -> Iterator[None]:
    """A cached value would be of the wrong scope, or make one rank skip the collectives that its peers issue."""
    nested = [(each, each._to_sync, each.dist_sync_fn) for each in metric.modules() if isinstance(each, Metric)]
    for each, to_sync, gather in nested:
        each._computed, each._to_sync = None, to_sync and not local
        if gather is None and _is_simple(each):
            each.dist_sync_fn = gather_state
    try:
        yield
    finally:
        for each, to_sync, gather in nested:
            each._computed, each._to_sync, each.dist_sync_fn = None, to_sync, gather


def compute_local(metric: Metric) -> Any:
    with _uncached(metric, local=True):
        return metric.compute()


def reduce_alone(metric: Metric, purpose: Purpose, route: Route | None) -> Any:
    """The result or the states of a member that cannot be packed, by collectives of its own."""
    if purpose != "state":
        with _uncached(metric, local=False):
            return metric.compute()
    local = apply_to_collection(metric.metric_state, Tensor, lambda each: each.detach().to(CPU, copy=True))
    ranks = [local] if route is None else gather_objects(local, route.group)
    merged: dict[str, Any] = {}
    reductions: dict[str, Any] = metric._reductions
    for name, reduction in reductions.items():
        states = [rank[name] for rank in ranks]
        if isinstance(local[name], list):
            merged[name] = [item for state in states for item in state]
        else:
            merged[name] = reduction(torch.stack(states))
    return States(merged)


def is_savable(metric: Metric) -> bool:
    """Whether one rank holding the reduced states is as good as each holding its own."""
    return is_ours(metric) or (
        _is_simple(metric)
        and all(
            reduction in (dim_zero_cat, None)
            if isinstance(metric._defaults[name], list)
            else reduction in (dim_zero_sum, *_SIGNS)
            for name, reduction in metric._reductions.items()
        )
    )


def require_savable(key: str, metric: Metric) -> None:
    if not is_savable(metric):
        raise ValueError(
            f"Member {key!r} ({type(metric).__name__}) wraps other metrics or has its own reduction, so its state "
            "cannot be restored at another world size. Keep it outside the collection that you save."
        )


def prepare_load(metric: Metric, state: Mapping[str, Any], *, shared: bool) -> Callable[[], None]:
    """Check a saved state against `metric`, and return the function that loads it."""
    saved.checked_keys(state, metric, {}, has_keys=False)
    # Some metrics start from a scalar and take their shape from the first update.
    like = {
        name: None if isinstance(each, Tensor) and each.ndim == 0 else each for name, each in metric._defaults.items()
    }
    tensors = saved.checked_tensors(state.get("states"), like, f"The saved {type(metric).__name__}")
    takes_totals = not shared or rank_and_size(metric.process_group)[0] == 0

    def load() -> None:
        metric.reset()
        for name, value in tensors.items():
            if takes_totals:
                setattr(
                    metric, name, apply_to_collection(value, Tensor, lambda each: each.to(metric.device, copy=True))
                )
            elif isinstance(value, Tensor):
                # In the saved shape, or this rank's layout would differ from its peers' until its first update.
                setattr(metric, name, getattr(metric, name).to(value.dtype).expand(value.shape).clone())
        metric._update_count = 1

    return load
