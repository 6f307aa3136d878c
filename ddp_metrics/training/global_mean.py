"""A loss whose value and gradients are those of the mean over all ranks."""

from typing import Any, Final

import torch
from torch import Tensor

from ddp_metrics.inputs import Operand, Value, describe, weighted
from ddp_metrics.kernels import reference
from ddp_metrics.kernels.devices import leading_device, transfer, widen, widest_dtype
from ddp_metrics.sync.collectives import sum_over_ranks
from ddp_metrics.sync.groups import rank_and_size


class _Usage:
    """What the Lightning callbacks and `global_mean` tell each other."""

    has_corrected_a_loss = False
    """So that GlobalMeanGradients does not correct it twice. Compilation would hide a mark on the autograd graph."""
    is_in_a_repeat = False
    """Whether the running batch is only there to keep the ranks in step."""


USAGE: Final = _Usage()


def global_mean(
    value: Value, weight: Value | None = None, *, process_group: Any = None, summed_gradients: bool = False
) -> Tensor:
    """The weighted mean over all ranks, as a loss: once DDP or FSDP has averaged its gradients, they are that mean's.

    Every rank must call it equally often; see `lockstep`. It takes one collective, and is 0 if no rank has weight. The
    result is float32, or float64 for a float64 `value`. Weight 0 sends a zero gradient into `value`, but cannot undo a
    0/0 further back.

    Args:
        value: This rank's losses, or their mean.
        weight: A mask or weights for the losses, or the count that the mean was taken over. Left out, each weighs 1.
        process_group: The ranks that average their gradients; by default all.
        summed_gradients: Whether the ranks' gradients are added up instead, as with a divide factor of 1 in FSDP2.

    >>> losses = torch.tensor([1.0, 3.0, float("nan")], requires_grad=True)
    >>> loss = global_mean(losses, torch.tensor([True, True, False]))
    >>> loss.backward()
    >>> loss.item(), losses.grad.tolist()
    (2.0, [0.5, 0.5, 0.0])
    """
    operands, ranks = weighted(value, weight), divisor_of_gradients(process_group, summed_gradients)
    device = leading_device(operands)
    values, weights = torch.broadcast_tensors(*(_widen_in_graph(operand, device) for operand in operands))
    weights = torch.zeros_like(weights) if USAGE.is_in_a_repeat else reference.valid_amounts(weights)
    local_sum, local_count = (torch.where(weights > 0, values, 0.0) * weights).sum(), weights.sum()

    totals = sum_over_ranks(torch.stack([local_sum, local_count]), process_group, "global_mean()")
    total, count = widen(totals, device).unbind()
    share = reciprocal_or_zero(count)
    mean = torch.where(count == 0, 0.0, total / count)
    # This rank's term in the derivative of total / count, times the number of ranks that will be averaged over.
    surrogate = (local_sum - mean * local_count) * share * ranks
    if surrogate.requires_grad:
        USAGE.has_corrected_a_loss = True
    is_double = isinstance(operands[0], Tensor) and operands[0].dtype is torch.float64
    loss: Tensor = _WithGradientOf.apply(mean, surrogate)  # type: ignore[no-untyped-call]
    return loss if is_double else loss.float()


def divisor_of_gradients(group: Any, summed_gradients: object) -> int:
    """What the framework will divide the sum of the ranks' gradients by."""
    if not isinstance(summed_gradients, bool):
        raise TypeError(f"`summed_gradients` must be True or False, got {describe(summed_gradients)}.")
    return 1 if summed_gradients else rank_and_size(group)[1]


def reciprocal_or_zero(count: Tensor) -> Tensor:
    """What each of `count` targets weighs. The NaN of a bad count stays."""
    return torch.where(count == 0, 0.0, 1 / count)


def _widen_in_graph(given: Operand, device: torch.device) -> Tensor:
    if isinstance(given, Tensor) and given.requires_grad:
        return transfer(given, device).to(widest_dtype(device))
    return widen(given, device)


class _WithGradientOf(torch.autograd.Function):
    """``value + (surrogate - surrogate.detach())``, except that an infinite loss stays infinite."""

    @staticmethod
    def forward(context: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
