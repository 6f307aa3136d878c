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
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.roll_call import RollCall
from ddp_metrics.training.global_mean import divisor_of_gradients, reciprocal_or_zero
from ddp_metrics.training.lockstep import UNKNOWN_LENGTH, Steps, iterator_of, length_of
from ddp_metrics.training.sharding import has_a_sharded_model


class MicroBatch(NamedTuple):
    """Backpropagate ``summed_loss * scale``, and step the optimizer when `is_last`.

    Args:
        batch: One of the batches that `accumulation_windows` was given.
        scale: A 0-dim float64 tensor, or a tuple of them if `count` returns a tuple.
        is_last: Whether it is the last micro-batch before an optimizer step.

    >>> next(accumulation_windows(["abcd"], 2, len, backward_divides=False))
    MicroBatch(batch='abcd', scale=tensor(0.2500, dtype=torch.float64), is_last=True)
    """

    batch: Any
    scale: Any
    is_last: bool


def accumulation_windows(
    batches: Iterable[Any],
    steps: int,
    count: Callable[[Any], Any],
    *,
    backward_divides: bool,
    process_group: Any = None,
    summed_gradients: bool = False,
) -> Iterator[MicroBatch]:
    """Read `steps` batches ahead, count their targets on all ranks in one collective, and yield each with its scale.

    The last window may be short. At the first window that some rank lacks, every rank raises a `SyncError`: give it
    `lockstep(batches)` where the ranks have unequal numbers of batches. Under FSDP, a window that is merely shorter on
    some ranks is an error too.

    Args:
        batches: Any iterable; it needs no length.
        steps: Micro-batches for each optimizer step.
        count: Gives a batch's number of targets, or a tuple of numbers for a loss with several denominators.
        backward_divides: Whether the framework divides the loss by `steps`, as Accelerate and DeepSpeed do.
        process_group: The ranks that average their gradients; by default all.
        summed_gradients: Whether the ranks' gradients are added up instead, as with a divide factor of 1 in FSDP2.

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
    iterator = iterator_of(batches)
    # The argument is checked now, while the group may come into being only before the first batch.
    divisor_of_gradients(None, summed_gradients)
    if isinstance(batches, Steps) and batches.process_group in (None, process_group):
        windows = _windows((step for step in iterator), steps)
    else:
        windows = _windows_of_all_ranks(iterator, length_of(batches), steps, process_group)
    return _scaled(windows, count, steps if backward_divides else 1, process_group, summed_gradients)


def _windows(batches: Iterator[Any], steps: int) -> Iterator[deque[Any]]:
    while window := deque(islice(batches, steps)):
        yield window


def _windows_of_all_ranks(batches: Iterator[Any], length: int, steps: int, group: Any) -> Iterator[deque[Any]]:
    """The hosts meet before each window that the lengths do not vouch for, and at the end."""
    roll = RollCall("accumulation_windows()", group)
    lengths = roll.answers("at its start", length)
    vouched_for = 0 if UNKNOWN_LENGTH in lengths else (min(lengths) + (steps - 1) * (len(set(lengths)) == 1)) // steps
    number = 1
    for window in _windows(batches, steps):
        if number > vouched_for:
            _require_alike(roll, number, len(window))
        yield window
        number += 1
    _require_alike(roll, number, 0)


def _require_alike(roll: RollCall, number: int, size: int) -> None:
    sizes = roll.answers(f"at window {number}", size)
    if min(sizes) == max(sizes) > 0:
        return
    # Under DDP with `no_sync()`, only a window's last micro-batch holds a collective.
    if min(sizes) > 0 and not any(roll.answers(f"at the uneven window {number}", int(has_a_sharded_model()))):
        return
    roll.leave()
    if any(sizes):
        found = f"only {min(sizes)} of {max(sizes)} batches" if min(sizes) else "no batch"
        raise SyncError(
            f"`accumulation_windows` found {found} for window {number} on {roll.who_answered(sizes, min(sizes))}, "
            "while other ranks have more. Give it `ddp_metrics.lockstep(batches)`, which yields `(batch, is_real)` "
            "equally often on every rank, and multiply each batch's count and loss by `is_real`."
        )


def _scaled(
    windows: Iterator[deque[Any]], count: Callable[[Any], Any], divisor: int, group: Any, summed_gradients: bool
) -> Iterator[MicroBatch]:
    for window in windows:
        counts = [count(batch) for batch in window]
        lengths = {len(batch_count) if isinstance(batch_count, tuple) else None for batch_count in counts}
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError("`count` must return one number for every batch, or tuples that all have one length.")
        has_terms = None not in lengths
        terms = [total_count(term) for term in zip(*counts, strict=True)] if has_terms else [total_count(counts)]
        device = leading_device(terms)
        totals = sum_over_ranks(torch.stack([widen(term, device) for term in terms]), group, "accumulation_windows()")
        scales = (reciprocal_or_zero(totals) * (divisor_of_gradients(group, summed_gradients) * divisor)).unbind()
        while window:
            yield MicroBatch(window.popleft(), scales if has_terms else scales[0], not window)


def require_count_function(count: object) -> None:
    if not callable(count):
        raise TypeError(f"`count` must be a function from a batch to its number of targets, got {describe(count)}.")


def total_count(counts: Sequence[object]) -> Tensor:
    """The sum of what a user's `count` returned, with no host sync. A bad number in a tensor makes it NaN."""
    amounts = [amount(count, "count(batch)") for count in counts]
    device = leading_device(amounts)
    return torch.stack([reference.valid_amounts(widen(checked, device)).sum() for checked in amounts]).sum()
