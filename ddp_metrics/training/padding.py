"""Tells a loader's real samples from the repeats that even out the ranks."""

from bisect import bisect_left
from collections.abc import Iterator, Sized
from copy import copy
from itertools import count
from typing import Any, Final

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ddp_metrics.inputs import MARKS_REPEATS, whole_number
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.sync.groups import rank_and_size
from ddp_metrics.training.eval_sampler import EvalSampler
from ddp_metrics.training.loaders import UnknownPadding, is_defined_by, plain_loader, source_of_batches
from ddp_metrics.training.replay import batch_sizes
from ddp_metrics.training.stream_padding import dispatched_batch, is_dispatched

# Marks a loader whose repeats are taken care of. The name is private, because Lightning takes public attributes for
# arguments when it rebuilds a loader.
_IS_MASKED: Final = "_ddp_metrics_is_masked"


class _WithoutRepeat:
    """A batch sampler's batches, with the repeat cut from the last. A batch that holds only the repeat stays."""

    def __init__(self, batches: BatchSampler) -> None:
        self.batches, self.sampler, self.batch_size = batches, batches.sampler, batches.batch_size

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        places, real = _places_of(self.sampler)
        for start, batch in zip(count(0, self.batch_size), self.batches):
            yield batch[: sum(place < real for place in places[start : start + len(batch)])] or batch


def has_known_repeats(loader: Any) -> bool:
    """Whether its sampler pads some rank with a repeat, at a place that `real_sample_mask` knows."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.in_order:
        return False
    try:
        sampler = loader.sampler if loader.batch_sampler is None else _batching(loader.batch_sampler)[0]
    except UnknownPadding:
        return False
    if not isinstance(sampler, DistributedSampler) or not _pads_at_the_end(sampler):
        return False
    return sampler.total_size > _dataset_length(sampler)


def without_repeats(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy of a loader that `has_known_repeats`, with as many batches, which cuts the repeat where others remain."""
    if isinstance(loader.batch_sampler, BatchSampler):
        loader = copy(loader)
        # A loader refuses to have its batch sampler set, and its workers belong to the original.
        vars(loader).update(batch_sampler=_WithoutRepeat(loader.batch_sampler), _iterator=None)  # type: ignore[arg-type]
    vars(loader)[_IS_MASKED] = True
    return loader


def real_sample_mask(loader: DataLoader[Any], batch_idx: int) -> Tensor:
    """One bool for each sample of that batch on this rank, False for a repeat. It is on the CPU.

    Args:
        loader: A DataLoader on torch's DistributedSampler or on EvalSampler, or one that Fabric or Accelerate has
            prepared. Accelerate's may have a batch sampler of your own, or be a stream that it dispatches.
        batch_idx: The batch's place in this rank's pass over the loader.

    >>> samples = ["a", "b", "c"]
    >>> loader = DataLoader(samples, batch_size=2, sampler=DistributedSampler(samples, 2, rank=1, shuffle=False))
    >>> list(loader), real_sample_mask(loader, 0)
    ([['b', 'a']], tensor([ True, False]))
    """
    loader, batch_idx = plain_loader(loader), whole_number(batch_idx, "batch_idx", least=0)
    size, real = dispatched_batch(loader) if is_dispatched(loader) else size_and_real(loader, batch_idx)
    vars(loader)[_IS_MASKED] = True
    mask = torch.arange(size, device=CPU) < real
    if 0 < real < size:
        setattr(mask, MARKS_REPEATS, True)
    return mask


def size_and_real(loader: DataLoader[Any], batch_idx: int) -> tuple[int, int]:
    """How many samples that batch has on this rank, and how many of them are real. The repeats come last."""
    if isinstance(loader.dataset, IterableDataset):
        raise UnknownPadding("its dataset is an IterableDataset")
    if not loader.in_order:
        raise UnknownPadding("it has `in_order=False`")
    if batch_idx >= len(loader):
        raise ValueError(f"`batch_idx` is {batch_idx}, but the loader has {len(loader)} batches on this rank.")
    places, real_places = (_accelerate_places if _is_prepared(loader) else _sampler_places)(loader, batch_idx)
    real = bisect_left(places, real_places)
    is_cut = real and isinstance(loader.batch_sampler, _WithoutRepeat)
    return real if is_cut else len(places), real


def shard_of(loader: DataLoader[Any]) -> int | None:
    """Which of the parts that the dataset is shared out in it serves, if it tells."""
    source = source_of_batches(loader)
    sampler = getattr(source, "sampler", loader.sampler)
    return source.process_index if _is_prepared(loader) else getattr(sampler, "rank", None)


def _is_prepared(loader: DataLoader[Any]) -> bool:
    return is_defined_by(source_of_batches(loader), "accelerate", "BatchSamplerShard")


