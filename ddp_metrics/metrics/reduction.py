"""Reduces any number of metrics over one route: the rank check, then one payload."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeVar

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from ddp_metrics.metrics import stock
from ddp_metrics.metrics.results import Latest, Purpose, next_serial
from ddp_metrics.metrics.shares import MeansShare, RowsShare, Share
from ddp_metrics.sync.groups import group_to_reduce_over, peers_of
from ddp_metrics.sync.payload import Payload, Route
from ddp_metrics.sync.rank_check import Subject, agree
from ddp_metrics.sync.streams import Bookmark

T = TypeVar("T")

_CALLS: Final = {"value": "compute()", "step": "The step value", "totals": "totals()", "state": "The global state"}


class Request(NamedTuple):
    purpose: Purpose
    blocking: bool
    check_ranks: bool
    timeout: float | None


def route_of(metric: Metric, purpose: Purpose) -> Route | None:
    """Whom `metric` reduces with, or None if it keeps to itself."""
    wanted = metric.dist_sync_on_step if purpose == "step" else metric.sync_on_compute and metric._to_sync
    if not wanted or metric._is_synced or not metric.distributed_available_fn():
        return None
    if metric.dist_sync_fn is not None:
        return Route(metric.process_group, metric.dist_sync_fn)
    group = group_to_reduce_over(metric.process_group)
    return None if group is None else Route(group)


def uncompiled(function: Callable[[], T]) -> T:
    """Call `function` outside any compiled region. As a decorator, `disable` would import Triton with this package."""
    return torch.compiler.disable(function)() if torch.compiler.is_compiling() else function()


class Reduction:
    """Starts on construction. `members` maps a key to a metric; a metric on its own has the key ""."""

    def __init__(
        self,
        members: Mapping[str, Any],
        route: Route | None,
        request: Request,
        title: str,
        latest_of_stock: Callable[[str], Latest] | None = None,
    ) -> None:
        purpose = request.purpose
        self._serial = next_serial()
        in_collection = latest_of_stock is not None
        means, exact = {}, {}
        packed: dict[str, Metric] = {}
        separate: dict[str, Metric] = {}
        lines, keys = [], {}
        self._latest: dict[str, Latest] = {}
        # Sorted, because ranks may have listed the members in different orders.
        for key, metric in sorted(members.items()):
            if not stock.is_ours(metric):
                (packed if stock.is_packable(metric) else separate)[key] = metric
                lines.append(f"{key!r} = {stock.layout_text(metric)}")
                if latest_of_stock is not None:
                    self._latest[key] = latest_of_stock(key)
                continue
            lines.append(f"{key!r} = {metric._layout_text}")
            self._latest[key] = metric._latest
            if in_collection and purpose == "value" and stock.overrides(metric, "compute"):
                separate[key] = metric
            elif metric._is_plain_mean and purpose in ("value", "step"):
                means[key] = metric
            else:
                exact[key] = metric
                if (own_keys := metric._keys(purpose)) is not None:
                    keys[key] = own_keys
        if purpose not in ("value", "step"):
            self._latest = {}

        subject = Subject(f"{_CALLS[purpose]} of {title}", lines if in_collection else ())
        # A member that syncs by itself blocks in any case, so it may as well be checked first.
        checked = request.check_ranks and (request.blocking or bool(separate))
        if route is not None and route.gather is None and (checked or keys):
            keys = agree(peers_of(route.group), subject, keys, request.timeout)

        self._shares: list[Share] = [MeansShare(means, purpose)] if means else []
        self._shares += [RowsShare(key, metric, purpose, keys.get(key)) for key, metric in exact.items()]
        self._shares += [stock.StockShare(key, metric, purpose) for key, metric in packed.items()]
        parts = [share.pack() for share in self._shares]
        self.payload = Payload(parts, subject, route, request.timeout) if parts else None
        self._separate = {key: stock.reduce_alone(metric, purpose, route) for key, metric in separate.items()}

    @property
    def devices(self) -> set[torch.device]:
        """Those on which it has queued work."""
        devices = set() if self.payload is None else {self.payload.device}
        apply_to_collection(self._separate, Tensor, lambda each: devices.add(each.device))
        return devices

    def finish(self) -> dict[str, Any]:
        """Each member's result. It waits for the payload, and starts no collective."""
        values = dict(self._separate)
        if self.payload is not None:
            for share, parts in zip(self._shares, self.payload.unpack(), strict=True):
                values.update(share.unpack(parts))
        for key, latest in self._latest.items():
            latest.offer(values[key], self._serial)
        return values


class PendingResult:
    """What `compute_async` returns."""

    def __init__(self, reductions: Sequence[Reduction], assemble: Callable[[dict[str, Any]], Any]) -> None:
        self._reductions, self._assemble = reductions, assemble
        self._value: Any = None
        # Last of all, so that it comes after whatever members that sync by themselves have queued.
        self._queued = Bookmark({device for each in reductions for device in each.devices})

    def done(self) -> bool:
        """Whether `result` would return without waiting."""
        return self._queued.is_reached() and all(payload.done() for payload in self._payloads())

    def result(self) -> Any:
        """Wait for the reduction and return the value, as of the snapshot. It never starts a collective."""
        if self._value is None:
            with self._queued.beside_training():
                for payload in self._payloads():
                    payload.verify()
            self._queued.order_current_streams()
            self._value = self._assemble(
                {key: value for each in self._reductions for key, value in each.finish().items()}
            )
            self._reductions = ()
        return self._value

    def _result_on_host(self) -> Any:
        """The result with lists and floats for tensors, read without waiting for later work on the GPU."""
        with self._queued.beside_training():
            return apply_to_collection(self.result(), Tensor, Tensor.tolist)

    def _payloads(self) -> list[Payload]:
        return [reduction.payload for reduction in self._reductions if reduction.payload is not None]
