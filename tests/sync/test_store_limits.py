"""Nothing that the ranks exchange breaks the group's store, or stays in it."""

import os

import pytest
import torch
import torch.distributed as dist

from ddp_metrics import ExactMetric, GroupedMean, KeyedMean, MeanLoss, SyncError, lockstep
from ddp_metrics.sync.loopback import LOOPBACK
from tests.support.ranks import needs_list_keys


def afterwards(rank):
    loss = MeanLoss(name="afterwards")
    loss.update(float(rank))
    return [loss.compute() for _ in range(5)]


def many_long_keys(rank, keys, characters):
    metric = KeyedMean()
    metric.update({f"{rank} {key} ".ljust(characters, "x"): float(rank) for key in range(keys)})
    try:
        values = metric.compute()
    except (SyncError, ValueError) as error:
        return str(error), afterwards(rank)
    return (len(values), all(value == int(key[0]) for key, value in values.items())), afterwards(rank)


@pytest.mark.sweep
def test_keys_of_more_bytes_than_the_store_takes_at_once(ranks):
    assert ranks(3, many_long_keys, 100, 90_000) == [((300, True), [1] * 5)] * 3


@pytest.mark.sweep
def test_the_most_keys_that_each_rank_may_have(ranks):
    assert ranks(3, many_long_keys, 10_000, 300, deadline=240) == [((30_000, True), [1] * 5)] * 3


def long_names_that_differ(rank):
    names = [f"{group} ".ljust(9_000, "x") for group in range(1_000)]
    names[500] += f"<of rank {rank}>"
    with pytest.raises(SyncError) as caught:
        GroupedMean(names, name="domains").compute()
    return str(caught.value), afterwards(rank)


def test_a_difference_in_a_huge_layout_is_a_short_error(ranks):
    first, second = ranks(2, long_names_that_differ)
    assert first == second
    assert first[1] == [0.5] * 5
    assert "computing different metrics" in first[0]
    assert len(first[0]) < 3_000


class Growing(ExactMetric):
    """Its state outgrows the declared shape, so without a rank check it travels through the store."""

    def __init__(self, **options):
        super().__init__(**options)
        self.add_state("total", torch.tensor(0.0, dtype=torch.float64), "sum")

    def update(self, values):
        self.total = self.total + values

    def compute(self):
        return self.total.sum()


def grown_large(rank):
    metric = Growing()
    metric.update(torch.full((1_200_000,), rank + 1.0))
    return metric.compute_async().result(), afterwards(rank)


def test_a_grown_state_of_more_bytes_than_the_store_takes_at_once(ranks):
    assert ranks(2, grown_large) == [(3_600_000, [0.5] * 5)] * 2


def size_of_the_store(port):
    dist.barrier()
    store = dist.TCPStore(LOOPBACK, port)
    # The other tests' groups use the same store, and have ended.
    size = store.num_keys(), sum(map(len, store.multi_get([key for key in store.list_keys() if "ddp_metrics" in key])))
    dist.barrier()
    return size


def long_run(rank, computes):
    loss, keyed, growing, sizes = MeanLoss(), KeyedMean(), Growing(), []
    keyed.update({f"{rank}".ljust(70_000, "x"): 1.0})
    growing.update(torch.ones(3))
    for rounds in (4, computes // 25):
        for _ in range(rounds):
            keyed.compute()
            growing.compute_async()
            growing.compute_async().result()
            list(lockstep(iter(range(1 + rank))))
            for _ in range(22):
                loss.compute()
        growing.compute_async().result()
        sizes.append(size_of_the_store(int(os.environ["MASTER_PORT"])))
    return sizes


@pytest.mark.parametrize("computes", [200, pytest.param(10_000, marks=pytest.mark.sweep)])
@needs_list_keys
def test_the_store_does_not_grow(ranks, computes):
    for early, late in ranks(2, long_run, computes, deadline=400):
        assert early == late
        assert min(early) > 0