def unmasked_repeats(loader: Any, batches_run: float) -> int:
    """How many repeats all ranks meet in that many batches, unless `real_sample_mask` was asked about the loader."""
    batching = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batching is None else batching, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or hasattr(loader, _IS_MASKED):
        return 0
    # A subclass that draws in its own way pads too, unless its length says otherwise.
    if not isinstance(getattr(sampler, "dataset", None), Sized) or len(sampler) * sampler.num_replicas != getattr(
        sampler, "total_size", 0
    ):
        return 0
    # A rank has at most one repeat, and it comes last.
    if batches_run * (getattr(batching, "batch_size", None) or 1) < len(sampler):
        return 0
    return max(0, sampler.total_size - _dataset_length(sampler))


def _sampler_places(loader: DataLoader[Any], batch_idx: int) -> tuple[range, int]:
    """Where the batch's samples stand in the padded order of all ranks, and how many places are real."""
    sampler: Any
    source = source_of_batches(loader)
    if source is not None and not _is_stock(source) and not _shards(source) and rank_and_size(None)[1] == 1:
        size = _sizes_of(loader, source, batch_idx)[batch_idx]
        return range(size), size
    sampler, size = (loader.sampler, 1) if source is None else _batching(source)
    if isinstance(sampler, DistributedSampler):
        if not _pads_at_the_end(sampler) and not _never_pads(sampler):
            raise UnknownPadding(f"{type(sampler).__name__} draws its samples in its own way")
        places, real = _places_of(sampler)
    elif rank_and_size(None)[1] == 1:
        places, real = range(len(sampler)), len(sampler)
    else:
        raise UnknownPadding(
            f"its {type(sampler).__name__} is no DistributedSampler. Under Lightning, pass the sharded copy in "
            "`trainer.val_dataloaders`, `trainer.test_dataloaders` or `trainer.predict_dataloaders`"
        )
    return places[batch_idx * size : (batch_idx + 1) * size], real


def _places_of(sampler: Any) -> tuple[range, int]:
    return range(sampler.rank, sampler.total_size, sampler.num_replicas), _dataset_length(sampler)


def _accelerate_places(loader: DataLoader[Any], batch_idx: int) -> tuple[range, int]:
    """`_sampler_places` for Accelerate, which deals out whole batches or equal parts, and pads the last round."""
    shard = source_of_batches(loader)
    batches, size, turn = shard.batch_sampler, shard.batch_size, batch_idx * shard.num_processes + shard.process_index
    if isinstance(sampler := getattr(batches, "sampler", batches), DistributedSampler):
        raise UnknownPadding(f"Accelerate shards its {type(sampler).__name__} a second time, which loses samples")
    if _is_stock(batches):
        real = len(batches.sampler)
    else:
        sizes = _sizes_of(loader, batches, batch_idx)
        if size is None:
            # With no size to fill up to, it pads with whole batches, from the first on.
            size = sizes[turn % len(sizes)]
            return range(size), size if turn < len(sizes) else 0
        if sizes[:-1].count(size) < len(sizes) - 1 or sizes[-1] > size:
            raise UnknownPadding(
                f"{type(batches).__name__} has a `batch_size` of {size} and batches of other sizes, on which "
                "Accelerate loses samples. Set that attribute to None"
            )
        real = sum(sizes)
    if shard.split_batches:
        size //= shard.num_processes
    start = turn * size
    return range(start, start + size if shard.even_batches else min(start + size, real)), real


def _sizes_of(loader: DataLoader[Any], batch_sampler: Any, batch_idx: int) -> list[int]:
    name = type(batch_sampler).__name__
    try:
        sizes = batch_sizes(loader, batch_sampler, is_new_pass=batch_idx == 0)
    except TypeError as error:
        raise UnknownPadding(f"a copy of its {name} cannot be made and run ({error})") from error
    if sizes is None:
        raise UnknownPadding(f"{name} forms batches of other sizes at each pass. Seed it by `set_epoch` alone")
    if len(sizes) != len(batch_sampler):
        raise UnknownPadding(f"{name} has a length of {len(batch_sampler)}, but forms {len(sizes)} batches")
    return sizes


def _is_stock(batch_sampler: Any) -> bool:
    return isinstance(batch_sampler, _WithoutRepeat) or type(batch_sampler).__iter__ is BatchSampler.__iter__


def _shards(batch_sampler: Any) -> bool:
    """Whether the batch sampler shows that it serves one of several ranks, whatever the process group says."""
    return getattr(getattr(batch_sampler, "sampler", batch_sampler), "num_replicas", 1) != 1


def _batching(batch_sampler: Any) -> tuple[Any, int]:
    if not _is_stock(batch_sampler):
        raise UnknownPadding(f"{type(batch_sampler).__name__} forms its batches in its own way")
    return batch_sampler.sampler, batch_sampler.batch_size


def _pads_at_the_end(sampler: DistributedSampler[Any]) -> bool:
    is_wrapper = is_defined_by(sampler, "lightning", "DistributedSamplerWrapper")
    return is_wrapper or type(sampler).__iter__ is DistributedSampler.__iter__


def _never_pads(sampler: DistributedSampler[Any]) -> bool:
    names = "UnrepeatedDistributedSampler", "UnrepeatedDistributedSamplerWrapper"
    return is_defined_by(sampler, "lightning", *names) or type(sampler).__iter__ is EvalSampler.__iter__


def _dataset_length(sampler: Any) -> int:
    return len(sampler.dataset)
