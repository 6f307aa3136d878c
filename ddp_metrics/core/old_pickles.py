"""Opens the whole pickles of release 0.1.0, which name its private modules and hold its private attributes."""

import sys
from types import ModuleType
from typing import Any, Final, NamedTuple

import torch

from ddp_metrics.core import pickles


class _Record:
    """Takes the attributes of an object whose class is gone."""


class _States(NamedTuple):
    tensors: dict[str, Any]
    keys: list[str] | None = None


_GONE: Final[dict[str, dict[str, Any]]] = {
    "ddp_metrics.kernels.table": {"Table": _Record},
    "ddp_metrics.metrics.base": {"_NeverEqual": dict},
    "ddp_metrics.metrics.results": {"Latest": _Record, "States": _States},
}
_OLD_ATTRIBUTES: Final = (
    *("_table", "_skip", "_latest", "_identity", "_keywords", "_unsynced", "_layout_text"),
    *("_defaults", "_reductions", "_persistent"),
)
# A row of a table had the three totals in the columns `_TOTALS`. The states in `_FURTHER_ROWS` were in the first of
# those columns, each in the row given here.
_TOTALS: Final = slice(3, 6)
_FURTHER_ROWS: Final = {"num_bytes": 1, "nans": 1, "peak": 2}


def install_aliases(moved: dict[str, dict[str, Any]]) -> None:
    """Let pickle find the classes that are gone, and the public names that have `moved` out of each module."""
    for module in _GONE.keys() | moved.keys():
        alias = sys.modules[module] = ModuleType(module)
        vars(alias).update(_GONE.get(module, {}), **moved.get(module, {}))


def converted_metric(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a pickled metric in today's form."""
    if pickles.KEY in state:
        return state
    table, names = state["_table"], list(state["_defaults"])
    rows, keys = table.data[:, _TOTALS], None
    further = {name: rows[row : row + 1, 0] for name, row in _FURTHER_ROWS.items() if name in names}
    arguments = {name: state[name] for name in ("window", "decay", "groups", "ignore_index") if name in state}
    if "_row_of" in state:
        keys = sorted(state["_seen"])
        rows = rows[[state["_row_of"][key] for key in keys]]
    elif further:
        rows = rows[:1]
    gone = {*_OLD_ATTRIBUTES, *(("_row_of", "_seen", "_step_keys") if keys is not None else ())}
    attributes = {name: value for name, value in state.items() if name not in gone}
    attributes["process_group"], group = pickles.group_as_data(state["process_group"])
    built, _, copied = state["_identity"].partition(", copied at ")
    return {
        **attributes,
        pickles.KEY: {
            "version": pickles.VERSION,
            "arguments": {**arguments, "nonfinite": "skip" if state["_skip"] else "propagate"},
            "declared": [],
            "persistent": state["_persistent"],
            "states": {**dict(zip(names, rows.unbind(1), strict=False)), **further},
            "keys": keys,
            "device": torch.empty(0, device=table.data.device),
            "unsynced": None if state["_unsynced"] is None else tuple(state["_unsynced"]),
            "update_count": table.updates,
            "is_updated": table.has_step and not table.updates,
            "loaded_alone_at": None,
            "last_computed": state["_latest"].value,
            "transform": None,
            "identity": (built, copied and f"copied at {copied.rpartition(', copied at ')[2]}"),
            "group": group,
        },
    }


def converted_collection(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a pickled collection in today's form."""
    if pickles.KEY in state:
        return state
    attributes = {name: value for name, value in state.items() if name != "_latest_of_stock"}
    attributes["_group"], group = pickles.group_as_data(state["_group"])
    latest = {key: record.value for key, record in state["_latest_of_stock"].items()}
    return {
        **attributes,
        pickles.KEY: {"version": pickles.VERSION, "last_computed": latest, "group": group, "groups": {}},
    }
