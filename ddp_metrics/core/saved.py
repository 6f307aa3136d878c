"""The format of `global_state_dict`. It is a promise to users: see docs/reference.md before changing it."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final
from weakref import WeakValueDictionary

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.member import Member, Mismatch
from ddp_metrics.core.method_code import code_of
from ddp_metrics.core.reduction import MemberSet
from ddp_metrics.core.results import UPDATE_COUNT, Snapshot, map_tensors
from ddp_metrics.inputs import describe
from ddp_metrics.kernels.devices import CPU, transfer
from ddp_metrics.state.parts import GatheredPart, Part
from ddp_metrics.sync.groups import is_distributed, rank_and_size

VERSION: Final = 1
# No state can have this name.
_ATTRIBUTES: Final = ".attributes"
_PLAIN: Final = (Tensor, int, float, str, type(None))
# By id, since metrics overload `==`.
_WARNED: Final[WeakValueDictionary[int, Any]] = WeakValueDictionary()

Load = Callable[[], None]


def header(kind: str, version: int = VERSION) -> dict[str, Any]:
    return {"version": version, "class": kind}


def check_header(state: object, kind: str, version: int = VERSION) -> None:
    if not isinstance(state, Mapping) or type(state.get("version")) is not int or state["version"] < 1:
        raise ValueError(f'{kind} needs a dict from `global_state_dict()`, with a "version", got {describe(state)}.')
    if state["version"] > version:
        raise ValueError(
            f"The saved {state.get('class')} has format version {state['version']}, and this release of ddp_metrics "
            f"reads up to version {version}. Upgrade ddp_metrics."
        )
    if state.get("class") != kind:
        error = Mismatch if isinstance(state.get("class"), str) else ValueError
        raise error(f"The state was saved by {state.get('class')}, and cannot be loaded into {kind}.")


def require_savable(members: Mapping[str, Member]) -> None:
    for key, member in members.items():
        if obstacle := member.obstacle_to_saving:
            kind = type(member.metric).__name__
            raise ValueError(
                f"{f'Member {key!r} ({kind})' if key else kind} {obstacle}, so it cannot be restored at another world "
                "size. Keep it outside what you save."
            )


def save(member_set: MemberSet) -> dict[str, dict[str, Any]]:
    """Each member's dict. The key "" is that of a metric on its own."""
    require_savable(member_set.members)
    attributes = {key: _attributes_set_by_update(member) for key, member in member_set.members.items()}
    snapshots = member_set.snapshots_to_save({key: part for key, part in attributes.items() if part is not None})
    return {key: _encoded(member, snapshots[key]) for key, member in member_set.members.items()}


def _attributes_set_by_update(member: Member) -> Part | None:
    """A metric may note in plain attributes that its first update has sized its states. Those must be saved too.

    Every rank that has had data sends its own, and the first of them is kept. None for a class that sets none.
    """
    metric = member.metric
    if not (names := code_of(type(metric), "update").assigned_attributes() - internals.states_of(metric).keys()):
        return None
    found = {name: value for name, value in vars(metric).items() if name in names and isinstance(value, _PLAIN)}
    mine = [map_tensors(found, Tensor.detach)] if found and metric.update_called else []
    return GatheredPart(_ATTRIBUTES, None, mine, CPU)


def _encoded(member: Member, snapshot: Snapshot) -> dict[str, Any]:
    # Copies, because saving a view would save all of the payload that it looks into.
    states = map_tensors(snapshot.saved_values(), lambda state: state.detach().to(CPU, copy=True).contiguous())
    states = apply_to_collection(states, np.generic, np.generic.item)
    attributes = states.pop(_ATTRIBUTES, ())
    saved = {
        **header(type(member.metric).__name__),
        "shape": member.saved_shape,
        "keys": snapshot.keys,
        "states": states,
        **({"attributes": attributes[0]} if attributes else {}),
    }
    shapes = member.declared_shapes.items()
    grown = {name: list(shape) for name, shape in shapes if _has_a_size(shape) and states[name].shape != shape}
    return {**saved, "grown_from": grown} if grown else saved


def _has_a_size(declared: torch.Size) -> bool:
    """A scalar or an empty default takes its shape from the data."""
    return len(declared) > 0 and declared.numel() > 0


def warn_of_empty_state_dict(owner: Any, state_dict: Mapping[str, Any], members: Iterable[Member]) -> None:
    """A checkpointer that is given a metric or a collection calls its `state_dict()`, and silently saves nothing."""
    if not state_dict and id(owner) not in _WARNED and any(member.holds_data for member in members):
        _WARNED[id(owner)] = owner
        warnings.warn(
            f"The `state_dict()` of this {type(owner).__name__} is empty, so a checkpoint of it would lose its data. "
            "Give the checkpointer `ddp_metrics.GlobalState(metrics)` instead, or save `global_state_dict()` yourself.",
            stacklevel=3,
        )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def load(
    members: Mapping[str, Member], saved: Mapping[str, Any], *, strict: bool, warn: Callable[[str], None] = _warn
) -> None:
    """Load each member from its dict in `saved`, or none of them. The key "" is that of a metric on its own."""
    if not isinstance(strict, bool):
        raise TypeError(f"`strict` must be True or False, got {describe(strict)}.")
    if strict and saved.keys() != members.keys():
        raise ValueError(
            f"The saved collection has the members {sorted(saved)}, and this one {sorted(members)}. To restore those "
            "that match, pass `strict=False`."
        )
    loads: list[Load] = []
    remarks = [f"the saved {key!r} has no place here" for key in saved if key not in members]
    for key, member in members.items():
        name = repr(key) if key else type(member.metric).__name__
        try:
            if key not in saved:
                raise Mismatch("It was not saved.")
            load, left_out = _prepared(member, saved[key], strict=strict)
            loads.append(load)
            remarks += [f"in {name}, {phrase}" for phrase in left_out]
        except ValueError as error:
            if strict or not isinstance(error, Mismatch):
                raise ValueError(f"Member {key!r}: {error}" if key else str(error)) from None
            # First, in case the same metric is restored under another key.
            loads.insert(0, member.metric.reset)
            remarks.append(f"{name} starts empty ({str(error).rstrip('.')})")
    if remarks:
        warn(f"Not all metrics were restored: {'; '.join(remarks)}.")
    for load in loads:
        load()


