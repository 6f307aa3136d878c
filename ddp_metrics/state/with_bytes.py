"""A tally that also counts the bytes of text that its values cover."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Final

import torch
from torch import Tensor

from ddp_metrics.inputs import amount, joint_shape, weighted
from ddp_metrics.kernels.rows import BYTES, STEP_BYTES
from ddp_metrics.state.parts import Declared, NumberPart, Part
from ddp_metrics.state.tally import Commit, Tally

_STEP_BYTES: Final = slice(STEP_BYTES, STEP_BYTES + 1)
_BYTES: Final = slice(BYTES, BYTES + 1)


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
        return partial(self.add, losses, weights, "bytes", sizes)

    def field(self, name: str) -> Tensor:
        return self.data[_BYTES] if name == "num_bytes" else super().field(name)

    def snapshot(self) -> list[Part]:
        return [*super().snapshot(), NumberPart(self._declared, self.data[_BYTES].clone())]

    def step_snapshot(self) -> list[Part]:
        return [*super().step_snapshot(), NumberPart(self._declared, self.data[_STEP_BYTES].clone())]
