"""Stock members that provably do the same work share one update. Each keeps states of its own."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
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


def _settings_of(metric: Metric) -> tuple[Hashable, dict[str, Any]]:
    """The settings that metrics must match to share an update, and those that must match only if both have them.

    The states' values never count, since they can be equal by chance.
    """
    kind, states = type(metric), internals.states_of(metric)
    code = code_of(kind, "update")
    # A class's constants count as well, if the update reads them.
    constants = (name for name in code.names if not callable(getattr(kind, name, None)))
    read = sorted(name for name in constants if not isinstance(getattr(kind, name, None), property))
    names = {*vars(metric), *dict(metric.named_buffers())} - internals.base_attributes() - states.keys()
    decisive = [(name, getattr(metric, name, None)) for name in read if name not in states]
    return (code.functions, _frozen(states), _frozen(decisive)), {
        name: _frozen(getattr(metric, name)) for name in names
    }


def _frozen(setting: Any) -> tuple[Any, ...]:
    """Equal for two settings only if they certainly have the same effect."""
    if isinstance(setting, Tensor) and not setting.is_meta:
        return setting.dtype, setting.device, setting.shape, tuple(setting.reshape(-1).tolist())
    if isinstance(setting, (dict, list, tuple)):
        return type(setting), tuple(map(_frozen, setting.items() if isinstance(setting, dict) else setting))
    return type(setting), setting if isinstance(setting, (int, float, str, torch.device)) else id(setting)


def alike(metrics: Sequence[Metric]) -> list[list[int]]:
    """The indices of the metrics, in groups that can share an update."""
    groups: list[list[int]] = []
    # The groups so far, keyed by their decisive settings and then by the names of their other settings.
    candidates: dict[Hashable, dict[frozenset[str], list[tuple[dict[str, Hashable], list[int]]]]] = {}
    twins: dict[Hashable, list[int]] = {}
    for index, metric in enumerate(metrics):
        if not _may_share(metric):
            groups.append([index])
            continue
        decisive, settings = _settings_of(metric)
        if (group := twins.get(exact_key := (decisive, frozenset(settings.items())))) is None:
            by_names, names = candidates.setdefault(decisive, {}), frozenset(settings)
            # Skip groups with the same setting names: there was no exact match, so they differ in a value.
            others = (
                other
                for group_names, known_groups in by_names.items()
                if group_names != names
                for other in known_groups
            )
            known, group = next(
                (other for other in others if all(other[0].get(name, mine) == mine for name, mine in settings.items())),
                ({}, []),
            )
            known.update(settings)
            if not group:
                by_names.setdefault(names, []).append((known, group))
                groups.append(group)
        twins[exact_key] = group
        group.append(index)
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
                # On a GPU, add in place where possible, so that a captured CUDA graph stays valid.
                if (
                    state.is_cuda
                    and state.shape == amount.shape
                    and state.dtype is amount.dtype
                    and not state.is_inference()
                ):
                    state.add_(amount)
                else:
                    # The sum must stay fit for a later update in place, outside `inference_mode`.
                    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
                        attributes[name] = state + amount
            internals.note_update(metric)
