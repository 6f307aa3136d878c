"""Stock members that provably do the same work share one update. Each keeps states of its own."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.method_code import code_of
from ddp_metrics.core.stock_member import is_plain_stock


def _may_share(metric: Metric) -> bool:
    """Whether an update by torchmetrics' own code does no more than add to some sums that start at 0."""
    code, wrapped = code_of(type(metric), "update"), getattr(metric.update, "__wrapped__", None)
    is_stock_update = code.is_all_from_torchmetrics and getattr(wrapped, "__func__", None) is type(metric).update
    if not (is_stock_update and is_plain_stock(metric) and metric.full_state_update is False):
        return False
    states = internals.states_of(metric)
    are_sums = all(
        reduction == "sum" and isinstance(default, Tensor) and not default.is_meta and not default.any()
        for default, reduction in states.values()
    )
    is_additive = are_sums and not code.reads_update_count and code.assigned_attributes() <= states.keys()
    return is_additive and not list(metric.children()) and not list(metric.parameters())


def _do_the_same(first: Metric, second: Metric) -> bool:
    """Never judged by the states' values, which can be equal by chance."""
    code, states = code_of(type(first), "update"), internals.states_of(first)
    if code.functions != code_of(type(second), "update").functions or not _equal(states, internals.states_of(second)):
        return False
    mine, theirs = ({**vars(each), **dict(each.named_buffers())} for each in (first, second))
    common = (mine.keys() & theirs.keys()) - internals.base_attributes()
    # A class's constants count as well, if the update reads them.
    constants = {name for name in code.names if not callable(getattr(type(first), name, None))}
    read = {name for name in constants if not isinstance(getattr(type(first), name, None), property)}
    return all(
        _equal(getattr(first, name, None), getattr(second, name, None)) for name in (common | read) - states.keys()
    )


def _equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        is_alike = (first.dtype, first.device) == (second.dtype, second.device) and not first.is_meta
        return is_alike and torch.equal(first, second)
    if isinstance(first, dict):
        return list(first) == list(second) and _equal(list(first.values()), list(second.values()))
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(map(_equal, first, second))
    return first is second or (isinstance(first, (int, float, str, torch.device)) and first == second)


def alike(metrics: Sequence[Metric]) -> list[list[int]]:
    """The indices of the metrics, in groups that can share an update."""
    groups: list[list[int]] = []
    sharing: list[list[int]] = []
    for index, metric in enumerate(metrics):
        if not _may_share(metric):
            groups.append([index])
        elif found := next((each for each in sharing if all(_do_the_same(metrics[at], metric) for at in each)), None):
            found.append(index)
        else:
            sharing.append([index])
            groups.append(sharing[-1])
    return groups


class SharedUpdate:
    """Runs one metric's update on empty states, and adds the outcome to those of all."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics, self._names = metrics, list(internals.states_of(metrics[0]))
        read = code_of(type(metrics[0]), "update").names | {"update", "_device", "_dtype"}
        self._watched = sorted(read - set(self._names))
        self._settings, self._versions = self._current_settings()

    def is_still_right(self) -> bool:
        """False once an attribute or a buffer that the update reads has been changed or moved."""
        settings, versions = self._current_settings()
        return versions == self._versions and all(map(is_, settings, self._settings))

    def _current_settings(self) -> tuple[list[Any], list[int]]:
        settings, versions = [], []
        for metric in self._metrics:
            buffers = internals.own_buffers(metric)
            settings += [*map(vars(metric).get, self._watched), *buffers]
            versions += [len(buffers), *map(internals.version_of, buffers)]
        return settings, versions

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        first, names = self._metrics[0], self._names
        attributes = vars(first)
        live = {name: attributes[name] for name in names}
        attributes.update({name: default.clone() for name, (default, _) in internals.states_of(first).items()})
        try:
            with torch.no_grad():
                type(first).update(first, *args, **kwargs)
            added = [attributes[name] for name in names]
        finally:
            attributes.update(live)
        for metric in self._metrics:
            attributes = vars(metric)
            for name, amount in zip(names, added, strict=True):
                state = attributes[name]
                # In place on a GPU where it can be, so that a captured CUDA graph stays valid.
                if (
                    state.is_cuda
                    and state.shape == amount.shape
                    and state.dtype is amount.dtype
                    and not state.is_inference()
                ):
                    state.add_(amount)
                else:
                    attributes[name] = state + amount
            internals.note_update(metric)
