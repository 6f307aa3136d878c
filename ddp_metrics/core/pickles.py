"""What a pickled metric holds of ours: plain data, which names no private class. See docs/reference.md."""

from typing import Any, Final

import torch

from ddp_metrics.core.exact_member import ATTRIBUTE, ExactMember
from ddp_metrics.core.results import Latest
from ddp_metrics.state.base import State
from ddp_metrics.sync.groups import GroupReference
from ddp_metrics.sync.identity import Identity

KEY: Final = "ddp_metrics"
VERSION: Final = 2
# These attributes are not pickled, but rebuilt from the others.
_DERIVED: Final = (ATTRIBUTE, "_defaults", "_reductions", "_persistent")


def group_as_data(group: Any) -> tuple[Any, Any]:
    """``(None, (name, ranks))`` for a process group, which pickle refuses, and ``(group, None)`` for anything else."""
    reference = GroupReference.to(group)
    return (None, (reference.name, reference.ranks)) if isinstance(reference, GroupReference) else (group, None)


def state_of(member: ExactMember, attributes: dict[str, Any]) -> dict[str, Any]:
    plain = {name: value for name, value in attributes.items() if name not in _DERIVED and not isinstance(value, State)}
    plain["process_group"], group = group_as_data(attributes["process_group"])
    snapshot = member.states.snapshot()
    return {
        **plain,
        KEY: {
            "version": VERSION,
            "arguments": member.construction(),
            "declared": [
                (state.name, state.default(state.name), state.reductions[state.name])
                for state in member.states.declared
            ],
            "persistent": dict(attributes["_persistent"]),
            "states": snapshot.exact_values(),
            "keys": snapshot.keys,
            # The device is saved as an empty tensor, so that `map_location` applies to it.
            "device": torch.empty(0, device=member.device),
            "unsynced": member.unsynced,
            "update_count": member.states.log.count,
            "is_updated": member.states.log.has_traced_update,
            "loaded_alone_at": member.loaded_alone_at,
            "last_computed": member.latest.value,
            "transform": member.transform,
            "identity": tuple(member.identity),
            "group": group,
        },
    }


def split(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The plain attributes, and our entry."""
    ours = state[KEY]
    if ours["version"] > VERSION:
        raise ValueError(
            f"This pickle has format version {ours['version']}, and this release of ddp_metrics reads up to version "
            f"{VERSION}. Upgrade ddp_metrics."
        )
    return {name: value for name, value in state.items() if name != KEY}, ours


def revive(member: ExactMember, ours: dict[str, Any]) -> None:
    metric = member.metric
    member.construct(ours["arguments"])
    for name, default, reduction in ours["declared"]:
        metric.add_state(name, default, reduction)
    vars(metric)["_persistent"].update(ours["persistent"])
    member.move(ours["device"].device)
    if not ours["device"].is_meta:
        member.restore(ours["states"], ours["keys"])
    member.states.log.count = member.states.log.count_without_step = ours["update_count"]
    member.states.log.has_traced_update = ours["is_updated"]
    member.set_unsynced(ours["unsynced"])
    member.loaded_alone_at = ours["loaded_alone_at"]
    member.latest, member.transform = Latest(ours["last_computed"]), ours["transform"]
    member.identity = Identity(*ours["identity"])
    if ours["group"] is not None:
        metric.process_group = GroupReference(*ours["group"])
