"""A tally for each key that turns up."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, Final

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.inputs import Operand, amount, describe, weighted
from ddp_metrics.kernels import cpu
from ddp_metrics.kernels.devices import CPU, widen
from ddp_metrics.kernels.dispatch import accumulate_each, accumulate_rows
from ddp_metrics.kernels.reference import Mode
from ddp_metrics.kernels.rows import KEEP, ROW, SETTINGS, STEP, TOTAL
from ddp_metrics.state.keyed_part import KeyedPart, Roster, indices_on
from ddp_metrics.state.parts import Keys, Packed, Part
from ddp_metrics.state.tally import FIELDS, NO_SUM_OF_UPDATES, Commit, RowsPart, Tally

MAX_KEYS: Final = 10_000


class _MeansPart(KeyedPart):
    """The three fields of each of some sorted keys."""

    @property
    def keys(self) -> list[str]:
        return self.names

    def travel_by(self, roster: Roster) -> None:
        # The roster also has keys of earlier reports. One more column tells which ones any rank has had since.
        super().travel_by(roster)
        self.rows = torch.nn.functional.pad(self.rows, (0, 1), value=1.0)

    def unpack(self, packed: Packed) -> None:
        super().unpack(packed)
        if self.rows.shape[1] > len(FIELDS):
            seen = sorted(key for key, ranks in zip(self.names, self.rows[:, -1].tolist(), strict=True) if ranks)
            self.names, self.rows = seen, self._rows_of(seen)[:, :-1]

    def values(self) -> dict[str, Any]:
        return RowsPart(self.rows).values()


class KeyedTally(Tally):
    """A row for each key. Rows outlive a reset, so that they are allocated once."""

    is_vector = has_keys = True

    def __init__(self) -> None:
        self._row_of: dict[str, int] = {}
        self._seen: dict[str, None] = {}
        self._step_keys: list[str] = []
        # Keys that a saved state brought do not count against the limit: all ranks' keys land on one rank.
        self._most_keys = MAX_KEYS
        super().__init__()

    @property
    def counts_an_interval(self) -> bool:
        return False

    @property
    def obstacle_to_adding_up(self) -> str | None:
        return NO_SUM_OF_UPDATES

    def blank(self, device: torch.device, rows: int = 0) -> Tensor:
        data = torch.zeros(rows or max(len(self._row_of), 1), ROW, dtype=torch.float64, device=device)
        data[:, KEEP].fill_(1.0)
        return data.view(-1)

    def bind(self, data: Tensor) -> None:
        super().bind(data)
        self._views: dict[int, Tensor] = {}

    def reset(self) -> None:
        self._seen, self._step_keys, self._most_keys = {}, [], MAX_KEYS
        if len(self._row_of) > MAX_KEYS:
            self._row_of = {}
            self.bind(self.blank(self.device))
        self.settle()
        self.data.view(-1, ROW)[:, SETTINGS:].zero_()

    def default(self, name: str) -> Tensor:
        return torch.zeros(0, dtype=torch.float64, device=CPU)

    def saved_length(self, name: str, keys: Keys) -> int | None:
        return len(keys or ())

    def read_in_update(self, name: str) -> Tensor:
        return self.read(name)

    def write(self, name: str, value: Any) -> None:
        """Replace a field, in the order of the sorted keys."""
        incoming = widen(torch.as_tensor(value), self.device).reshape(-1)
        if len(incoming) != len(self._seen):
            raise ValueError(
                f"A KeyedMean with {len(self._seen)} keys was given {len(incoming)} values for its state {name!r}. The "
                "keys are no state of torchmetrics', so it cannot be in a compute group. Use `merge_state` instead."
            )
        self.settle()
        column = self.data.view(-1, ROW)[:, TOTAL.start + FIELDS.index(name)]
        column.index_copy_(0, indices_on(self.device, [self._row_of[key] for key in sorted(self._seen)]), incoming)

    def restore(self, values: Mapping[str, Any], keys: Keys) -> None:
        keys, self._seen = keys or [], {}
        if self.data.is_meta:
            self.move(CPU)
        self.settle()
        self._admit(keys)
        self._most_keys = MAX_KEYS + len(keys)
        totals = self.data.view(-1, ROW)[:, TOTAL].zero_()
        rows = torch.stack([widen(values[name], self.device) for name in FIELDS], 1)
        totals.index_copy_(0, indices_on(self.device, [self._row_of[key] for key in keys]), rows)

    def snapshot(self) -> list[Part]:
        return self._parts(sorted(self._seen), TOTAL)

    def step_snapshot(self) -> list[Part]:
        return self._parts(sorted(self._step_keys), STEP)

    def prepare(self, value: Any, weight: Any) -> Commit:
        if not isinstance(value, Mapping):
            raise TypeError(f"`value` must be a dict of values by name, got {describe(value)}.")
        room = self._most_keys - len(self._seen)
        if len(value) > room and sum(key not in self._seen for key in value) > room:
            raise ValueError(f"KeyedMean holds at most {MAX_KEYS:,} keys. For many numbered groups, use GroupedMean.")
        entries, weight = {}, weight if weight is None else amount(weight, "weight")
        for key, given in value.items():
            if not isinstance(key, str):
                raise TypeError(f"The keys of `value` must be strings, got {describe(key)}.")
            try:
                entries[key] = weighted(given, weight)
            except (TypeError, ValueError) as error:
                raise type(error)(f"For the key {key!r}: {error}") from None
        self.pass_gate()
        return partial(self._add, entries)

    def _add(self, entries: dict[str, tuple[Operand, Operand]]) -> None:
        self.move_to_input(*[operand for pair in entries.values() for operand in pair])
        self._admit(entries)
        self._step_keys, skip = list(entries), self.skips_nonfinite
        rows, inputs = [self._row_of[key] for key in entries], list(entries.values())
        if not inputs:
            pass
        elif is_compiling():
            accumulate_rows(self.data, rows, [value for value, _ in inputs], inputs[0][1], skip)
        elif self.cells is not None and all(cpu.takes(*pair) for pair in inputs):
            for row, pair in zip(rows, inputs, strict=True):
                cpu.accumulate([self.cells[row * ROW :]], *pair, Mode(skip))
        else:
            accumulate_each([self._view(row) for row in rows], inputs, Mode(skip))
        self.log.note_update()

    def _view(self, row: int) -> Tensor:
        # Views are cached, since making one takes a third of the time of a launch.
        if (view := self._views.get(row)) is None:
            view = self._views[row] = self.data[row * ROW : (row + 1) * ROW]
        return view

    def _admit(self, keys: Collection[str]) -> None:
        for key in keys:
            if key not in self._row_of:
                self._row_of[key] = len(self._row_of)
            self._seen[key] = None
        # Doubling keeps a long trickle of new keys from copying the table each time.
        if (lacking := len(self._row_of) - (rows := len(self.data) // ROW)) > 0:
            self.bind(torch.cat([self.data, self.blank(self.device, max(lacking, rows))]))

    def _parts(self, keys: list[str], columns: slice) -> list[Part]:
        rows = indices_on(self.device, [self._row_of[key] for key in keys])
        return [_MeansPart(keys, self.data.view(-1, ROW)[:, columns].index_select(0, rows))]
