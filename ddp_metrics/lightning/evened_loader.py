"""Makes the `CombinedLoader` that holds a Lightning loop's loaders give every rank equally many batches."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from operator import itemgetter
from typing import Any, Literal

from torch.utils.data import IterableDataset

from ddp_metrics.sync.roll_call import RollCall
from ddp_metrics.training.loaders import note_filled_pass
from ddp_metrics.training.lockstep import UNKNOWN_LENGTH, steps_of

Step = tuple[Any, int, int]
"""As Lightning has it: a batch, its place in its loader, and that loader's index."""


class EvenedLoader:
    """Takes over the iteration of `combined`, until `restore`. The trainer still shows the user's own loaders.

    Args:
        combined: Lightning's `CombinedLoader`.
        until: None for an evaluation, which goes through its loaders one after another, each to its last batch.
        is_resumed: Whether the first pass goes on from a loader's saved state, and so is shorter than its length.
    """

    def __init__(self, combined: Any, until: Literal["first", "last"] | None, *, is_resumed: bool = False) -> None:
        self._combined, self._stock, self._until, self._is_resumed = combined, type(combined), until, is_resumed
        self._length = UNKNOWN_LENGTH
        self._steps: Iterator[tuple[Step, bool]] = iter(())
        self.are_real: deque[bool] = deque(maxlen=2)
        """For the latest batches, the newest last. Lightning may have read one ahead."""
        methods = {"__iter__": self._start_pass, "__next__": self._next_step, "__len__": self._agreed_length}
        combined.__class__ = type(self._stock.__name__, (self._stock,), methods)

    def restore(self) -> None:
        """The user may have built it, and go on to use it elsewhere."""
        self._combined.__class__ = self._stock

    def _start_pass(self) -> Any:
        combined, stock = self._combined, self._stock
        stock.__iter__(combined)
        own_steps = iter(stock.__next__.__get__(combined), None)
        if self._until is None:
            self._steps = self._loader_by_loader(own_steps)
            return combined
        try:
            own_length = stock.__len__(combined)
        except (TypeError, NotImplementedError):
            own_length = UNKNOWN_LENGTH
        lengths = RollCall("Lockstep", None).answers("before an epoch", own_length)
        self._length = min(lengths) if self._until == "first" or UNKNOWN_LENGTH in lengths else max(lengths)
        # Lightning stops at a length, even one that is only a stream's estimate or `limit_train_batches`.
        batches: Iterator[Any] = map(
            itemgetter(0), islice(own_steps, None if own_length == UNKNOWN_LENGTH else own_length)
        )
        is_sure = not self._is_resumed and all(map(_has_a_true_length, combined.flattened))
        has_own = True
        if self._is_resumed and self._until == "last":
            # This rank may have run out before the checkpoint, and then needs something to repeat.
            has_own = bool(first := list(islice(batches, 1)))
            have_own = RollCall("Lockstep", None).answers("after a resume", int(has_own))
            borrowed = self._borrowed_batches(is_needed=not has_own) if 0 < sum(have_own) < len(have_own) else []
            batches = chain(first, batches) if has_own else iter(borrowed)
        steps = enumerate(steps_of(batches, own_length if is_sure else UNKNOWN_LENGTH, self._until))
        self._steps = (((batch, place, 0), is_real and has_own) for place, (batch, is_real) in steps)
        self._is_resumed = False
        return combined

    def _borrowed_batches(self, *, is_needed: bool) -> list[Any]:
        """The first of a new pass, if there is one. The loaders are left as they were."""
        # On all ranks, since a loader's `state_dict` may be a collective.
        states = [(loader, loader.state_dict()) for loader in self._loaders_with_state()]
        if not is_needed:
            return []
        self._stock.__iter__(self._combined)
        steps = list(islice(iter(self._stock.__next__.__get__(self._combined), None), 1))
        for loader, state in states:
            loader.load_state_dict(state)
        return [step[0] for step in steps]

    def _loaders_with_state(self) -> list[Any]:
        return [loader for loader in self._combined.flattened if hasattr(loader, "state_dict")]

    @property
    def has_run_out_of_a_saved_loader(self) -> bool:
        return not all(self.are_real) and bool(self._loaders_with_state())

    def _loader_by_loader(self, own_steps: Iterator[Step]) -> Iterator[tuple[Step, bool]]:
        upcoming = next(own_steps, None)

        def batches_of(index: int) -> Iterator[Any]:
            nonlocal upcoming
            while upcoming is not None and upcoming[2] == index:
                batch, upcoming = upcoming[0], next(own_steps, None)
                yield batch

        for index, loader in enumerate(self._combined.flattened):
            real = 0
            for place, (batch, is_real) in enumerate(steps_of(batches_of(index), UNKNOWN_LENGTH, "last")):
                real += is_real
                note_filled_pass(loader, real, place + 1)
                yield (batch, place, index), is_real

    def _next_step(self) -> Step:
        step, is_real = next(self._steps)
        self.are_real.append(is_real)
        return step

    def _agreed_length(self) -> int:
        if self._length == UNKNOWN_LENGTH:
            raise TypeError("Some rank's loader has no length.")
        return self._length


def _has_a_true_length(loader: Any) -> bool:
    return hasattr(loader, "__len__") and not isinstance(getattr(loader, "dataset", loader), IterableDataset)
