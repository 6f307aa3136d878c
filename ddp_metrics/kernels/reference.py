"""The update in plain torch: right on any device, with no host sync. The other paths must agree with it."""

import struct
from collections.abc import Sequence
from math import inf, nan
from typing import Final

import torch
from torch import Tensor

from ddp_metrics.kernels.devices import widen
from ddp_metrics.kernels.inputs import Operand
from ddp_metrics.kernels.table import KEEP, STEP, TOTAL

# The loss of a label out of range is a NaN with this payload, so that `nonfinite="skip"` can tell it from the NaN of
# a diverged model and refuse to hide it. The second pattern is the first one narrowed to float32.
BAD_LABEL_BITS: Final = 0x7FFB_AD00_0000_0000
BAD_LABEL_BITS_32: Final = 0x7FDD_6800


def float_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)


def bad_label_pattern(dtype: torch.dtype) -> tuple[torch.dtype, int]:
    return (torch.int64, BAD_LABEL_BITS) if dtype is torch.float64 else (torch.int32, BAD_LABEL_BITS_32)


def valid_amounts(amounts: Tensor) -> Tensor:
    """The same weights, with NaN for each that is negative or not finite."""
    return torch.where((amounts >= 0) & (amounts < inf), amounts, nan)


def counted(value: Tensor, weight: Tensor, skip: bool) -> Tensor:
    """Which elements take part in the sum and the count."""
    present = weight > 0
    if not skip:
        return present
    integers, bits = bad_label_pattern(value.dtype)
    return present & (value.isfinite() | (value.view(integers) == bits))


def terms(value: Operand, weight: Operand, skip: bool, device: torch.device) -> Tensor:
    """What each element adds to sum, count and nonfinite, as ``[3, *shape]``."""
    values, weights = torch.broadcast_tensors(widen(value, device), valid_amounts(widen(weight, device)))
    # Select, never multiply: 0 * NaN is NaN. A bad weight is kept, and its NaN spreads to the result.
    kept = counted(values, weights, skip) | weights.isnan()
    nonfinite = (weights > 0) & ~values.isfinite()
    return torch.stack(
        [torch.where(kept, values * weights, 0.0), torch.where(kept, weights, 0.0), nonfinite.to(values.dtype)]
    )


def reduce(value: Operand, weight: Operand, skip: bool, device: torch.device) -> Tensor:
    """One update's ``[sum, count, nonfinite]``."""
    return terms(value, weight, skip, device).unsqueeze(-1).flatten(1).sum(1)


def fold(rows: Tensor, step: Tensor) -> None:
    """Record `step` in table rows, and merge it into their totals."""
    keep, totals = rows[..., KEEP : KEEP + 1], rows[..., TOTAL]
    decayed = torch.cat([totals[..., :2] * keep, totals[..., 2:]], -1)
    totals.copy_(torch.where(keep > 0, decayed, 0.0) + step)
    rows[..., STEP].copy_(step)


def accumulate(tables: Sequence[Tensor], value: Operand, weight: Operand, skip: bool) -> None:
    step = reduce(value, weight, skip, tables[0].device)
    for table in tables:
        fold(table[0], step)
