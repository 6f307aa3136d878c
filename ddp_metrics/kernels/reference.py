"""The update in plain torch: right on any device, with no host sync. The other paths must agree with it."""

import struct
from collections.abc import Sequence
from enum import IntEnum
from math import inf, nan
from typing import Final, NamedTuple

import torch
from torch import Tensor

from ddp_metrics.inputs import Operand
from ddp_metrics.kernels.buckets import bucket_of
from ddp_metrics.kernels.devices import widen
from ddp_metrics.kernels.rows import (
    AGE,
    BYTES,
    FADE,
    HISTOGRAM,
    KEEP,
    NANS,
    PEAK,
    ROW,
    SIGN,
    STEP,
    STEP_BYTES,
    STEP_HISTOGRAM,
    STEP_NANS,
    STEP_PEAK,
    TOTAL,
)

# The loss of a label out of range is a NaN with this payload, so that `nonfinite="skip"` can tell it from the NaN of
# a diverged model and refuse to hide it. The second pattern is the first one narrowed to float32.
BAD_LABEL_BITS: Final = 0x7FFB_AD00_0000_0000
BAD_LABEL_BITS_32: Final = 0x7FDD_6800


class Mode(NamedTuple):
    skip: bool
    """Whether to leave out NaN and inf."""
    peaks: bool = False
    """Whether any of the rows tracks an extreme."""
    extra: str = ""
    """What else an update of one table does, if anything.

    - "bytes" adds up the third operand, the bytes of text, as `ByteRule` says;
    - "histogram" adds each weight to the bucket of its value;
    - "hits" takes each value as 1 if it is below the third operand, and else as 0.
    """


class ByteRule(IntEnum):
    """How the bytes of an update are counted."""

    OF_BATCH = 0
    """One number, which is left out if nothing of the batch counted."""
    UNWEIGHTED = 1
    """One for each element. Beside one mean loss the weights are counts of tokens, all of which the bytes cover."""
    WEIGHTED = 2


def byte_rule(value: Operand, num_bytes: Operand) -> ByteRule:
    if isinstance(num_bytes, float) or not num_bytes.ndim:
        return ByteRule.OF_BATCH
    return ByteRule.UNWEIGHTED if isinstance(value, float) or value.numel() == 1 else ByteRule.WEIGHTED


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


def hits(value: Operand, limit: Operand, device: torch.device) -> Tensor:
    values = widen(value, device)
    # A NaN is passed on with its bits, which tell a bad label from a diverged model.
    return torch.where(values.isnan(), values, values < widen(limit, device))


def bytes_of_elements(
    value: Operand, weight: Operand, num_bytes: Operand, skip: bool, rule: ByteRule, device: torch.device
) -> Tensor:
    values, weights = widen(value, device), valid_amounts(widen(weight, device))
    sizes = valid_amounts(widen(num_bytes, device))
    kept = counted(values, weights, skip) | ((weights > 0) & sizes.isnan())
    return torch.where(kept, sizes * weights if rule is ByteRule.WEIGHTED else sizes, 0.0).sum()


def bytes_of_batch(num_bytes: Operand, count: Tensor) -> Tensor:
    size = valid_amounts(widen(num_bytes, count.device))
    return torch.where((count > 0) | size.isnan(), size, 0.0)


def add_to_histogram(histogram: Tensor, value: Operand, weight: Operand, skip: bool) -> None:
    values, weights = widen(value, histogram.device), widen(weight, histogram.device)
    # A bad weight makes the count NaN, so the histogram can leave it out.
    if isinstance(weight, Tensor) and weight.dtype is not torch.bool:
        weights = valid_amounts(weights).nan_to_num_(0.0)
    if skip:
        weights = torch.where(counted(values, weights, skip), weights, 0.0)
    buckets, weights = torch.broadcast_tensors(bucket_of(values), weights)
    histogram.scatter_add_(0, buckets.reshape(-1), weights.reshape(-1))


def shift_window(window: Tensor) -> None:
    """Put the row's totals at the front of the window that follows the row, and drop the oldest."""
    window[ROW:].copy_(window[TOTAL.start : -3].clone())


def fold(rows: Tensor, step: Tensor) -> None:
    """Record `step` in ``[rows, ROW]``, and merge it into their totals."""
    keep, age, totals = rows[:, KEEP], rows[:, AGE], rows[:, TOTAL]
    is_idle, owed = step[1] == 0, torch.where(age > 0, rows[:, FADE] * keep, keep)
    decayed = torch.cat([totals[:, :2] * torch.where(is_idle, 1.0, owed)[:, None], totals[:, 2:]], 1)
    totals.copy_(torch.where(keep[:, None] > 0, decayed, 0.0) + step)
    rows[:, STEP].copy_(step)
    rows[:, FADE].copy_(owed)
    age.copy_(torch.where(is_idle, age + 1, 0.0))


def accumulate(tables: Sequence[Tensor], value: Operand, weight: Operand, mode: Mode, third: Operand = 0.0) -> None:
    rows = torch.stack([table[:ROW] for table in tables])
    if mode.extra == "hits":
        value = hits(value, third, rows.device)
    step = reduce(value, weight, mode.skip, rows.device)
    fold(rows, step)
    if mode.peaks:
        nans, highest, negated_lowest = extremes(value, weight, mode.skip, rows.device).unbind()
        rows[:, STEP_NANS].copy_(nans)
        rows[:, NANS].add_(nans)
        rows[:, STEP_PEAK].copy_(torch.where(rows[:, SIGN] > 0, highest, negated_lowest))
        rows[:, PEAK].clamp_(min=rows[:, STEP_PEAK])
    if mode.extra == "bytes":
        if (rule := byte_rule(value, third)) is ByteRule.OF_BATCH:
            added = bytes_of_batch(third, step[1])
        else:
            added = bytes_of_elements(value, weight, third, mode.skip, rule, rows.device)
        tables[0][BYTES].add_(tables[0][STEP_BYTES].copy_(added))
    elif mode.extra == "histogram":
        add_to_histogram(tables[0][STEP_HISTOGRAM].zero_(), value, weight, mode.skip)
        tables[0][HISTOGRAM].add_(tables[0][STEP_HISTOGRAM])
    for table, row in zip(tables, rows.unbind(), strict=True):
        table[:ROW].copy_(row)
