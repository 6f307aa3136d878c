"""Entries by name, and the ranks' agreement on the names."""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple

from torch import Tensor

from ddp_metrics.core.reduction import SyncSettings, reduce_now
from ddp_metrics.inputs import describe
from ddp_metrics.ledger.entry import SIGNS, Entry, Group, Row, Sums, by_group, key_of, reduction_of
from ddp_metrics.ledger.sheet import Reduced, Sheet, Untransformed, copy_of, parsed, sums_in, transformed
from ddp_metrics.state.keyed import MAX_KEYS
from ddp_metrics.sync.payload import Route
from ddp_metrics.sync.rank_check import Agenda

# `log` has one span: all that has come since the last `clear`.
_INTERVAL: Final = "interval"
_SAVED_FIELDS: Final = ("name", "reduction", "has_transform", "group", *Sums._fields)


def require_room(keys: int) -> None:
    if keys > MAX_KEYS:
        raise ValueError(f"at most {MAX_KEYS:,} keys can be logged. For many numbered groups, use a GroupedMean.")


class LoggedValues(NamedTuple):
    """Over all ranks, without the keys that have no weight."""

    values: dict[str, float]
    ungrouped: set[str]
    """The keys that are a name alone."""
    counts: dict[str, float]
    """By name, the weight of each mean, even if that is 0. For one that has only groups, it is that of all of them."""
    left_out: list[str]
    """The names whose transform some rank lacks."""


