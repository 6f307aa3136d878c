"""A tally that also keeps the weight in each of the buckets of `kernels.buckets`."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Final

import torch
from torch import Tensor

from ddp_metrics.inputs import Operand, weighted
from ddp_metrics.kernels import reference
from ddp_metrics.kernels.buckets import BUCKETS, bucket_of
from ddp_metrics.kernels.devices import CPU, widen
from ddp_metrics.kernels.dispatch import accumulate
from ddp_metrics.kernels.reference import Mode
from ddp_metrics.kernels.rows import ROW
from ddp_metrics.state.parts import Declared, Keys, NumberPart, Part
from ddp_metrics.state.tally import Commit, Tally

_STEP_HISTOGRAM: Final = slice(ROW, ROW + BUCKETS)
_HISTOGRAM: Final = slice(ROW + BUCKETS, ROW + 2 * BUCKETS)


class HistogramTally(Tally):
    reductions: Mapping[str, Any] = {**Tally.reductions, "histogram": "sum"}

    def __init__(self) -> None:
        self._declared = Declared("histogram", "sum", torch.Size([BUCKETS]), True)
        super().__init__(cells=_HISTOGRAM.stop)

    def default(self, name: str) -> Tensor:
        return torch.zeros(len(self.field(name)), dtype=torch.float64, device=CPU)

    def saved_length(self, name: str, keys: Keys) -> int | None:
        return len(self.field(name))

    def field(self, name: str) -> Tensor:
        return self.data[_HISTOGRAM] if name == "histogram" else super().field(name)

    def snapshot(self) -> list[Part]:
        return [*super().snapshot(), NumberPart(self._declared, self.data[_HISTOGRAM].clone())]

    def step_snapshot(self) -> list[Part]:
        return [*super().step_snapshot(), NumberPart(self._declared, self.data[_STEP_HISTOGRAM].clone())]

    def prepare(self, value: Any, weight: Any) -> Commit:
        values, weights = weighted(value, weight)
        self.pass_gate()
        return partial(self._add, values, weights)

    def _add(self, value: Operand, weight: Operand) -> None:
        device = self.move_to_input(value, weight)
        # A bad weight makes the count NaN here, so the histogram need not look for one.
        accumulate([self.data], value, weight, Mode(self.skips_nonfinite))
        values, weights = widen(value, device), widen(weight, device)
        if self.skips_nonfinite:
            weights = torch.where(reference.counted(values, weights, skip=True), weights, 0.0)
        buckets, weights = torch.broadcast_tensors(bucket_of(values), weights)
        step = self.data[_STEP_HISTOGRAM].zero_().scatter_add_(0, buckets.reshape(-1), weights.reshape(-1))
        self.data[_HISTOGRAM].add_(step)
        self.log.note_update()
