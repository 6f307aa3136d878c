"""A distributed sampler that does not pad."""

from collections.abc import Iterator, Sized

from torch.utils.data import DistributedSampler

from ddp_metrics.inputs import describe, whole_number
from ddp_metrics.sync.groups import rank_and_size


class EvalSampler(DistributedSampler[int]):
    """Gives each sample to exactly one rank, in order, so some ranks may get one fewer than others.

    Args:
        dataset: Anything with a length.
        num_replicas: The number of ranks. By default it is that of the default process group at the time of use, so the
            sampler may be built before the group is. With no group there is one rank.
        rank: This rank's place among them, with the same kind of default.

    >>> [list(EvalSampler(range(5), num_replicas=2, rank=rank)) for rank in (0, 1)]
    [[0, 2, 4], [1, 3]]
    """

    def __init__(self, dataset: Sized, num_replicas: int | None = None, rank: int | None = None) -> None:
        # This is a DistributedSampler so that Lightning does not shard it again. The base class's constructor is
        # skipped, because it would fix the ranks too early.
        if not isinstance(dataset, Sized):
            raise TypeError(f"`dataset` must have a length, got {describe(dataset)}.")
        self._num_replicas = None if num_replicas is None else whole_number(num_replicas, "num_replicas", least=1)
        highest = float("inf") if self._num_replicas is None else self._num_replicas - 1
        self._rank = None if rank is None else whole_number(rank, "rank", least=0, most=highest)
        self._samples = dataset
        vars(self).update(dataset=dataset, epoch=0, seed=0, shuffle=False, drop_last=False)

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._num_replicas or rank_and_size(None)[1]

    @property
    def rank(self) -> int:  # type: ignore[override]
        rank = rank_and_size(None)[0] if self._rank is None else self._rank
        return whole_number(rank, "rank", least=0, most=self.num_replicas - 1)

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self._indices())

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self._samples)

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices())

    def _indices(self) -> range:
        return range(self.rank, self.total_size, self.num_replicas)
