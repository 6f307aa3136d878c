"""Rows of numbers by key, and how ranks that hold different keys reduce them."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Final, Literal

import torch
from torch import Tensor

from ddp_metrics.kernels.devices import CPU, transfer, widen
from ddp_metrics.state.parts import Packed, Part, ordered, unordered

# Keys that never come back must not make a run's collective grow without end. Further ones keep to the store.
_MOST_REMEMBERED: Final = 40_000


def indices_on(device: torch.device, numbers: Sequence[int]) -> Tensor:
    return transfer(torch.tensor(numbers, dtype=torch.int64, device=CPU), device)


class Roster:
    """The keys that all ranks know of, in the order in which their rows travel in the collective.

    Ranks that wait for each other meet, and `admit` new keys at once. Ranks that must not wait send a new key's row
    through the store instead. Each learns the key when it reads that result, and it joins the roster once all have.

    Args:
        lag: For ranks that must not wait: how many reductions may follow one before every rank has read it.
    """

    def __init__(self, lag: int | None = None) -> None:
        self.lag = lag
        self.keys: dict[str, None] = {}
        self.has_learnt = False
        self._round = 0
        self._learnt: deque[tuple[int, Sequence[str]]] = deque()

    def admit(self, keys: Iterable[str]) -> None:
        """Every rank must call it with the same keys, between the same two reductions."""
        self.keys.update(dict.fromkeys(keys))

    def start_round(self) -> int:
        """Call it once for each reduction, before that is packed."""
        self._round += 1
        while self._learnt and self._learnt[0][0] < self._round:
            self.admit(self._learnt.popleft()[1][: max(0, _MOST_REMEMBERED - len(self.keys))])
        return self._round

    def learn(self, keys: Sequence[str], in_round: int) -> None:
        assert self.lag is not None
        assert self._round <= in_round + self.lag, "the other ranks have admitted these keys already"
        self.has_learnt = True
        self._learnt.append((in_round + self.lag, keys))


class KeyedPart(Part):
    """``[keys, columns]`` of floats, which are added up or of which the maximum is taken. A rank may lack any key.

    With no roster, the ranks meet before each reduction to agree on the keys.
    """

    def __init__(self, keys: Sequence[str], rows: Tensor, reduction: Literal["sum", "max"] = "sum") -> None:
        self.names, self.rows, self._reduction = list(keys), rows, reduction
        self.needs_meeting = True
        self._roster, self._round = Roster(), 0
        self._travelling: list[str] = []
        self._sends_letter = False

    def travel_by(self, roster: Roster) -> None:
        """Do without a meeting. If the roster has no lag, a key that it lacks is left out: see `notes` for those."""
        self._roster, self._round, self._travelling = roster, roster.start_round(), list(roster.keys)
        self.needs_meeting, self._sends_letter = False, roster.lag is not None

    def notes(self) -> list[str]:
        """The keys that the other ranks may not know."""
        known = set(self._travelling)
        return sorted(key for key in self.names if key not in known)

    def agree(self, notes: list[str]) -> None:
        self._roster.admit(notes)
        self._travelling, self._sends_letter = [*self._travelling, *notes], False

    def pack(self) -> Packed:
        letter: list[Any] | None = None
        if self._sends_letter:
            letter = [(json.dumps(new), self._rows_of(new))] if (new := self.notes()) else []
        sent = self._rows_of(self._travelling).reshape(-1)
        if self._reduction == "sum":
            return Packed(sums=sent, outgrown=letter)
        # With no keys, there is no need for the collective that takes maxima.
        return Packed(peaks=ordered(sent, "max") if self._travelling else None, outgrown=letter)

    def unpack(self, packed: Packed) -> None:
        flat = packed.sums if packed.peaks is None else unordered(packed.peaks, "max", is_floating=True)
        self.names, columns = self._travelling, self.rows.shape[1]
        self.rows = self.rows[:0] if flat is None else flat.view(len(self.names), columns)
        if packed.outgrown:
            new, *others = (KeyedPart(json.loads(keys), rows, self._reduction) for keys, rows in packed.outgrown)
            for other in others:
                new.absorb(other)
            self._roster.learn(new.names, self._round)
            self.absorb(new)

    def absorb(self, other: KeyedPart) -> None:
        union = self.names if self.names == other.names else sorted({*self.names, *other.names})
        mine, theirs = self._rows_of(union), widen(other._rows_of(union), self.rows.device)
        self.names, self.rows = union, mine + theirs if self._reduction == "sum" else torch.maximum(mine, theirs)

    def values(self) -> dict[str, Any]:
        """Each key's row as floats. On a GPU that is a host sync."""
        return dict(zip(self.names, self.rows.tolist(), strict=True))

    def _rows_of(self, keys: list[str]) -> Tensor:
        """A key that this rank lacks gets a row that changes nothing."""
        if keys == self.names:
            return self.rows
        row_of = {key: row for row, key in enumerate(self.names, 1)}
        blank = self.rows.new_full((1, self.rows.shape[1]), 0.0 if self._reduction == "sum" else -torch.inf)
        rows = indices_on(self.rows.device, [row_of.get(key, 0) for key in keys])
        return torch.cat([blank, self.rows]).index_select(0, rows)
