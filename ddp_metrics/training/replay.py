"""What a sampler gives in a pass, found by running a copy of it."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, Final, TypeVar

from torch.utils.data import DataLoader

from ddp_metrics.training.rng import isolated_rng

T = TypeVar("T")

_KEPT_AS: Final = "_ddp_metrics_batch_sizes"
# A short random pass can come out the same twice by chance, so it is repeated more often.
_ITEMS_TO_COMPARE: Final = 256


def replayed(sampler: Any, dataset: Any, read: Callable[[Iterable[Any]], list[T]]) -> list[T] | None:
    """What `read` makes of a pass, or None if that differs from one pass to the next."""
    # Use a copy, because a pass may shuffle the sampler in place while the loader is in the middle of its own.
    twin = deepcopy(sampler, {id(dataset): dataset})
    with isolated_rng():
        first = read(twin)
        passes = -(-_ITEMS_TO_COMPARE // max(len(first), 1))
        return first if all(read(twin) == first for _ in range(passes)) else None


def batch_sizes(loader: DataLoader[Any], batch_sampler: Any, *, is_new_pass: bool) -> list[int] | None:
    """The batches' sizes, or None if they differ between passes. They are cached on the loader for its epoch."""
    # Accelerate's loaders count their epochs.
    epoch, kept = getattr(loader, "iteration", None), vars(loader).get(_KEPT_AS)
    if is_new_pass or kept is None or kept[0] != epoch:
        sizes = replayed(batch_sampler, loader.dataset, lambda batches: list(map(len, batches)))
        kept = vars(loader)[_KEPT_AS] = epoch, sizes
    return kept[1]
