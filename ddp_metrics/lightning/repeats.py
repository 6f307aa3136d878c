"""Cuts the samples that a sampler repeats out of evaluations, and keeps that from harming the module."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Final

import numpy as np
from torch import Tensor

from ddp_metrics.lightning.compat import Trainer, callbacks_of
from ddp_metrics.lightning.isolate_validation import IsolateValidation
from ddp_metrics.lightning.muting import muted
from ddp_metrics.sync.collectives import gather_objects
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.uneven_gathers import gathers_checked
from ddp_metrics.training.padding import has_known_repeats, size_and_real, without_repeats
from ddp_metrics.training.rng import digests_of_global_generators, global_generators
from ddp_metrics.warn_once import WarnOnce

_CAUSE: Final = (
    "ExactLogging has cut the sample that the sampler repeats from the evaluation's last batch, so that batch is one "
    "sample shorter on some ranks. If your code ran without the mixin, set `drop_repeats = False` on the module. To "
    "collect all samples' outputs, use `ddp_metrics.gather_samples`."
)


def _can_be_cut(loader: Any) -> bool:
    """With `drop_last`, a model may rely on full batches."""
    return has_known_repeats(loader) and not getattr(loader.batch_sampler, "drop_last", False)


def _shape_of_pass(loader: Any) -> tuple[int, int, int]:
    """The size of the dataset, that of a batch, and how many samples each rank has with its repeat."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return len(sampler.dataset), getattr(loader.batch_sampler, "batch_size", 1), len(sampler)


def _last_batch(loader: Any) -> tuple[int, int]:
    """Its size before the cut, and how many of those samples are real on this rank."""
    _, batch_size, samples = _shape_of_pass(loader)
    return (samples - 1) % batch_size + 1, size_and_real(loader, len(loader) - 1)[1]


