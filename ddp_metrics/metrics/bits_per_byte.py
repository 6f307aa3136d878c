"""A language model's loss in a unit that does not depend on its tokenizer."""

from math import log
from typing import Any, ClassVar

import torch
from torch import Tensor

from ddp_metrics.kernels import reference
from ddp_metrics.kernels.devices import widen
from ddp_metrics.kernels.dispatch import accumulate, follow
from ddp_metrics.kernels.inputs import Operand, Value, amount, joint_shape, weighted
from ddp_metrics.kernels.table import Table
from ddp_metrics.metrics.base import Cell, ExactMetric, tally_cells


class BitsPerByte(ExactMetric):
    """The summed loss in bits, divided by the number of bytes of text that it covers.

    >>> bits = BitsPerByte()
    >>> bits.update(log(2), 6, num_bytes=24)  # 6 tokens of one bit each
    >>> bits.compute()
    tensor(0.2500, dtype=torch.float64)
    """

    higher_is_better = False
    _cells: ClassVar[dict[str, Cell]] = {**tally_cells(slice(0, 1)), "num_bytes": Cell(slice(1, 2), 0)}

    def update(self, value: Value, weight: Value | None = None, *, num_bytes: Value) -> None:
        """Add a loss in nats. A scalar `num_bytes` is the batch's; one for each element is weighted like it."""
        self._update(value, weight, num_bytes=num_bytes)

    def _new_table(self) -> Table:
        return Table(rows=2)

    def _check(self, value: Value, weight: Value | None = None, *, num_bytes: Value) -> tuple[Any, ...]:
        losses, weights = weighted(value, weight)
        sizes, shape = amount(num_bytes, "num_bytes"), joint_shape(losses, weights)
        if isinstance(sizes, float) or sizes.ndim == 0:
            return losses, weights, sizes, False
        # One loss with a count is a whole batch, even if its tensors have a dimension.
        if sizes.numel() == 1 == shape.numel() and (isinstance(weights, float) or weights.ndim == 0):
            return losses, weights, sizes.reshape(()), False
        if sizes.shape != shape:
            raise ValueError(
                f"`num_bytes` has shape {list(sizes.shape)}. Pass the batch's bytes as a scalar, or each element's "
                f"in the shape of `value`, {list(shape)}."
            )
        return losses, weights, sizes, True

    def _add(self, value: Operand, weight: Operand, num_bytes: Operand, per_element: bool) -> None:
        device = follow((self._table,), value, weight, num_bytes)
        accumulate((self._table,), value, weight, self._skip)
        rows = self._table.data
        sizes = reference.valid_amounts(widen(num_bytes, device))
        if per_element:
            losses, weights = widen(value, device), widen(weight, device)
            kept = reference.counted(losses, weights, self._skip) | ((weights > 0) & sizes.isnan())
            added = torch.where(kept, sizes * weights, 0.0).sum()
        else:
            # The bytes of a batch of which nothing counted are not there either.
            added = torch.where((rows[0, 1] > 0) | sizes.isnan(), sizes, 0.0)
        reference.fold(rows[1], torch.nn.functional.pad(added.reshape(1), (0, 2)))

    def _evaluate(self, rows: Tensor) -> Tensor:
        return rows[0, 0] / (rows[1, 0] * log(2))
