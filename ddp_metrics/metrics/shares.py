"""How this package's metrics go into a payload and come out of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import torch

from ddp_metrics.kernels.devices import CPU, leading_device, widen
from ddp_metrics.kernels.table import STEP, TOTAL
from ddp_metrics.metrics.results import Keys, Purpose
from ddp_metrics.sync.payload import Parts

if TYPE_CHECKING:
    from ddp_metrics.metrics.base import ExactMetric


class Share(Protocol):
    def pack(self) -> Parts: ...

    def unpack(self, parts: Parts) -> dict[str, Any]:
        """Results by member key."""


class RowsShare:
    """Any one metric."""

    def __init__(self, key: str, metric: ExactMetric, purpose: Purpose, keys: Keys) -> None:
        self._key, self._metric, self._purpose, self._keys = key, metric, purpose, keys

    def pack(self) -> Parts:
        rows = self._metric._rows(self._purpose, self._keys)
        if any(cell.reduction == "max" for cell in self._metric._cells.values()) and self._purpose != "totals":
            return Parts(rows[:-1].flatten(), rows[-1])
        return Parts(rows.flatten())

    def unpack(self, parts: Parts) -> dict[str, Any]:
        flat = parts.sums if parts.peaks is None else torch.cat([parts.sums, parts.peaks])
        return {self._key: self._metric._finish(self._purpose, flat.view(len(flat) // 3, 3), self._keys)}


class MeansShare:
    """All plain means together, so that 256 of them cost one copy and one division."""

    def __init__(self, metrics: Mapping[str, ExactMetric], purpose: Purpose) -> None:
        self._metrics = metrics
        self._columns = STEP if purpose == "step" else TOTAL

    def pack(self) -> Parts:
        tables = [metric._table.data for metric in self._metrics.values()]
        device = leading_device(tables)
        if device != CPU:
            tables = [table if table.device == device else widen(table, device) for table in tables]
        return Parts(torch.cat(tables)[:, self._columns].flatten())

    def unpack(self, parts: Parts) -> dict[str, Any]:
        means = (parts.sums[0::3] / parts.sums[1::3]).unbind()
        pairs = zip(self._metrics.items(), means, strict=True)
        return {key: metric._transformed(metric._from_mean(mean)) for (key, metric), mean in pairs}
