"""What a pickled collection holds of ours: plain data, and no live process group, which pickle refuses."""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from typing import Any

from torch.nn import Module
from torchmetrics import Metric

from ddp_metrics.core.exact_member import exact_member_of
from ddp_metrics.core.member import Member
from ddp_metrics.core.pickles import KEY, VERSION, group_as_data
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.groups import GroupReference, is_distributed


def state_to_copy(attributes: dict[str, Any], members: Mapping[str, Member]) -> dict[str, Any]:
    """The collection's state for a copy in this process, which shares the original's process groups."""
    plain = {name: value for name, value in attributes.items() if name not in ("_members", "_feeding")}
    latest = {key: member.latest.value for key, member in members.items() if exact_member_of(member.metric) is None}
    return {**plain, KEY: {"version": VERSION, "last_computed": latest, "group": None, "groups": {}}}


def state_of(attributes: dict[str, Any], members: Mapping[str, Member]) -> dict[str, Any]:
    state = state_to_copy(attributes, members)
    state["_group"], state[KEY]["group"] = group_as_data(state["_group"])
    state["_modules"] = {
        key: _without_groups(metric, key, state[KEY]["groups"]) for key, metric in state["_modules"].items()
    }
    return state


def _without_groups(module: Module, path: str, groups: dict[str, Any]) -> Module:
    """The module, or a shallow copy if a stock metric in it has a group. Each group goes into `groups` by path."""
    if exact_member_of(module) is not None:
        return module
    known = len(groups)
    children = {name: _without_groups(child, f"{path}.{name}", groups) for name, child in module.named_children()}
    group = group_as_data(module.process_group)[1] if isinstance(module, Metric) else None
    if group is None and len(groups) == known:
        return module
    twin = copy(module)
    vars(twin)["_modules"] = {**vars(module)["_modules"], **children}
    if group is not None:
        groups[path], vars(twin)["process_group"] = group, None
    return twin


def revive(attributes: dict[str, Any], members: Mapping[str, Member], ours: dict[str, Any]) -> None:
    for key, value in ours["last_computed"].items():
        if key in members:
            members[key].latest.value = value
    if ours["group"] is not None:
        attributes["_group"] = _found(ours["group"])
    for path, group in ours["groups"].items():
        key, _, inner = path.partition(".")
        vars(members[key].metric.get_submodule(inner))["process_group"] = _found(group)


def _found(group: tuple[Any, ...]) -> Any:
    """The live group if this process has it, since a stock metric's own `compute` can use nothing else."""
    reference = GroupReference(*group)
    with suppress(SyncError):
        return reference.find() if is_distributed() else reference
    return reference
