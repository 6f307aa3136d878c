"""The sizes of the batches that any batch sampler forms, found without disturbing it."""

from copy import deepcopy
from typing import Any, Final

from torch.utils.data import DataLoader

from ddp_metrics.training.rng import isolated_rng

_KEPT_AS: Final = "_ddp_metrics_batch_sizes"
# A sampler of a few batches can draw the same sizes twice by chance, so it gets more passes.
_BATCHES_TO_COMPARE: Final = 256


def batch_sizes(loader: DataLoader[Any], batch_sampler: Any, *, is_new_pass: bool) -> list[int] | None:
    """The batches' sizes, or None if they differ between passes. They are cached on the loader for its epoch."""
    # Accelerate's loaders count their epochs.
    epoch, kept = getattr(loader, "iteration", None), vars(loader).get(_KEPT_AS)
    if is_new_pass or kept is None or kept[0] != epoch:
        kept = vars(loader)[_KEPT_AS] = epoch, _steady_sizes(batch_sampler, loader.dataset)
    sizes: list[int] | None = kept[1]
    return sizes


def _steady_sizes(batch_sampler: Any, dataset: Any) -> list[int] | None:
    # Use a copy, because a pass may shuffle the sampler in place while the loader is in the middle of its own.
    twin = deepcopy(batch_sampler, {id(dataset): dataset})
    with isolated_rng():
        sizes = [len(batch) for batch in twin]
        passes = -(-_BATCHES_TO_COMPARE // max(len(sizes), 1))
        return sizes if all([len(batch) for batch in twin] == sizes for _ in range(passes)) else None
