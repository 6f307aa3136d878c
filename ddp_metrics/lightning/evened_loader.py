"""Makes the loader that Lightning combines a loop's loaders into give every rank equally many batches."""

from collections import deque
from collections.abc import Iterator
from functools import cache
from itertools import islice
from operator import itemgetter
from typing import Any, Literal

from torch.utils.data import IterableDataset

from ddp_metrics.sync.roll_call import RollCall
from ddp_metrics.training.loaders import note_filled_pass
from ddp_metrics.training.lockstep import UNKNOWN_LENGTH, steps_of

Step = tuple[Any, int, int]
"""As Lightning has it: a batch, its place in its loader, and that loader's index."""


class Evened:
    """A mixin that goes before Lightning's `CombinedLoader` among the bases."""

    flattened: list[Any]
    until: Literal["first", "last"] | None
    """None for an evaluation, which goes through its loaders one after another, each to its last batch."""
    is_resumed: bool
    """Whether the next pass goes on where a loader's saved state left off, and so is shorter than its length."""
    are_real: deque[bool]
    """For the latest batches, the newest last. Lightning may have read one ahead."""
    _length: int
    _steps: Iterator[tuple[Step, bool]]

    def __iter__(self) -> Iterator[Step]:
        stock: Any = super()
        stock.__iter__()
        own_steps, self._length = iter(stock.__next__, None), UNKNOWN_LENGTH
        if self.until is None:
            self._steps = self._loader_by_loader(own_steps)
            return self
        try:
            own_length = stock.__len__()
        except (TypeError, NotImplementedError):
            own_length = UNKNOWN_LENGTH
        lengths = RollCall("Lockstep", None).answers("before an epoch", own_length)
        if UNKNOWN_LENGTH not in lengths:
            self._length = max(lengths) if self.until == "last" else min(lengths)
        # Lightning stops at a length, even one that is only a stream's estimate or `limit_train_batches`.
        is_sure = not self.is_resumed and all(map(_has_a_true_length, self.flattened))
        batches = map(itemgetter(0), islice(own_steps, None if own_length == UNKNOWN_LENGTH else own_length))
        steps = enumerate(steps_of(batches, own_length if is_sure else UNKNOWN_LENGTH, self.until))
        self._steps, self.is_resumed = (((batch, place, 0), is_real) for place, (batch, is_real) in steps), False
        return self

    def _loader_by_loader(self, own_steps: Iterator[Step]) -> Iterator[tuple[Step, bool]]:
        upcoming = next(own_steps, None)

        def batches_of(index: int) -> Iterator[Any]:
            nonlocal upcoming
            while upcoming is not None and upcoming[2] == index:
                batch, upcoming = upcoming[0], next(own_steps, None)
                yield batch

        for index, loader in enumerate(self.flattened):
            real = 0
            for place, (batch, is_real) in enumerate(steps_of(batches_of(index), UNKNOWN_LENGTH, "last")):
                real += is_real
                note_filled_pass(loader, real, place + 1)
                yield (batch, place, index), is_real

    def __next__(self) -> Step:
        step, is_real = next(self._steps)
        self.are_real.append(is_real)
        return step

    def __len__(self) -> int:
        if self._length == UNKNOWN_LENGTH:
            raise TypeError("Some rank's loader has no length.")
        return self._length


def _has_a_true_length(loader: Any) -> bool:
    return hasattr(loader, "__len__") and not isinstance(getattr(loader, "dataset", loader), IterableDataset)


@cache
def _evened_class(stock: type) -> type:
    return type(stock.__name__, (Evened, stock), {})


def even_out(combined: Any, until: Literal["first", "last"] | None, *, is_resumed: bool = False) -> None:
    if not isinstance(combined, Evened):
        combined.__class__ = _evened_class(type(combined))
    combined.until, combined.is_resumed, combined.are_real = until, is_resumed, deque(maxlen=2)
    vars(combined)["_length"] = UNKNOWN_LENGTH


def restore(combined: Any) -> None:
    """The user may have built it, and go on to use it elsewhere."""
    if isinstance(combined, Evened):
        vars(combined).pop("_steps", None)
        combined.__class__ = type(combined).__bases__[1]
