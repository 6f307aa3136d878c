"""Equally many steps on every rank, from unequal numbers of batches."""

import warnings
from collections.abc import Iterable, Iterator, MutableMapping
from copy import copy
from itertools import count, islice
from typing import Any, Final, Literal, TypeVar

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ddp_metrics.inputs import describe
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.roll_call import RollCall

T = TypeVar("T")

UNKNOWN_LENGTH: Final = -1
_NO_BATCH: Final[Any] = object()


def lockstep(
    batches: Iterable[T], until: Literal["first", "last"] = "last", process_group: Any = None
) -> Iterator[tuple[T, bool]]:
    """Yield ``(batch, is_real)``, equally often on every rank, so that no collective is left waiting.

    A rank that has run out repeats its last batch with ``is_real=False``. Multiply the batch's weight or count by that,
    and skip the update of a metric that takes no weight. Every rank must run the loop, and one that has no batch to
    repeat while another has data is a `SyncError` on all of them.

    If `batches` has a length on every rank, the ranks meet once. Otherwise their hosts meet at each step. It starts no
    collective, waits for no GPU and does not read ahead.

    Args:
        batches: Any iterable. Like an iterator, the result serves one pass over it.
        until: With "last", go on until the last rank has run out. With "first", stop as soon as one has.
        process_group: The ranks to keep in step; by default all.

    >>> from ddp_metrics import MeanLoss
    >>> loss = MeanLoss()
    >>> for (batch_loss, tokens), is_real in lockstep([(1.0, 100), (3.0, 300)]):
    ...     loss.update(batch_loss, tokens * is_real)
    >>> loss.compute().item()
    2.5
    """
    # Not a generator itself, so that bad arguments raise here and not at the first batch.
    checked = checked_until(until)
    return Steps(steps_of(iterator_of(batches), length_of(batches), checked, process_group), process_group)


def checked_until(until: object) -> Literal["first", "last"]:
    if not isinstance(until, str) or until not in ("first", "last"):
        raise ValueError(f'`until` must be "first" or "last", got {describe(until)}.')
    return "first" if until == "first" else "last"


class Steps(Iterator[tuple[T, bool]]):
    """A class, so that `accumulation_windows` can tell that the ranks of `process_group` need no second meeting."""

    def __init__(self, steps: Iterator[tuple[T, bool]], process_group: Any) -> None:
        self._steps, self.process_group = steps, process_group
        self._has_begun = self._has_ended = self._stays_silent = False

    def __iter__(self) -> Iterator[tuple[T, bool]]:
        if self._has_ended and not self._stays_silent:
            warnings.warn(
                "This `lockstep(...)` has been run through already, so this loop is empty. Call `lockstep` again for "
                "each epoch. Under Lightning, return the plain loader and add the callback `Lockstep`.",
                stacklevel=2,
            )
        # A loop that takes it piece by piece, as with `islice`, is meant to end on an empty one.
        self._stays_silent |= self._has_begun or self._has_ended
        return self

    def __next__(self) -> tuple[T, bool]:
        self._has_begun = True
        try:
            return next(self._steps)
        except StopIteration:
            self._has_ended = True
            raise


def iterator_of(batches: Iterable[T]) -> Iterator[T]:
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"`batches` must be an iterable, such as a DataLoader, got {describe(batches)}.")
    return iter(batches)


def length_of(batches: Any) -> int:
    # A stream's length is an estimate. It is often that of all ranks together, and misses each worker's short batch.
    if isinstance(batches.dataset if isinstance(batches, DataLoader) else batches, IterableDataset):
        return UNKNOWN_LENGTH
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return UNKNOWN_LENGTH


def steps_of(batches: Iterator[T], length: int, until: str, group: Any = None) -> Iterator[tuple[T, bool]]:
    roll, until_last = RollCall(f"lockstep(until={until!r})", group), until == "last"
    if roll.is_alone:
        yield from ((batch, True) for batch in batches)
        return
    lengths = roll.answers("at its start", length)
    if UNKNOWN_LENGTH in lengths:
        yield from _by_meeting(batches, until_last, roll)
        return
    roll.leave()
    if until_last:
        _require_a_batch_everywhere(lengths, roll)
    yield from _by_lengths(batches, length, max(lengths) if until_last else min(lengths))


def _by_lengths(batches: Iterator[T], length: int, steps: int) -> Iterator[tuple[T, bool]]:
    taken, spare = 0, _NO_BATCH
    for taken, batch in enumerate(islice(batches, steps), 1):
        if taken > length:
            raise _wrong_length(length, "more")
        if taken == length:
            spare = _apart(batch)
        yield batch, True
    if taken < min(length, steps):
        raise _wrong_length(length, taken)
    # This also lets a loader run to its end, where it stops its workers.
    if length == steps and next(batches, _NO_BATCH) is not _NO_BATCH:
        raise _wrong_length(length, "more")
    for _ in range(steps - taken):
        yield _apart(spare), False


def _by_meeting(batches: Iterator[T], until_last: bool, roll: RollCall) -> Iterator[tuple[T, bool]]:
    is_real, spare = True, _NO_BATCH
    for step in count(1):
        batch = next(batches, _NO_BATCH) if is_real else _NO_BATCH
        is_real = batch is not _NO_BATCH
        have_a_batch = roll.answers(f"at step {step}", int(is_real))
        goes_on = any(have_a_batch) if until_last else all(have_a_batch)
        if not goes_on or (step == 1 and not all(have_a_batch)):
            roll.leave()
            if until_last:
                _require_a_batch_everywhere(have_a_batch, roll)
            return
        if is_real:
            spare = _apart(batch)
        yield (batch, True) if is_real else (_apart(spare), False)


def _apart(batch: Any) -> Any:
    """A shallow copy to repeat later, since a loop may take the batch to pieces, as with ``batch.pop("labels")``."""
    # Copy one level down too, for batches such as `(inputs, labels)`. Going deeper would walk lists of token ids.
    kind = type(batch)
    if kind is dict:
        return {key: _copied(part) for key, part in batch.items()}
    if kind is list or kind is tuple:
        return kind(map(_copied, batch))
    if isinstance(batch, tuple) and hasattr(kind, "_make"):
        return kind._make(map(_copied, batch))
    return _copied(batch)


def _copied(part: Any) -> Any:
    # Most parts are tensors, and asking an abstract class is slow.
    return copy(part) if type(part) is not Tensor and isinstance(part, (list, MutableMapping)) else part


def _require_a_batch_everywhere(numbers: list[int], roll: RollCall) -> None:
    if any(numbers) and not all(numbers):
        raise SyncError(
            f"`lockstep` has no batch to repeat on {roll.who_answered(numbers, 0)}, while other ranks have data. Give "
            "every rank at least one batch, by splitting the data more finely or by using fewer ranks."
        )


def _wrong_length(length: int, found: object) -> ValueError:
    return ValueError(
        f"`len(batches)` is {length} on this rank, but there were {found} batches. Where the length is only an "
        "estimate, use `lockstep(iter(batches))`, which does not ask for it."
    )
