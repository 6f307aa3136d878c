"""Sums of deviations from a center near the mean. Unlike plain squares, they do not cancel when the mean is large.

A row of moments is a tally's sum, count and nonfinite, and then `OF_ELEMENTS` or `OF_ROWS`. The center is a rounded
mean, and the residual makes up for that rounding. So two rows merge with an error in proportion to the spread alone.
"""

from collections.abc import Sequence
from math import isfinite
from typing import Final, TypeVar

import torch
from torch import Tensor

from ddp_metrics.inputs import Operand
from ddp_metrics.kernels import cpu, reference
from ddp_metrics.kernels.devices import CPU, widen

# With the weights w and the deviations e from the center, the last two are the sums of w * e and of w * e * e.
OF_ELEMENTS: Final = ("center", "residual", "squares")
# With each row's sum d of w * e and its count c, the last five are the sums of d, d * d, d * c, c * c and c > 0.
OF_ROWS: Final = (*OF_ELEMENTS, "cross", "count_squares", "rows")
CENTER: Final = 3

Number = TypeVar("Number", float, Tensor)


def recentered(moments: Sequence[Number], center: Number) -> list[Number]:
    """The same data, measured from another center."""
    total, count, nonfinite, old_center, residual, squares, *of_rows = moments
    cross, count_squares = of_rows[:2] or (residual, count)
    shift = old_center - center
    new_cross = cross + shift * count_squares
    squares = squares + shift * (cross + new_cross)
    if of_rows:
        return [total, count, nonfinite, center, residual + shift * count, squares, new_cross, *of_rows[1:]]
    return [total, count, nonfinite, center, new_cross, squares]


def center_of(total: Tensor, count: Tensor) -> Tensor:
    return torch.where(count > 0, total / count, 0.0)


def merged(moments: Tensor) -> Tensor:
    """``[parts, ..., fields]`` as one part."""
    center = center_of(*moments[..., :2].sum(0).unbind(-1))
    joint = torch.stack(recentered(moments.unbind(-1), center.expand(moments.shape[:-1])), -1).sum(0)
    joint[..., CENTER].copy_(center)
    return joint


def merge_into(table: Tensor, ids: Tensor, moments: Tensor) -> None:
    """Merge each of `moments` into the row of `table` that its id names. It touches no other row."""
    before = table[ids]
    # Unlike `index_add_`, this adds in a fixed order on a GPU.
    table.index_put_((ids,), moments, accumulate=True)
    center = center_of(*table[ids][:, :2].unbind(1))
    # An id that is repeated writes the same row each time.
    table.index_put_((ids,), torch.stack(recentered(before.unbind(1), center), 1))
    added = torch.stack(recentered(moments.unbind(1), center), 1)
    added[:, CENTER].zero_()
    table.index_put_((ids,), added, accumulate=True)


def of_elements(value: Operand, weight: Operand, skip: bool, device: torch.device, shape: Sequence[int] = ()) -> Tensor:
    """``[parts, 6]``. The parts have `shape`, which spreads over the input as a weight does."""
    values = widen(value, device)
    terms = reference.terms(values, weight, skip, device)
    shape = shape or [1] * (terms.ndim - 1)
    totals, weights = terms.sum_to_size(3, *shape), terms[1]
    center = center_of(totals[0], totals[1])
    deviations = torch.where(weights != 0, values - center, 0.0)
    weighted = weights * deviations
    sums = torch.stack([weighted, weighted * deviations]).sum_to_size(2, *shape)
    return torch.cat([totals, center[None], sums]).reshape(6, center.numel()).T


def of_rows(value: Operand, weight: Operand, skip: bool, device: torch.device) -> Tensor:
    """``[1, 9]``. The rows lie along the first dimension of `value`, so one number is one row whatever its weights."""
    values = widen(value, device)
    terms = reference.terms(values, weight, skip, device)
    totals, weights = terms.unsqueeze(-1).flatten(1).sum(1), terms[1]
    center = center_of(totals[0], totals[1])
    by_element = torch.stack([torch.where(weights != 0, weights * (values - center), 0.0), weights])
    by_row = (by_element[:, None] if values.numel() == 1 else by_element).unsqueeze(-1).flatten(2).sum(2)
    residuals, counts = by_row.unbind()
    sums = torch.stack([residuals, residuals * residuals, residuals * counts, counts * counts, counts.sign()]).sum(1)
    return torch.cat([totals, center[None], sums])[None]


def on_host(value: Operand, weight: Operand, skip: bool, by_row: bool) -> list[float]:
    """`of_rows` or `of_elements` on the CPU. It assumes healthy input, and hands anything else to those two."""
    total, count, nonfinite = cpu.reduce(value, weight, skip)
    if count > 0 and not nonfinite:
        if isinstance(value, float) or value.numel() == 1:
            center = value if isinstance(value, float) else float(value.item())
            sums = [0.0, 0.0, 0.0, count * count, 1.0] if by_row else [0.0, 0.0]
        else:
            center = total / count
            sums = _sums_about(center, value, weight, by_row)
        if isfinite(total + sum(sums)):
            return [total, count, nonfinite, center, *sums]
    return (of_rows if by_row else of_elements)(value, weight, skip, CPU)[0].tolist()


def _sums_about(center: float, value: Tensor, weight: Operand, by_row: bool) -> list[float]:
    deviations = value.detach().to(torch.float64, copy=True).sub_(center)
    # `weighted` allows a number as the weight of many values only if it is 1.
    weights = None if isinstance(weight, float) else widen(weight, CPU).expand(value.shape)
    if not by_row:
        weighted = deviations if weights is None else deviations * weights
        return [weighted.sum().item(), torch.dot(weighted.reshape(-1), deviations.reshape(-1)).item()]
    residuals = (deviations if weights is None else deviations.mul_(weights)).reshape(len(value), -1).sum(1)
    counts = torch.full_like(residuals, value[0].numel()) if weights is None else weights.reshape(len(value), -1).sum(1)
    sums = [residuals.sum(), residuals @ residuals, residuals @ counts, counts @ counts, counts.count_nonzero()]
    return [float(each) for each in sums]


def merged_on_host(first: Sequence[float], second: Sequence[float]) -> list[float]:
    count = first[1] + second[1]
    center = (first[0] + second[0]) / count if count > 0 else 0.0
    joint = [one + other for one, other in zip(recentered(first, center), recentered(second, center), strict=True)]
    joint[CENTER] = center
    return joint
