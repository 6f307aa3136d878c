"""The state of the built-in metrics: a sum, a count and the number of non-finite values, with a fused `add`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Final

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.inputs import Operand
from ddp_metrics.kernels import paths
from ddp_metrics.kernels.devices import CPU, has_float64, leading_device, widen
from ddp_metrics.kernels.dispatch import accumulate
from ddp_metrics.kernels.reference import Mode
from ddp_metrics.kernels.rows import KEEP, ROW, SETTINGS, STEP, TOTAL, cells_of
from ddp_metrics.state.base import BufferedState, UpdateLog
from ddp_metrics.state.parts import Keys, Packed, Part

FIELDS: Final = ("sum", "count", "nonfinite")
NO_SUM_OF_UPDATES: Final = (
    "its keys or its history do not add up over updates. For the mean of the latest, use WindowedMean."
)

Commit = Callable[[], None]
"""An update whose input has been checked. Calling it makes the change."""


class RowsPart(Part):
    """``[rows, 3]`` of the three fields, all of which add up."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def pack(self) -> Packed:
        return Packed(sums=self.rows.reshape(-1))

    def unpack(self, packed: Packed) -> None:
        assert packed.sums is not None
        self.rows = packed.sums.view(len(self.rows), 3)

    def absorb(self, other: RowsPart) -> None:
        self.rows = self.rows + widen(other.rows, self.rows.device)

    def values(self) -> dict[str, Any]:
        return dict(zip(FIELDS, self.rows.unbind(1), strict=True))


def rows_with_data(fields: Mapping[str, Tensor]) -> Tensor:
    """Values that were all skipped as non-finite are data too, since their NaN should be seen."""
    return (fields["count"] != 0) | (fields["nonfinite"] != 0)


class Tally(BufferedState):
    """One row that `kernels.rows` describes. It is written in place, so that captured CUDA graphs stay valid.

    The CPU path holds a raw pointer into it, so a read gives a copy, except inside a subclass's `update`.

    Args:
        keep: The share of the totals that survives an update.
        spans_reports: Whether it spans reports and epochs, and so is not reset with them.
        cells: The length of the buffer, for the kinds that keep more than the row.
    """

    reductions: Mapping[str, Any] = dict.fromkeys(FIELDS, "sum")
    # What the kinds may differ in.
    has_peak: ClassVar[bool] = False
    has_history: ClassVar[bool] = False
    is_vector: ClassVar[bool] = False
    """Whether each row is a result of its own, rather than a share of one."""
    has_keys: ClassVar[bool] = False
    labels: Sequence[str] | None = None
    unused_keywords: ClassVar[tuple[str, ...]] = ()
    """Keywords of the metric's `update` that only another kind of tally takes. A collection does not pass them on."""

    def __init__(self, keep: float = 1.0, *, spans_reports: bool = False, cells: int = ROW) -> None:
        self.keep, self.spans_reports, self._cells = keep, spans_reports, cells
        self.skips_nonfinite = False
        self.log = UpdateLog()
        self._stands_in_for: torch.device | None = None
        self.bind(self.blank(CPU))
        self.move(torch.get_default_device())

    @property
    def placed_on(self) -> torch.device:
        """The device of its metric. The data is there too, unless that device has no float64."""
        return self.data.device if self._stands_in_for is None else self._stands_in_for

    @property
    def shape(self) -> dict[str, Any]:
        """The arguments that decide what the fields mean. A saved or merged state must have the same."""
        return {}

    @property
    def counts_an_interval(self) -> bool:
        """Whether `count` is the weight of all updates since the last reset."""
        return self.keep == 1

    @property
    def obstacle_to_adding_up(self) -> str | None:
        """Why adding up the fields of single updates does not give the result of them all, if it does not."""
        return None if self.keep == 1 or self.has_history else NO_SUM_OF_UPDATES

    def blank(self, device: torch.device) -> Tensor:
        data = torch.zeros(self._cells, dtype=torch.float64, device=device)
        data[KEEP].fill_(self.keep)
        return data

    def bind(self, data: Tensor) -> None:
        super().bind(data)
        is_on_host = not is_compiling() and data.is_cpu and type(data) is Tensor and paths.has_cpu_path
        self.cells = cells_of(self.data) if is_on_host else None

    def move(self, device: torch.device) -> None:
        super().move(home := _home_for(device))
        if (stands_in_for := None if home is device else device) != self._stands_in_for:
            self._stands_in_for = stands_in_for

    def reset(self) -> None:
        self.settle()
        self.data[SETTINGS:].zero_()

    def totals(self) -> Tensor:
        """A view of the fields as ``[rows, fields]``."""
        return self.data[TOTAL].view(1, 3)

    def default(self, name: str) -> Tensor:
        return torch.zeros(len(self.totals()), dtype=torch.float64, device=CPU)

    def read(self, name: str) -> Tensor:
        tensor: Tensor = next(values[name] for part in self.snapshot() if name in (values := part.values()))
        return tensor.contiguous()

    def read_in_update(self, name: str) -> Tensor:
        self.settle()
        return self.field(name)

    def write(self, name: str, value: Any) -> None:
        incoming = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        if self.data.is_meta:
            self.move(incoming.device)
        self.settle()
        field = self.field(name)
        if incoming.numel() != field.numel():
            raise ValueError(f"The state {name!r} has {field.numel()} elements, got shape {list(incoming.shape)}.")
        field.copy_(widen(incoming, field.device).reshape(-1))

    def field(self, name: str) -> Tensor:
        """A view of one field."""
        return self.totals()[:, list(self.reductions).index(name)]

    def snapshot(self) -> list[Part]:
        return [RowsPart(self.totals().clone())]

    def step_snapshot(self) -> list[Part]:
        """A snapshot as if there had been no update but the latest."""
        return [RowsPart(self.data[STEP].clone().view(1, 3))]

    def mean_row(self) -> Tensor:
        """A row that has all of its totals at `TOTAL`."""
        return self.data

    def shift_window(self) -> None:
        """Called once the row has taken an update, if `has_history`."""

    def saved_length(self, name: str, keys: Keys) -> int | None:
        """The length of a field in a saved state, or None if it may have any."""
        return len(self.totals())

    def pass_gate(self) -> None:
        if self.log.gate is not None:
            self.log.gate()

    def add(self, value: Operand, weight: Operand, extra: str, third: Operand = 0.0) -> None:
        """Make a checked update that does more than add to the row. `Mode` explains `extra` and `third`."""
        self.move_to_input(value, weight, third)
        accumulate([self.data], value, weight, Mode(self.skips_nonfinite, extra=extra), third)
        self.log.note_update()

    def move_to_input(self, *operands: Any) -> None:
        move_to_input([self], operands)


def _home_for(device: torch.device) -> torch.device:
    # A count in float32 would stop growing at 2**24. To stay exact, such a device's updates come to the CPU.
    return device if has_float64(device) else CPU


def move_to_input(tallies: Sequence[Tally], operands: Sequence[Operand]) -> None:
    """Bring the tallies to the input's device. They never leave an accelerator for the CPU: that is a host sync."""
    device = leading_device(operands)
    if device == CPU:
        for tally in tallies:
            if device == CPU and tally.placed_on.type != "meta":
                device = tally.placed_on
    for tally in tallies:
        tally.move(device)
