"""The update on the CPU, where reading a number costs no sync and Python floats beat tensors."""

from collections.abc import Sequence
from math import inf, isfinite

import numpy as np
import torch
from torch import Tensor

from ddp_metrics.inputs import Operand
from ddp_metrics.kernels import reference
from ddp_metrics.kernels.buckets import BUCKETS
from ddp_metrics.kernels.devices import CPU, widen
from ddp_metrics.kernels.reference import ByteRule, Mode
from ddp_metrics.kernels.rows import (
    AGE,
    BYTES,
    FADE,
    HISTOGRAM,
    KEEP,
    NANS,
    PEAK,
    SIGN,
    STEP,
    STEP_BYTES,
    STEP_HISTOGRAM,
    STEP_NANS,
    STEP_PEAK,
    TOTAL,
)
from ddp_metrics.kernels.strides import blocks

STEP_SUM, STEP_COUNT, STEP_NONFINITE = range(STEP.start, STEP.stop)
SUM, COUNT, NONFINITE = range(TOTAL.start, TOTAL.stop)


def takes(*operands: Operand) -> bool:
    """False for a tensor on another device, and for a tensor subclass, whose memory may not hold its value."""
    # This is a loop, because a generator would add a twentieth to the time of an update.
    for operand in operands:
        if type(operand) is not float and (type(operand) is not Tensor or not operand.is_cpu):
            return False
    return True


def reduce(value: Operand, weight: Operand, skip: bool) -> tuple[float, float, float]:
    """One update's sum, count and nonfinite.

    It first assumes healthy input. Anything else shows in the outcome, and goes to the reference.
    """
    number = value if isinstance(value, float) else value.item() if value.numel() == 1 else None
    if isinstance(weight, float):
        count = weight
    elif weight.numel() == 1:
        count = weight.item()
    else:
        weights = _doubles(weight)
        count = weights.sum().item()
        if weight.dtype is not torch.bool and weight.numel() and weights.min().item() < 0:
            count = -1.0

    if 0 <= count < inf:
        if number is not None:
            total = number * count
        else:
            assert isinstance(value, Tensor)
            if isinstance(weight, float) or weight.numel() == 1:
                total, count = _doubles(value).sum().item() * count, count * value.numel()
            elif weight.shape == value.shape:
                total = torch.dot(_doubles(value).reshape(-1), weights.reshape(-1)).item()
            else:
                total, count = (
                    (_doubles(value) * weights).sum().item(),
                    count * (value.numel() // max(weight.numel(), 1)),
                )
        if isfinite(total):
            return total, count, 0.0
    total, count, nonfinite = reference.reduce(value, weight, skip, CPU).tolist()
    return total, count, nonfinite


def _doubles(tensor: Tensor) -> Tensor:
    # torch converts bytes twice as fast as bools.
    return (tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor.detach()).double()


def fold(cells: "memoryview[float]", total: float, count: float, nonfinite: float) -> None:
    """`reference.fold` for the row at which `cells` start."""
    cells[STEP_SUM], cells[STEP_COUNT], cells[STEP_NONFINITE] = total, count, nonfinite
    if not (keep := cells[KEEP]):
        cells[SUM], cells[COUNT], cells[NONFINITE] = total, count, nonfinite
        return
    owed = cells[FADE] * keep if cells[AGE] else keep
    if count == 0:
        cells[FADE] = owed
        cells[AGE] += 1
    else:
        cells[SUM] = cells[SUM] * owed + total
        cells[COUNT] = cells[COUNT] * owed + count
        cells[AGE] = 0.0
    cells[NONFINITE] += nonfinite


def fold_extremes(cells: "memoryview[float]", nans: float, highest: float, negated_lowest: float) -> None:
    cells[STEP_NANS] = nans
    cells[NANS] += nans
    cells[STEP_PEAK] = peak = highest if cells[SIGN] > 0 else negated_lowest
    if peak > cells[PEAK]:
        cells[PEAK] = peak


def accumulate(
    rows: Sequence["memoryview[float]"], value: Operand, weight: Operand, mode: Mode, third: Operand = 0.0
) -> None:
    """`reference.accumulate`. It reads a large input in blocks, so that it needs little memory beside the input."""
    total = count = nonfinite = nans = num_bytes = 0.0
    highest = negated_lowest = -inf
    rule = reference.byte_rule(value, third) if mode.extra == "bytes" else None
    histogram = torch.zeros(BUCKETS, dtype=torch.float64, device=CPU) if mode.extra == "histogram" else None
    for values, weights, thirds in blocks(value, weight, third):
        if mode.extra == "hits":
            values = reference.hits(values, thirds, CPU)
        sums = reduce(values, weights, mode.skip)
        total, count, nonfinite = total + sums[0], count + sums[1], nonfinite + sums[2]
        if mode.peaks:
            found = reference.extremes(values, weights, mode.skip, CPU).tolist()
            nans, highest, negated_lowest = nans + found[0], max(highest, found[1]), max(negated_lowest, found[2])
        if histogram is not None:
            reference.add_to_histogram(histogram, values, weights, mode.skip)
        elif rule is not None and rule is not ByteRule.OF_BATCH:
            num_bytes += reference.bytes_of_elements(values, weights, thirds, mode.skip, rule, CPU).item()

    for cells in rows:
        fold(cells, total, count, nonfinite)
        if mode.peaks:
            fold_extremes(cells, nans, highest, negated_lowest)
    if histogram is not None:
        table = np.asarray(rows[0])
        table[STEP_HISTOGRAM] = histogram.numpy()
        table[HISTOGRAM] += table[STEP_HISTOGRAM]
    elif rule is not None:
        if rule is ByteRule.OF_BATCH:
            num_bytes = reference.bytes_of_batch(third, widen(count, CPU)).item()
        rows[0][STEP_BYTES] = num_bytes
        rows[0][BYTES] += num_bytes
