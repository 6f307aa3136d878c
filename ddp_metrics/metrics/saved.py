"""The format of `global_state_dict`. It is a promise to users: see docs/saved-format.md before changing it."""

from collections.abc import Mapping
from typing import Any, Final

from lightning_utilities import apply_to_collection
from torch import Tensor

from ddp_metrics.kernels.devices import CPU
from ddp_metrics.kernels.inputs import describe
from ddp_metrics.metrics.results import Keys, States

VERSION: Final = 1


def header(kind: str) -> dict[str, Any]:
    return {"version": VERSION, "class": kind}


def encode(metric: object, shape: dict[str, Any], states: States) -> dict[str, Any]:
    # Copies, because saving a view would save all of the payload that it looks into.
    tensors = apply_to_collection(states.tensors, Tensor, lambda each: each.to(CPU, copy=True).contiguous())
    return {**header(type(metric).__name__), "shape": shape, "keys": states.keys, "states": tensors}


def check_header(state: object, kind: str) -> None:
    if not isinstance(state, Mapping) or type(state.get("version")) is not int or state["version"] < 1:
        raise ValueError(f'{kind} needs a dict from `global_state_dict()`, with a "version", got {describe(state)}.')
    if state["version"] > VERSION:
        raise ValueError(
            f"The saved {state.get('class')} has format version {state['version']}, and this release of ddp_metrics "
            f"reads up to version {VERSION}. Upgrade ddp_metrics."
        )
    if state.get("class") != kind:
        raise ValueError(f"The state was saved by {state.get('class')}, and cannot be loaded into {kind}.")


def checked_keys(state: Mapping[str, Any], metric: object, shape: dict[str, Any], *, has_keys: bool) -> Keys:
    """Check all of a saved state but its tensors."""
    kind = type(metric).__name__
    check_header(state, kind)
    if state.get("shape") != shape:
        raise ValueError(f"The saved {kind} has the shape {state.get('shape')}, and this one {shape}.")
    if not has_keys:
        return None
    keys = state.get("keys")
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys) or len(set(keys)) != len(keys):
        raise ValueError(f'The saved {kind} needs a list of distinct strings as "keys", got {describe(keys)}.')
    return keys


def checked_tensors(given: object, like: Mapping[str, Any], subject: str) -> dict[str, Any]:
    """The states named in `like`: each a list if that is, else a tensor of that shape, or of any shape for None."""
    if not isinstance(given, Mapping):
        raise ValueError(f"{subject} needs a dict of states, got {describe(given)}.")
    for name, expected in like.items():
        state = given.get(name)
        if isinstance(expected, list):
            fits, wanted = isinstance(state, list), "a list"
        else:
            fits = isinstance(state, Tensor) and (expected is None or state.shape == expected.shape)
            wanted = "a tensor" if expected is None else f"a tensor of shape {list(expected.shape)}"
        if not fits:
            raise ValueError(f"{subject} needs {wanted} as its state {name!r}, got {describe(state)}.")
    return {name: given[name] for name in like}