def _prepared(member: Member, saved: Mapping[str, Any], *, strict: bool) -> tuple[Load, list[str]]:
    """Check a saved state, and return the function that loads it, with what that leaves out."""
    kind = type(member.metric).__name__
    check_header(saved, kind)
    if not isinstance(saved.get("states"), Mapping) or not isinstance(saved.get("shape"), Mapping):
        found = {field: describe(saved.get(field)) for field in ("shape", "states")}
        raise ValueError(f'The saved {kind} needs dicts as its "shape" and "states", got {found}.')
    saved, left_out = (saved, []) if strict else member.adapted(saved)
    if saved["shape"] != member.saved_shape:
        raise Mismatch(
            f"The saved {kind} has the shape {saved['shape']!r:.300}, and this one {member.saved_shape!r:.300}."
        )
    if member.obstacle_to_saving:
        raise Mismatch(f"{kind} {member.obstacle_to_saving}, so it cannot be restored.")
    values, keys = member.checked_states(saved["states"], saved.get("keys"), f"The saved {kind}")
    for name, shape in member.declared_shapes.items():
        if _has_a_size(shape) and list(shape) != saved.get("grown_from", {}).get(name, list(values[name].shape)):
            raise Mismatch(
                f"The saved {kind} needs the shape {list(shape)} for its state {name!r}, got {describe(values[name])}."
            )
    if UPDATE_COUNT in saved["states"]:
        values[UPDATE_COUNT] = int(checked_state(saved["states"], UPDATE_COUNT, f"The saved {kind}", shape=()))
    if not isinstance(attributes := saved.get("attributes", {}), Mapping):
        raise ValueError(f'The saved {kind} needs a dict as its "attributes", got {describe(attributes)}.')
    # Any error about the group comes now, while nothing has changed.
    member.route()

    def load() -> None:
        member.metric.reset()
        is_first = member.route() is None or rank_and_size(member.metric.process_group)[0] == 0
        if attributes:
            _resume_after_first_update(member, attributes, values)
        if is_first:
            member.restore(values, keys)
        if not is_distributed():
            member.loaded_alone_at = member.metric.update_count

    return load, left_out


def _resume_after_first_update(member: Member, attributes: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Make the metric as its first update left it, but empty: with these attributes, and states like `values`."""
    metric, code = member.metric, code_of(type(member.metric), "update")
    assigned = {name: value for name, value in attributes.items() if name in code.assigned_attributes()}
    vars(metric).update(map_tensors(assigned, lambda tensor: transfer(tensor.clone(), metric.device)))
    for name, (default, reduction) in internals.states_of(metric).items():
        value = values.get(name)
        if isinstance(value, Tensor) and (value.shape, value.dtype) != (default.shape, default.dtype):
            start = default.expand_as(value) if default.numel() else torch.zeros_like(value)
            empty = transfer(start.to(value.dtype, copy=True).contiguous(), metric.device)
            if "add_state" in code.names:
                metric.add_state(name, empty, reduction)
            else:
                setattr(metric, name, empty)


def checked_state(states: Mapping[str, Any], name: str, subject: str, *, shape: tuple[int, ...]) -> Tensor:
    """A tensor whose shape is certain, so that any other means damage."""
    if not isinstance(state := states.get(name), Tensor) or state.shape != shape or state.is_complex():
        raise ValueError(
            f"{subject} needs a tensor of shape {list(shape)} as its state {name!r}, got {describe(state)}."
        )
    return state


def checked_vector(states: Mapping[str, Any], name: str, subject: str, length: int | None) -> Tensor:
    """With a `length` of None, any will do."""
    if length is None:
        length = max(state.numel(), 1) if isinstance(state := states.get(name), Tensor) else 1
    return checked_state(states, name, subject, shape=(length,))


def checked_like(states: Mapping[str, Any], name: str, subject: str, default: Any) -> Any:
    """A state that `add_state` has declared. If it is missing or of another size, the metric has been changed."""
    state, wanted = states.get(name), "a list" if isinstance(default, list) else "a tensor"
    if not isinstance(state, list if isinstance(default, list) else Tensor):
        error = ValueError if name in states else Mismatch
        raise error(f"{subject} needs {wanted} as its state {name!r}, got {describe(state)}.")
    if isinstance(state, Tensor) and state.shape != default.shape and not _has_grown(default, state):
        raise Mismatch(
            f"{subject} needs the shape {list(default.shape)} for its state {name!r}, got {describe(state)}."
        )
    return state


def _has_grown(default: Tensor, state: Tensor) -> bool:
    try:
        torch.broadcast_shapes(default.shape, state.shape)
    except RuntimeError:
        return default.numel() == 0
    return state.numel() >= default.numel()
