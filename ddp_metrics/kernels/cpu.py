"""The update on the CPU, where reading a number costs no sync and Python floats beat tensors."""

from collections.abc import Sequence
from math import inf, isfinite

import torch
from torch import Tensor

from ddp_metrics.inputs import Operand
from ddp_metrics.kernels import reference
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.kernels.reference import Mode
from ddp_metrics.kernels.rows import AGE, FADE, KEEP, NANS, PEAK, SIGN, STEP, STEP_NANS, STEP_PEAK, TOTAL

STEP_SUM, STEP_COUNT, STEP_NONFINITE = range(STEP.start, STEP.stop)
SUM, COUNT, NONFINITE = range(TOTAL.start, TOTAL.stop)


def takes(value: Operand, weight: Operand) -> bool:
    """False for a tensor subclass, whose memory may not hold its value."""
    return type(value) in (float, Tensor) and type(weight) in (float, Tensor)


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


def accumulate(rows: Sequence["memoryview[float]"], value: Operand, weight: Operand, mode: Mode) -> None:
    step = reduce(value, weight, mode.skip)
    extremes = reference.extremes(value, weight, mode.skip, CPU).tolist() if mode.peaks else None
    for cells in rows:
        fold(cells, *step)
        if extremes is not None:
            fold_extremes(cells, *extremes)
