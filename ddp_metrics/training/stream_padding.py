"""The repeats with which Accelerate fills up the last round of a stream."""

from collections.abc import Iterator, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from math import ceil
from typing import Any

from torch.utils.data import IterableDataset

from ddp_metrics.patching import replaced
from ddp_metrics.training.loaders import UnknownPadding, is_defined_by
from ddp_metrics.training.rng import isolated_rng


def is_dispatched(loader: Any) -> bool:
    """Whether rank 0 reads the batches and deals out their rows, as Accelerate does for a stream by default."""
    return is_defined_by(loader, "accelerate", "DataLoaderDispatcher")


def is_stream(loader: Any) -> bool:
    return is_dispatched(loader) or isinstance(loader.dataset, IterableDataset)


def dispatched_batch(loader: Any) -> tuple[int, int]:
    """The size of the batch that a dispatching loader has just given, and how many of its samples are real."""
    if not _is_in_a_pass(loader):
        raise UnknownPadding(
            "it is a stream, which tells only of the batch that it has just given. Ask inside the loop"
        )
    if loader.end_of_dataloader:
        return _last_dispatched(loader)
    return _full_size(loader), _full_size(loader)


def real_in_last_batch(loader: Any, sizes: Sequence[int]) -> int:
    """How many samples are real in the last batch of a stream's pass, given the sizes of this rank's batches."""
    if not getattr(loader, "end_of_dataloader", False):
        return sizes[-1]
    if is_dispatched(loader):
        size, real = _last_dispatched(loader)
        if _is_in_a_pass(loader) and real < size == sizes[-1] == _full_size(loader):
            raise UnknownPadding("the loop has stopped at its last batch, which may or may not be among the outputs")
        return real if size == sizes[-1] else sizes[-1]
    shard = loader.dataset
    if batch_size_of_a_shard(loader) is None or shard.drop_last:
        return sizes[-1]
    # Each worker fills up its own part. And to count the stream here could use up one that the workers copy.
    if loader.num_workers > isinstance(shard.dataset, Sized):
        raise UnknownPadding("its workers fill up the stream with repeats. Use no workers, or `dispatch_batches=True`")
    size = sizes[-1]
    before_last_round = (len(sizes) - 1) * size * shard.num_processes
    in_last_round = _length(shard.dataset, before_last_round + size * shard.num_processes) - before_last_round
    if in_last_round <= 0:
        raise UnknownPadding("its stream has no length, and cannot be read again. Give it a length")
    return min(max(in_last_round - shard.process_index * size, 0), size)


def batch_size_of_a_shard(loader: Any) -> int | None:
    """This rank's, if every rank reads the whole stream and Accelerate picks out its share. Otherwise None."""
    if not is_defined_by(shard := getattr(loader, "dataset", None), "accelerate", "IterableDatasetShard"):
        return None
    return int(shard.batch_size // (shard.num_processes if shard.split_batches else 1))  # type: ignore[union-attr]


class _Counted:
    """A stream that knows its length once it has been read."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.drawn = stream, 0

    def __iter__(self) -> Iterator[Any]:
        self.drawn = 0
        for sample in self.stream:
            self.drawn += 1
            yield sample

    def __len__(self) -> int:
        return len(self.stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["stream"], name)


def drawn_samples_counted(loader: Any) -> AbstractContextManager[None]:
    """Inside the block, `real_in_last_batch` need not read the stream again. A worker's count would not reach us."""
    if batch_size_of_a_shard(loader) is None or loader.num_workers:
        return nullcontext()
    return replaced(loader.dataset, "dataset", _Counted(loader.dataset.dataset))


def _is_in_a_pass(loader: Any) -> bool:
    return any(running is loader for running in loader.gradient_state.dataloader_references)


def _full_size(loader: Any) -> int:
    if (size := getattr(loader.batch_sampler, "batch_size", None)) is None:
        raise UnknownPadding("it dispatches batches, and has no `batch_size`")
    return int(size // (loader.state.num_processes if loader.split_batches else 1))


def _last_dispatched(loader: Any) -> tuple[int, int]:
    # `remainder` counts the real samples of the last round on all ranks.
    size = ceil(loader.remainder / loader.state.num_processes)
    return size, min(max(loader.remainder - loader.state.process_index * size, 0), size)


def _length(stream: Any, most: int) -> int:
    if isinstance(stream, _Counted):
        return stream.drawn
    if isinstance(stream, Sized):
        return len(stream)
    # Accelerate keeps no count, so the stream is read once more.
    with isolated_rng():
        return sum(1 for _ in islice(stream, most))
