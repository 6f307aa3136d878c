"""The memory that one metric accumulates into."""

from typing import Any, Final

import torch
from torch import Tensor

from ddp_metrics.kernels import paths
from ddp_metrics.kernels.devices import widen, widest_dtype

# A row is 64 bytes: (sum, count, nonfinite) of the latest update, the same three accumulated, and two cells that
# steer the kernels. KEEP is the share of the totals that survives an update: 1 adds, 0 replaces, between decays.
# TICKET counts the finished programs of a running GPU launch, and is 0 between launches.
STEP: Final = slice(0, 3)
TOTAL: Final = slice(3, 6)
KEEP: Final = 6
TICKET: Final = 7
ROW: Final = 8

_DEVICES: Final[dict[torch.device, torch.device]] = {}


def devices_of_tables() -> list[torch.device]:
    """Every device on which this process has had a table."""
    return list(_DEVICES)


def cells_of(data: Tensor) -> "memoryview[float]":
    """The cells of a CPU table as Python floats, which are many times cheaper to update than tensors."""
    return data.numpy().reshape(-1).data.cast("B").cast("d")


class Table:
    """A ``[rows, ROW]`` tensor that is written in place, so that captured CUDA graphs stay valid.

    The bookkeeping of each update lives here too, because setting an attribute on a module is slow. The totals
    start at 0, except in `peak_row`, which holds a maximum and starts at -inf.
    """

    data: Tensor
    cells: "memoryview[float] | None"
    views: dict[str, Tensor]
    resting_on: torch.device | None
    """One object for each device, so that `is` compares them. None for data that a compiled step made."""

    def __init__(self, rows: int, keep: float = 1.0, peak_row: int | None = None) -> None:
        self.keep = keep
        self.peak_row = peak_row
        self.updates = 0
        self.has_step = False
        self.gave_step_value = False
        self.cache: dict[str, Any] | None = None
        self._bind(self._blank(rows, torch.get_default_device()))

    def note_update(self) -> None:
        self.has_step = True
        self.cache = None
        # A compiled step that read the counter would be recompiled for each of its values.
        if not torch.compiler.is_compiling():
            self.updates += 1

    def settle(self) -> None:
        """Replace data that a compiled step made, which is read-only for good if that ran under inference mode."""
        if self.resting_on is None and not torch.compiler.is_compiling():
            self._bind(self.data)

    def clear(self) -> None:
        self.settle()
        self._wipe(self.data)
        self.updates = 0
        self.has_step = self.gave_step_value = False
        self.cache = None

    def move(self, device: torch.device) -> None:
        """Go to `device`, if not there. A meta table has no contents, so it arrives blank."""
        if self.data.device == device:
            self.settle()
        elif self.data.is_meta:
            self._bind(self._blank(len(self.data), device))
        else:
            self._bind(widen(self.data, device))

    def grow(self, rows: int) -> None:
        self._bind(torch.cat([self.data, self._blank(rows, self.data.device)]))

    def shift_rows(self) -> None:
        """Move each row down by one, dropping the last."""
        self.settle()
        if not torch.compiler.is_compiling() and self.cells is not None:
            self.cells[ROW:] = self.cells[:-ROW]
        else:
            self.data[1:].copy_(self.data[:-1].clone())

    def _wipe(self, data: Tensor) -> None:
        data[:, :KEEP].zero_()
        if self.peak_row is not None:
            data[self.peak_row, :KEEP].fill_(-torch.inf)

    def _blank(self, rows: int, device: torch.device) -> Tensor:
        data = torch.zeros(rows, ROW, dtype=widest_dtype(device), device=device)
        data[:, KEEP].fill_(self.keep)
        self._wipe(data)
        return data

    def _bind(self, data: Tensor) -> None:
        self.views = {}
        if torch.compiler.is_compiling():
            self.data, self.cells, self.resting_on = data, None, None
            return
        # An inference tensor could not be updated once that mode has ended.
        with torch.inference_mode(False):
            self.data = data.clone()
        self.cells = cells_of(self.data) if data.is_cpu and type(data) is Tensor and paths.has_cpu_path else None
        self.resting_on = _DEVICES.setdefault(data.device, data.device)

    def __getstate__(self) -> dict[str, Any]:
        # multiprocessing moves the tensors that it pickles into shared memory, so it must never get the live one.
        return {**vars(self), "data": self.data.clone(), "cells": None, "views": {}, "cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind(state["data"])


def note_updates(tables: list[Table]) -> None:
    """`note_update` for each, in a third of the time."""
    counts = not torch.compiler.is_compiling()
    for table in tables:
        table.has_step, table.cache = True, None
        if counts:
            table.updates += 1
