"""A tally that also keeps the weight in each of the buckets of `kernels.buckets`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddp_metrics.inputs import weighted
from ddp_metrics.kernels.buckets import BUCKETS
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.kernels.rows import HISTOGRAM, STEP_HISTOGRAM
from ddp_metrics.state.parts import Declared, Keys, NumberPart, Part
from ddp_metrics.state.tally import Commit, Tally


class HistogramTally(Tally):
    reductions: Mapping[str, Any] = {**Tally.reductions, "histogram": "sum"}

    def __init__(self) -> None:
        self._declared = Declared("histogram", "sum", torch.Size([BUCKETS]), True)
        super().__init__(cells=HISTOGRAM.stop)

    def default(self, name: str) -> Tensor:
        return torch.zeros(len(self.field(name)), dtype=torch.float64, device=CPU)

    def saved_length(self, name: str, keys: Keys) -> int | None:
        return len(self.field(name))

    def field(self, name: str) -> Tensor:
        return self.data[HISTOGRAM] if name == "histogram" else super().field(name)

    def snapshot(self) -> list[Part]:
        return [*super().snapshot(), NumberPart(self._declared, self.data[HISTOGRAM].clone())]

    def step_snapshot(self) -> list[Part]:
        return [*super().step_snapshot(), NumberPart(self._declared, self.data[STEP_HISTOGRAM].clone())]

    def prepare(self, value: Any, weight: Any) -> Commit:
        values, weights = weighted(value, weight)
        self.pass_gate()
        return partial(self.add, values, weights, "histogram")
