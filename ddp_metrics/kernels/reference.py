"""The update in plain torch: right on any device, with no host sync. The other paths must agree with it."""

import struct
from collections.abc import Sequence
from math import inf, nan
from typing import Final, NamedTuple

import torch
from torch import Tensor

from ddp_metrics.inputs import Operand
from ddp_metrics.kernels.devices import widen
from ddp_metrics.kernels.rows import AGE, FADE, KEEP, NANS, PEAK, ROW, SIGN, STEP, STEP_NANS, STEP_PEAK, TOTAL

# The loss of a label out of range is a NaN with this payload, so that `nonfinite="skip"` can tell it from the NaN of
# a diverged model and refuse to hide it. The second pattern is the first one narrowed to float32.
BAD_LABEL_BITS: Final = 0x7FFB_AD00_0000_0000
BAD_LABEL_BITS_32: Final = 0x7FDD_6800


class Mode(NamedTuple):
    skip: bool
    """Whether to leave out NaN and inf."""
    peaks: bool = False
    """Whether any of the rows tracks an extreme."""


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


def extremes(value: Operand, weight: Operand, skip: bool, device: torch.device) -> Tensor:
    """One update's number of NaNs, then its largest other value, and its negated smallest."""
    values, weights = torch.broadcast_tensors(widen(value, device), valid_amounts(widen(weight, device)))
    kept, is_nan = counted(values, weights, skip), values.isnan()
    candidates = torch.where(kept & ~is_nan, torch.stack([values, -values]), -inf).unsqueeze(-1).flatten(1)
    peaks = candidates.amax(1) if values.numel() else values.new_full((2,), -inf)
    return torch.cat([(kept & is_nan).sum().reshape(1).to(peaks.dtype), peaks])


def fold(rows: Tensor, step: Tensor) -> None:
    """Record `step` in ``[rows, ROW]``, and merge it into their totals."""
    keep, age, totals = rows[:, KEEP], rows[:, AGE], rows[:, TOTAL]
    is_idle, owed = step[1] == 0, torch.where(age > 0, rows[:, FADE] * keep, keep)
    decayed = torch.cat([totals[:, :2] * torch.where(is_idle, 1.0, owed)[:, None], totals[:, 2:]], 1)
    totals.copy_(torch.where(keep[:, None] > 0, decayed, 0.0) + step)
    rows[:, STEP].copy_(step)
    rows[:, FADE].copy_(owed)
    age.copy_(torch.where(is_idle, age + 1, 0.0))


def accumulate(tables: Sequence[Tensor], value: Operand, weight: Operand, mode: Mode) -> None:
    rows = torch.stack([table[:ROW] for table in tables])
    fold(rows, reduce(value, weight, mode.skip, rows.device))
    if mode.peaks:
        nans, highest, negated_lowest = extremes(value, weight, mode.skip, rows.device).unbind()
        rows[:, STEP_NANS].copy_(nans)
        rows[:, NANS].add_(nans)
        rows[:, STEP_PEAK].copy_(torch.where(rows[:, SIGN] > 0, highest, negated_lowest))
        rows[:, PEAK].clamp_(min=rows[:, STEP_PEAK])
    for table, row in zip(tables, rows.unbind(), strict=True):
        table[:ROW].copy_(row)
