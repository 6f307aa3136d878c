"""Cuts the samples that a sampler repeats out of evaluations, and keeps that from harming the module."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Final

import numpy as np
from torch import Tensor

from ddp_metrics.lightning.compat import Trainer
from ddp_metrics.lightning.module_metrics import metrics_unchanged_afterwards
from ddp_metrics.sync.collectives import gather_objects
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.uneven_gathers import gathers_checked
from ddp_metrics.training.padding import has_known_repeats, size_and_real, without_repeats
from ddp_metrics.warn_once import WarnOnce

_CAUSE: Final = (
    "ExactLogging has cut the sample that the sampler repeats from the evaluation's last batch, so that batch is one "
    "sample shorter on some ranks. If your code needs it whole, set `drop_repeats = False` on the module. To collect "
    "all samples' outputs, use `ddp_metrics.gather_samples`."
)


def _can_be_cut(loader: Any) -> bool:
    """With `drop_last`, a model may rely on full batches."""
    return has_known_repeats(loader) and not getattr(loader.batch_sampler, "drop_last", False)


def _shape_of_pass(loader: Any) -> tuple[int, int, int]:
    """The size of the dataset, that of a batch, and how many samples each rank has with its repeat."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return len(sampler.dataset), getattr(loader.batch_sampler, "batch_size", 1), len(sampler)


class Repeats:
    """Follows one run of a trainer."""

    def __init__(self, trainer: Trainer, warn_once: WarnOnce) -> None:
        self._trainer, self._warn_once = trainer, warn_once
        self.is_muted = False
        """Whether the running batch holds nothing but a repeat, so that nothing is logged."""
        self.is_in_a_whole_batch = False
        """Whether the running batch is one that no rank has cut."""
        self._cut_loaders: list[Any] = []
        self._has_cut_somewhere = self._has_cut_here = self._has_compared_shapes = False

    def cut(self, loaders: list[Any], *, are_mixed: bool) -> list[Any]:
        """The loaders to use in their place. If they `are_mixed`, each batch has a part from all of them."""
        if are_mixed and not (all(map(_can_be_cut, loaders)) and len(set(map(_shape_of_pass, loaders))) == 1):
            # Their repeats are in different batches, or beside real samples that they may be paired with.
            self._cut_loaders = []
            return loaders
        loaders = [without_repeats(loader) if _can_be_cut(loader) else loader for loader in loaders]
        self._cut_loaders = list(filter(_can_be_cut, loaders))
        return loaders

    @contextmanager
    def evaluating(self, loader: Any, batch_idx: int) -> Iterator[None]:
        is_last = any(loader is cut for cut in self._cut_loaders) and batch_idx == len(loader) - 1
        self.is_in_a_whole_batch = not is_last
        with ExitStack() as discarding:
            if is_last:
                _, batch_size, samples = _shape_of_pass(loader)
                uncut, real = (samples - 1) % batch_size + 1, size_and_real(loader, batch_idx)[1]
                self._has_cut_somewhere |= uncut > 1
                self._has_cut_here |= 0 < real < uncut
                if not real:
                    discarding.enter_context(metrics_unchanged_afterwards(self._trainer))
                    discarding.callback(setattr, self, "is_muted", False)
                    self.is_muted = True
            yield

    def step_has_taken_several_batches(self) -> None:
        if any(not size_and_real(loader, len(loader) - 1)[1] for loader in self._cut_loaders):
            self._warn_once(
                "several batches",
                "A step takes several batches from `dataloader_iter`, and this rank's last one holds only a sample "
                "that the sampler repeats, so that may count twice. Give the loader `sampler=EvalSampler(dataset)`.",
                on_any_rank=True,
            )

    def _may_be_uneven(self) -> bool:
        """Whether the module may now work on something that the cut has left unequal. All ranks agree on it."""
        return self._has_cut_somewhere and not self.is_in_a_whole_batch and not self._has_compared_shapes

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Inside the block, whatever the cut may have broken raises an error that says so."""
        try:
            with gathers_checked(self._may_be_uneven, _CAUSE):
                yield
        except Exception as error:
            notes = getattr(error, "__notes__", [])
            if self._may_be_uneven() and "drop_repeats" not in f"{error} {notes}":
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
        self._has_compared_shapes = True
        try:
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
                    "row is repeated in its place. What is computed from the result counts that row twice. To get "
                    "each sample once, use `ddp_metrics.gather_samples`.",
                )
            yield data
        finally:
            self._has_compared_shapes = False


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