class Repeats:
    """Follows one run of a trainer."""

    def __init__(self, trainer: Trainer, warn_once: WarnOnce) -> None:
        self._trainer, self._warn_once = trainer, warn_once
        self.is_in_a_whole_batch = False
        """Whether the running batch is one that no rank has cut."""
        self._cut_loaders: list[Any] = []
        self._has_cut_somewhere = self._has_cut_here = self._has_run_a_cut_batch = False
        self._is_comparing = False
        self._generators_before: list[bytes] = []

    def cut(self, loaders: list[Any], *, are_mixed: bool) -> list[Any]:
        """The loaders to use in their place. If they `are_mixed`, each batch has a part from all of them."""
        if are_mixed and not (all(map(_can_be_cut, loaders)) and len(set(map(_shape_of_pass, loaders))) == 1):
            # Their repeats are in different batches, or beside real samples that they may be paired with.
            self._cut_loaders = []
            return loaders
        loaders = [without_repeats(loader) if _can_be_cut(loader) else loader for loader in loaders]
        self._cut_loaders, self.is_in_a_whole_batch = list(filter(_can_be_cut, loaders)), False
        # From now on, since the module may make a pass of its own over the trainer's loaders.
        for size, real in map(_last_batch, self._cut_loaders):
            self._has_cut_somewhere |= size > 1
            self._has_cut_here |= 0 < real < size
        if self._cut_loaders:
            self._generators_before = digests_of_global_generators()
        return loaders

    @property
    def has_a_batch_of_only_a_repeat(self) -> bool:
        """Whether the latest evaluation has one on some rank."""
        return any(_last_batch(loader)[0] == 1 for loader in self._cut_loaders)

    @contextmanager
    def evaluating(self, loader: Any, batch_idx: int) -> Iterator[None]:
        is_last = any(loader is cut for cut in self._cut_loaders) and batch_idx == len(loader) - 1
        self.is_in_a_whole_batch = not is_last
        size, real = _last_batch(loader) if is_last else (1, 1)
        self._has_run_a_cut_batch |= size > 1
        with nullcontext() if real else muted(self._trainer, self._warn_once):
            yield
        if size > 1:
            with self._comparing():
                self._make_up_for_missed_draws(is_cut=real < size)

    def _make_up_for_missed_draws(self, *, is_cut: bool) -> None:
        """A shorter batch draws fewer random numbers. Ranks whose generators were in step may rely on staying so."""
        before, after = self._generators_before, digests_of_global_generators()
        of_ranks = gather_objects((is_cut, before, after))
        for index, (get_state, set_state) in enumerate(global_generators()):
            were_equal = len({first[index] for _, first, _ in of_ranks}) == 1
            if were_equal and len({last[index] for _, _, last in of_ranks}) > 1:
                # Rank 0 is never cut.
                state = gather_objects(get_state() if self._trainer.is_global_zero else None)[0]
                if is_cut:
                    set_state(state)
            elif not were_equal and any(cut and first[index] != last[index] for cut, first, last in of_ranks):
                self._warn_of_shifted_draws()
        self._generators_before = digests_of_global_generators()

    def _warn_of_shifted_draws(self) -> None:
        is_isolated = any(isinstance(callback, IsolateValidation) for callback in callbacks_of(self._trainer))
        if self._trainer.state.fn == "fit" and not is_isolated:
            self._warn_once(
                "draws",
                "Validation draws random numbers, and fewer of them where ExactLogging has cut a repeated sample. So "
                "training goes on with other random numbers than without the mixin. Add the callback "
                "`IsolateValidation`, or set `drop_repeats = False` on the module.",
            )

    @contextmanager
    def _comparing(self) -> Iterator[None]:
        """The gathers inside the block need no check."""
        self._is_comparing = True
        try:
            yield
        finally:
            self._is_comparing = False

    def step_has_taken_several_batches(self) -> None:
        if any(not _last_batch(loader)[1] for loader in self._cut_loaders):
            self._warn_once(
                "several batches",
                "A step takes several batches from `dataloader_iter`, and this rank's last one holds only a sample "
                "that the sampler repeats, so that may count twice. Give the loader `sampler=EvalSampler(dataset)`.",
                on_any_rank=True,
            )

    def _may_be_uneven(self) -> bool:
        """Whether the module may now work on something that the cut has left unequal. All ranks agree on it."""
        return self._has_cut_somewhere and not self.is_in_a_whole_batch and not self._is_comparing

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Inside the block, whatever the cut may have broken raises an error that says so."""
        try:
            with gathers_checked(self._may_be_uneven, _CAUSE):
                yield
        except Exception as error:
            notes = getattr(error, "__notes__", [])
            if self._has_run_a_cut_batch and self._may_be_uneven() and "drop_repeats" not in f"{error} {notes}":
                if error.args == (str(error),):
                    error.args = (f"{error}\n\n{_CAUSE}",)
                else:
                    error.__notes__ = [*notes, _CAUSE]
            raise

    @contextmanager
    def filled_up(self, data: Any, group: Any) -> Iterator[Any]:
        """What `self.all_gather` is given, in the shapes that it would have without the cut."""
        if not self._may_be_uneven():
            yield data
            return
        with self._comparing():
            of_ranks = gather_objects((self._has_cut_here, _outline(data)), group)
            whole = min(of_ranks, key=lambda of_rank: of_rank[0])[1]
            if any(outline != whole for _, outline in of_ranks):
                data = _filled(data, whole) if self._has_cut_here else data
                if any(outline != whole for outline in gather_objects(_outline(data), group)):
                    shapes = [outline for _, outline in of_ranks]
                    raise SyncError(
                        f"`self.all_gather` was given other shapes on other ranks: {shapes!r:.300}. {_CAUSE}"
                    )
                self._warn_once(
                    "all_gather",
                    "`self.all_gather` needs equal shapes, so where ExactLogging has cut a repeated sample, another "
                    "row is repeated in its place. What is computed from the result counts that row twice, and an "
                    "offset such as `rank * len(batch)` is wrong there. To get each sample once, use "
                    "`ddp_metrics.gather_samples`. For a contrastive loss, set `drop_repeats = False` on the module.",
                )
            yield data


def _outline(data: Any) -> Any:
    """The shapes of all that Lightning gathers of `data`, in the same nesting. None if that is nothing."""
    if isinstance(data, (Tensor, np.ndarray, int, float)):
        return tuple(getattr(data, "shape", ()))
    if isinstance(data, Mapping):
        return {key: _outline(part) for key, part in data.items()}
    if isinstance(data, (list, tuple)):
        parts = list(map(_outline, data))
        return parts if any(part is not None for part in parts) else None
    return None


def _filled(data: Any, outline: Any) -> Any:
    """With its last row or item repeated wherever it is one short of `outline`."""
    if isinstance(data, (Tensor, np.ndarray)) and isinstance(outline, tuple):
        rows = len(data) if data.ndim else 0
        return data[[*range(rows), rows - 1]] if rows and outline[:1] == (rows + 1,) else data
    if isinstance(data, Mapping) and isinstance(outline, dict):
        return {key: _filled(part, outline.get(key)) for key, part in data.items()}
    if isinstance(data, (list, tuple)) and isinstance(outline, list):
        items: Sequence[Any] = [*data, *data[-1:]] if len(data) + 1 == len(outline) else data
        if len(items) == len(outline):
            return getattr(type(data), "_make", type(data))(map(_filled, items, outline))
    return data
