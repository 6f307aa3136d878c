"""A language model's loss in a unit that does not depend on its tokenizer."""

from __future__ import annotations

from math import log
from typing import TYPE_CHECKING

from torch import Tensor

from ddp_metrics.core.built_in import BuiltInMetric, checked_first, formula
from ddp_metrics.core.options import Options
from ddp_metrics.inputs import Value
from ddp_metrics.state.tally import Commit
from ddp_metrics.state.with_bytes import ByteTally

if TYPE_CHECKING:
    from typing_extensions import Unpack


class BitsPerByte(BuiltInMetric):
    """The summed loss in bits, divided by the number of bytes of text that it covers.

    Args:
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> bits = BitsPerByte()
    >>> bits.update(log(2), 6, num_bytes=24)  # 6 tokens of one bit each
    >>> bits.compute()
    tensor(0.2500, dtype=torch.float64)
    """

    higher_is_better = False

    if TYPE_CHECKING:
        _tally: ByteTally
        num_bytes: Tensor

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.add_state("_tally", ByteTally())

    @checked_first
    def update(self, value: Value, weight: Value | None = None, *, num_bytes: Value) -> Commit:
        """Add a loss in nats. `num_bytes` is the batch's, or with per-token losses it may be each token's."""
        return self._tally.prepare(value, weight, num_bytes)

    @formula()
    def compute(self) -> Tensor:
        return self.sum[0] / (self.num_bytes[0] * log(2))