class Ledger:
    """What `log` has been given on this rank. Nothing is declared: a name gets its entry when it is first logged.

    Args:
        taken: Names that something else is reported under.
    """

    def __init__(self, taken: Container[str] = ()) -> None:
        self._taken = taken
        self._entries: dict[str, Entry] = {}
        self._owners: dict[str, str] = {}
        """The name that each key belongs to."""
        self._shortcuts: dict[str, tuple[Callable[[Any, Any], None], object, object]] = {}
        """For a name that has been logged without a group: its `Row.add`, and the `reduce_fx` and the transform."""

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def keys(self) -> Iterable[str]:
        return self._owners.keys()

    def log(self, name: str, value: Any, weight: Any, reduce_fx: Any, transform: Any, group: Any) -> None:
        """Bad input raises an error that names the key, and changes nothing."""
        if not isinstance(name, str):
            raise TypeError(f"`name` must be a string, got {describe(name)}.")
        try:
            known = self._shortcuts.get(name)
            if known is not None and group is None and known[1] is reduce_fx and known[2] is transform:
                known[0](value, weight)
            else:
                self._check_and_log(name, value, weight, reduce_fx, transform, group)
        except (TypeError, ValueError) as error:
            raise naming(name, error) from None

    def _check_and_log(self, name: str, value: Any, weight: Any, reduce_fx: Any, transform: Any, group: Any) -> None:
        if (reduction := reduction_of(reduce_fx)) is None:
            raise ValueError(f"`reduce_fx` must be mean, sum, max or min, got {describe(reduce_fx)}.")
        if transform is not None and not callable(transform):
            raise TypeError(f"`transform` must be a function, got {describe(transform)}.")
        entry, shares = self._entries.get(name), by_group(value, weight, group)
        is_alike = entry is not None and (entry.reduction, entry.needs_transform) == (reduction, transform is not None)
        if entry is not None and entry.is_logged_here and not is_alike:
            earlier = f"`reduce_fx={entry.reduction!r}` and {'a' if entry.needs_transform else 'no'} `transform`"
            raise ValueError(f"it has been logged with {earlier}, and a key keeps both.")
        if entry is None or not is_alike or not entry.rows.keys() >= shares.keys():
            self._require_free(name, shares)
        if entry is None or not is_alike or name not in self._entries:
            # This also replaces what a checkpoint held under other arguments.
            entry = self._new_entry(name, reduction, needs_transform=transform is not None)
        for group_name, (values, weights) in shares.items():
            self._row(entry, group_name).add(values, weights)
        entry.is_logged_here, entry.transform = True, transform
        if None in entry.rows:
            self._shortcuts[name] = entry.rows[None].add, reduce_fx, transform

    def _require_free(self, name: str, groups: Iterable[Group]) -> None:
        keys = [key_of(name, group) for group in groups]
        for key in (name, *keys):
            if key in self._taken:
                raise ValueError(f"a metric is reported as {key!r} already. Give the value another name.")
        for key in keys:
            if self._owners.get(key, name) != name:
                raise ValueError(f"{self._owners[key]!r} is reported as {key!r} already. Give one another name.")
        if len(self._owners) + sum(key not in self._owners for key in keys) > MAX_KEYS:
            in_use = {*self.keys_with_weight(), *keys}
            require_room(len(in_use))
            self._forget(self._owners.keys() - in_use)

    def _forget(self, keys: set[str]) -> None:
        """Keys that come and go must not use up the room. Their names keep their arguments while they have a key."""
        for name in {self._owners.pop(key) for key in keys}:
            entry = self._entries[name]
            entry.rows = {group: row for group, row in entry.rows.items() if key_of(name, group) not in keys}
            self._shortcuts.pop(name, None)
            if not entry.rows:
                del self._entries[name]

    def keys_with_weight(self) -> list[str]:
        """Those that this rank has given any since the last `clear`. On a GPU it is a host sync."""
        keys = [key_of(entry.name, group) for entry in self._entries.values() for group in entry.rows]
        sums = sums_in(copy_of(row.tallies[_INTERVAL] for row in self._rows()))
        return [key for key, of_key in zip(keys, sums, strict=True) if of_key.has_weight]

    def _new_entry(self, name: str, reduction: str, *, needs_transform: bool) -> Entry:
        entry = self._entries[name] = Entry(name, reduction, json.dumps([name, reduction]), [_INTERVAL])
        entry.needs_transform = needs_transform
        return entry

    def _row(self, entry: Entry, group: Group) -> Row:
        if group not in entry.rows:
            entry.rows[group], self._owners[key_of(entry.name, group)] = Row(entry, group), entry.name
        return entry.rows[group]

    def clear(self) -> None:
        """Start the next interval. The names keep their arguments."""
        for row in self._rows():
            row.clear(_INTERVAL)

    def _rows(self) -> list[Row]:
        return [row for entry in self._entries.values() for row in entry.rows.values()]

    # Reducing.

    def sheet(self) -> Sheet:
        return Sheet(dict.fromkeys(self._entries.values(), ()), [(row, _INTERVAL) for row in self._rows()])

    def reduced(self, route: Route | None, title: str, advice: str = "") -> Sheet:
        """The sheet of all ranks, for a caller that may wait for them. Every rank must call it."""
        sheet = self.sheet()
        reduce_now([sheet.snapshot], SyncSettings(route, Agenda(title, advice=advice), check_ranks=True))
        return sheet

    def values_in(self, sheet: Sheet, route: Route | None, *, may_wait: bool) -> LoggedValues:
        """Those of a sheet that has been reduced. If it `may_wait`, every rank must call it at the same point."""
        found = LoggedValues({}, set(), {}, [])
        plain: list[Untransformed] = []
        names: dict[str, str] = {}
        for name, (reduction, reduced) in _by_name(sheet).items():
            groups = reduced.spans.get(_INTERVAL, {})
            if reduction == "mean":
                found.counts[name] = groups.get(None, Sums()).count or sum(sums.count for sums in groups.values())
            for group in sorted(groups, key=lambda group: (group is not None, group)):
                if groups[group].has_weight:
                    key, transform = key_of(name, group), sheet.transforms.get(name)
                    if names.setdefault(key, name) != name:
                        raise ValueError(f"{names[key]!r} and {name!r} would both be reported as {key!r}. Rename one.")
                    plain.append(Untransformed(key, groups[group].value(reduction), transform, reduced))
        results = dict(zip(names, transformed(plain, route, may_share=may_wait), strict=True))
        # Each rank has them in the order in which it first logged them, and then the others.
        places = {name: place for place, name in enumerate(self._entries)}
        for key in sorted(results, key=lambda key: places.get(names[key], len(places))):
            if (result := results[key]) is None:
                found.left_out.append(names[key])
            else:
                found.values[key] = result
        found.ungrouped.update(key for key in found.values if names[key] == key)
        return found

    # Saving. The format is a promise to users: see docs/reference.md before changing it.

    def saved(self, sheet: Sheet) -> list[dict[str, Any]]:
        """A sheet as plain data, with a dict for each key."""
        return [
            dict(zip(_SAVED_FIELDS, (name, reduction, reduced.needs_transform_on > 0, group, *sums), strict=True))
            # Strict JSON has no infinity.
            | ({} if reduction in SIGNS else {"peak": None})
            for name, (reduction, reduced) in _by_name(sheet).items()
            for group, sums in reduced.spans.get(_INTERVAL, {}).items()
            if sums.has_weight
        ]

    def restore(self, keys: Sequence[Mapping[str, Any]]) -> None:
        """Take in what `saved` gave. It covers all ranks, so only one may."""
        for name, reduction, needs_transform, group, *sums in [[key[field] for field in _SAVED_FIELDS] for key in keys]:
            if not isinstance(name, str) or reduction_of(reduction) != reduction or not isinstance(group, str | None):
                raise ValueError(f"The saved key {name!r} has the reduction {reduction!r} and the group {group!r}.")
            entry = self._entries.get(name) or self._new_entry(name, reduction, needs_transform=needs_transform)
            # A name that this run logs in another way starts empty.
            if entry.reduction == reduction:
                self._row(entry, group).restore(_INTERVAL, Sums(*sums))

    def __getstate__(self) -> dict[str, Any]:
        transforms: dict[str, Callable[[Tensor], Any] | None] = {
            name: entry.transform for name, entry in self._entries.items()
        }
        return {"taken": self._taken, "keys": self.saved(self.sheet()), "transforms": transforms}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(state["taken"])  # type: ignore[misc]
        self.restore(state["keys"])
        for name, entry in self._entries.items():
            entry.is_logged_here, entry.transform = True, state["transforms"][name]


def naming(name: str, error: Exception) -> Exception:
    """The same error about a call's input, with the key's name."""
    return type(error)(f"`log({name!r}, ...)`: {error}")


def _by_name(sheet: Sheet) -> dict[str, tuple[str, Reduced]]:
    """Each name's reduction and its sums, in the same order on every rank."""
    found: dict[str, tuple[str, Reduced]] = {}
    for label, reduced in sorted(sheet.read().items()):
        name, reduction = parsed(label)
        if name in found and found[name][1].logged_on and reduced.logged_on:
            raise ValueError(
                f"Some ranks log {name!r} with `reduce_fx={found[name][0]!r}`, and others with {reduction!r}. A key "
                "has one `reduce_fx` on all ranks."
            )
        # What only a checkpoint holds gives way to what is logged now.
        if name not in found or reduced.logged_on:
            found[name] = reduction, reduced
    return found
