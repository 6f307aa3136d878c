"""A tally that also counts the bytes of text that its values cover."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Final

import torch
from torch import Tensor

from ddp_metrics.inputs import Operand, amount, joint_shape, weighted
from ddp_metrics.kernels import reference
from ddp_metrics.kernels.devices import widen
from ddp_metrics.kernels.dispatch import accumulate
from ddp_metrics.kernels.reference import Mode
from ddp_metrics.kernels.rows import ROW, STEP
from ddp_metrics.state.parts import Declared, NumberPart, Part
from ddp_metrics.state.tally import Commit, Tally

_STEP_BYTES: Final = slice(ROW, ROW + 1)
_BYTES: Final = slice(ROW + 1, ROW + 2)


class ByteTally(Tally):
    reductions: Mapping[str, Any] = {**Tally.reductions, "num_bytes": "sum"}

    def __init__(self) -> None:
        self._declared = Declared("num_bytes", "sum", torch.Size([1]), True)
        super().__init__(cells=_BYTES.stop)

    def prepare(self, value: Any, weight: Any, num_bytes: Any) -> Commit:
        losses, weights = weighted(value, weight)
        sizes, shape = amount(num_bytes, "num_bytes"), joint_shape(losses, weights)
        if isinstance(sizes, Tensor) and sizes.numel() == 1 == shape.numel():
            sizes = sizes.reshape(())
        if isinstance(sizes, Tensor) and sizes.ndim and sizes.shape != shape:
            raise ValueError(
                f"`num_bytes` has shape {list(sizes.shape)}. Pass the batch's bytes as a scalar, or each element's "
                f"in the shape of `value`, {list(shape)}."
            )
        self.pass_gate()
        return partial(self._add, losses, weights, sizes)

    def field(self, name: str) -> Tensor:
        return self.data[_BYTES] if name == "num_bytes" else super().field(name)

    def snapshot(self) -> list[Part]:
        return [*super().snapshot(), NumberPart(self._declared, self.data[_BYTES].clone())]

    def step_snapshot(self) -> list[Part]:
        return [*super().step_snapshot(), NumberPart(self._declared, self.data[_STEP_BYTES].clone())]

    def _add(self, value: Operand, weight: Operand, num_bytes: Operand) -> None:
        device = self.move_to_input(value, weight, num_bytes)
        sizes = reference.valid_amounts(widen(num_bytes, device))
        accumulate([self.data], value, weight, Mode(self.skips_nonfinite))
        if sizes.ndim:
            losses, weights = widen(value, device), widen(weight, device)
            kept = reference.counted(losses, weights, self.skips_nonfinite) | ((weights > 0) & sizes.isnan())
            # Beside one mean loss, the weights are counts of tokens, and the bytes already cover all of those.
            added = torch.where(kept, sizes if losses.numel() == 1 else sizes * weights, 0.0).sum()
        else:
            # The bytes of a batch of which nothing counted are not there either.
            added = torch.where((self.data[STEP.start + 1] > 0) | sizes.isnan(), sizes, 0.0)
        self.data[_STEP_BYTES].copy_(added)
        self.data[_BYTES].add_(added)
        self.log.note_update()
