"""The tallies that take just ``(value, weight)``, beyond the plain one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.kernels.devices import widen
from ddp_metrics.kernels.dispatch import shift_window
from ddp_metrics.kernels.rows import AGE, FADE, NANS, PEAK, ROW, SIGN, STEP_NANS, STEP_PEAK, TOTAL
from ddp_metrics.state.parts import Declared, Keys, NumberPart, Packed, Part
from ddp_metrics.state.tally import RowsPart, Tally

# No state can have this name.
_AGE_NAME: Final = ".age"


class WindowTally(Tally):
    """The totals of each of the latest updates, newest first.

    There is no cursor, so that rows of one age line up across ranks, checkpoints and graph replays.
    """

    has_history = True

    def __init__(self, window: int) -> None:
        self._window = window
        super().__init__(keep=0.0, spans_reports=True, cells=ROW + 3 * window)

    @property
    def shape(self) -> dict[str, Any]:
        return {"window": self._window}

    def totals(self) -> Tensor:
        return self.data[ROW:].view(self._window, 3)

    def mean_row(self) -> Tensor:
        return torch.cat([self.data[: TOTAL.start], self.totals().sum(0)])

    def shift_window(self) -> None:
        if not is_compiling() and self.cells is not None:
            self.cells[ROW:] = self.cells[TOTAL.start : -3]
        else:
            shift_window(self.data)


class _DecayingPart(RowsPart):
    """Totals that still owe `age` steps of decay. Ranks may differ in that, so each sends its own."""

    def __init__(self, rows: Tensor, age: Tensor, decay: float) -> None:
        super().__init__(rows)
        self._age, self._decay = age, decay

    def pack(self) -> Packed:
        return Packed(each=self.with_age())

    def unpack(self, packed: Packed) -> None:
        assert packed.each is not None
        ranks = packed.each
        ages = torch.where(ranks[:, 1] != 0, ranks[:, 3], torch.inf)
        self._age = ages.amin().nan_to_num(posinf=0.0).reshape(1)
        self.rows = self._faded(ranks[:, :3], self._decay ** (ages - self._age)).sum(0, keepdim=True)

    def absorb(self, other: Any) -> None:
        self.unpack(Packed(each=torch.stack([self.with_age(), widen(other.with_age(), self.rows.device)])))

    def values(self) -> dict[str, Any]:
        # Fading no further than this keeps the mean, and leaves nothing that could matter beside new data.
        faintest = torch.finfo(self.rows.dtype).tiny ** 0.5
        return RowsPart(self._faded(self.rows, (self._decay**self._age).clamp(min=faintest))).values()

    def exact_values(self) -> dict[str, Any]:
        return {**super().values(), _AGE_NAME: self._age}

    def with_age(self) -> Tensor:
        return torch.cat([self.rows[0], self._age])

    def _faded(self, rows: Tensor, factors: Tensor) -> Tensor:
        # An infinite sum stays so, however faint.
        faded = torch.where(rows[:, :2].isinf(), rows[:, :2], rows[:, :2] * factors[:, None])
        return torch.cat([faded, rows[:, 2:]], 1)


class DecayingTally(Tally):
    def snapshot(self) -> list[Part]:
        return [_DecayingPart(self.totals().clone(), self.data[AGE : AGE + 1].clone(), self.keep)]

    def restore(self, values: Mapping[str, Any], keys: Keys) -> None:
        super().restore(values, keys)
        if _AGE_NAME in values:
            age = widen(values[_AGE_NAME], self.device)[0]
            self.data[AGE].copy_(age)
            self.data[FADE].copy_(self.keep**age)

    def field(self, name: str) -> Tensor:
        # A value written to the field must not get the postponed decay, so apply that decay to the totals first.
        self.totals().copy_(torch.stack(list(self.snapshot()[0].values().values()), 1))
        self.data[AGE].zero_()
        return super().field(name)


class PeakTally(Tally):
    """A tally that also keeps the largest value times `sign`, and separately the number of NaNs."""

    reductions: Mapping[str, Any] = {**Tally.reductions, "nans": "sum", "peak": "max"}
    has_peak = True

    def __init__(self, sign: float) -> None:
        self._sign = sign
        self._declared = [Declared(name, self.reductions[name], torch.Size([1]), True) for name in ("nans", "peak")]
        super().__init__()

    def blank(self, device: torch.device) -> Tensor:
        data = super().blank(device)
        data[SIGN].fill_(self._sign)
        data[PEAK].fill_(-torch.inf)
        return data

    def reset(self) -> None:
        super().reset()
        self.data[PEAK].fill_(-torch.inf)

    def default(self, name: str) -> Tensor:
        return super().default(name).fill_(-torch.inf if name == "peak" else 0.0)

    def field(self, name: str) -> Tensor:
        cell = {"nans": NANS, "peak": PEAK}.get(name)
        return super().field(name) if cell is None else self.data[cell : cell + 1]

    def snapshot(self) -> list[Part]:
        return [*super().snapshot(), *self._extremes(NANS, PEAK)]

    def step_snapshot(self) -> list[Part]:
        return [*super().step_snapshot(), *self._extremes(STEP_NANS, STEP_PEAK)]

    def _extremes(self, *cells: int) -> list[Part]:
        pairs = zip(self._declared, cells, strict=True)
        return [NumberPart(declared, self.data[cell : cell + 1].clone()) for declared, cell in pairs]
