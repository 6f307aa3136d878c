"""The update on the CPU, where reading a number costs no sync and Python floats beat tensors."""

from math import inf, isfinite
from typing import Any

import torch
from torch import Tensor

from ddp_metrics.kernels import reference
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.kernels.inputs import Operand
from ddp_metrics.kernels.table import KEEP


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


def healthy_scalars(value: object, weight: object) -> tuple[float, float] | None:
    """The sum and count of the commonest update, straight from the user's arguments. None for any other."""
    number: Any = value.item() if type(value) is Tensor and value.is_cpu and value.numel() == 1 else value
    count: Any = weight.item() if type(weight) is Tensor and weight.is_cpu and weight.numel() == 1 else weight
    if count is None:
        count = 1
    if type(number) is float and type(count) in (int, float) and count >= 0 and isfinite(total := number * count):
        return total, count
    return None


def _doubles(tensor: Tensor) -> Tensor:
    # torch converts bytes twice as fast as bools.
    return (tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor.detach()).double()


def fold(cells: "memoryview[float]", total: float, count: float, nonfinite: float) -> None:
    """`reference.fold` for the row at which `cells` start."""
    cells[0], cells[1], cells[2] = total, count, nonfinite
    if keep := cells[KEEP]:
        cells[3] = cells[3] * keep + total
        cells[4] = cells[4] * keep + count
        cells[5] += nonfinite
    else:
        cells[3], cells[4], cells[5] = total, count, nonfinite
