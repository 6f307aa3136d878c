"""Gradient accumulation that weighs every target alike, whatever its rank and micro-batch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddp_metrics.inputs import amount, describe, whole_number
from ddp_metrics.kernels import reference
from ddp_metrics.kernels.devices import leading_device, widen
from ddp_metrics.sync.collectives import sum_over_ranks
from ddp_metrics.sync.groups import rank_and_size
from ddp_metrics.training.global_mean import reciprocal_or_zero


class MicroBatch(NamedTuple):
    """Backpropagate ``summed_loss * scale``, and step the optimizer when `is_last`."""

    batch: Any
    scale: Any
    """A 0-dim float64 tensor, or a tuple of them if `count` returns a tuple."""
    is_last: bool


def accumulation_windows(
    batches: Iterable[Any],
    steps: int,
    count: Callable[[Any], Any],
    *,
    backward_divides: bool,
    process_group: Any = None,
) -> Iterator[MicroBatch]:
    """Read `steps` batches ahead, count their targets on all ranks in one collective, and yield each with its scale.

    The last window may be short. Every rank must have the same number of windows.

    Args:
        batches: Any iterable; it needs no length.
        steps: Micro-batches for each optimizer step.
        count: Gives a batch's number of targets, or a tuple of numbers for a loss with several denominators.
        backward_divides: Whether the framework divides the loss by `steps`, as Accelerate and DeepSpeed do.
        process_group: The ranks that average their gradients; by default all.

    >>> for batch, scale, is_last in accumulation_windows(["a", "bbb", "cc"], 2, len, backward_divides=False):
    ...     print(batch, scale.item(), is_last)
    a 0.25 False
    bbb 0.25 True
    cc 0.5 True
    """
    steps = whole_number(steps, "steps", least=1)
    require_count_function(count)
    if not isinstance(backward_divides, bool):
        raise TypeError(f"`backward_divides` must be True or False, got {describe(backward_divides)}.")
    # Not a generator itself, so that bad arguments raise here and not at the first batch.
    return _windows(iter(batches), steps, count, steps if backward_divides else 1, process_group)


def _windows(
    batches: Iterator[Any], steps: int, count: Callable[[Any], Any], divisor: int, group: Any
) -> Iterator[MicroBatch]:
    while window := deque(islice(batches, steps)):
        counts = [count(batch) for batch in window]
        lengths = {len(each) if isinstance(each, tuple) else None for each in counts}
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError("`count` must return one number for every batch, or tuples that all have one length.")
        has_terms = None not in lengths
        terms = [total_count(term) for term in zip(*counts, strict=True)] if has_terms else [total_count(counts)]
        device = leading_device(terms)
        totals = sum_over_ranks(torch.stack([widen(term, device) for term in terms]), group)
        scales = (reciprocal_or_zero(totals) * (rank_and_size(group)[1] * divisor)).unbind()
        while window:
            yield MicroBatch(window.popleft(), scales if has_terms else scales[0], not window)


def require_count_function(count: object) -> None:
    if not callable(count):
        raise TypeError(f"`count` must be a function from a batch to its number of targets, got {describe(count)}.")


def total_count(counts: Sequence[object]) -> Tensor:
    """The sum of what a user's `count` returned, with no host sync. A bad number in a tensor makes it NaN."""
    amounts = [amount(each, "count(batch)") for each in counts]
    device = leading_device(amounts)
    return torch.stack([reference.valid_amounts(widen(each, device)).sum() for each in amounts]).sum()
