import warnings
from copy import deepcopy
from functools import partial
from itertools import product

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ddp_metrics import EvalSampler, MeanLoss, Reporter, real_sample_mask
from ddp_metrics.training.padding import unmasked_repeats


def score(rank, samples, cure):
    sampler = (
        EvalSampler(samples) if cure == "sampler" else DistributedSampler(samples, shuffle=cure == "shuffled mask")
    )
    loader, mean = DataLoader(samples, batch_size=2, sampler=sampler), MeanLoss()
    for batch_idx, batch in enumerate(loader):
        mean.update(batch, real_sample_mask(loader, batch_idx) if "mask" in cure else None)
    return mean.compute(), mean.totals().count


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("cure", ["sampler", "mask", "shuffled mask"])
@pytest.mark.parametrize("samples", [[9.0, 0.0, 0.0], [3.0], [1.0, 2.0, 4.0, 0.0, 5.0, 8.0, 1.0]], ids=len)
def test_the_score_does_not_depend_on_the_ranks(ranks, size, cure, samples):
    assert ranks(size, score, samples, cure) == [(3, len(samples))] * size


def test_without_a_cure_it_does(ranks):
    assert ranks(2, score, [9.0, 0.0, 0.0], "none") == [(4.5, 4)] * 2


@pytest.mark.parametrize(("shuffle", "sampler_drops", "loader_drops"), list(product([False, True], repeat=3)))
def test_the_mask_keeps_each_sample_that_was_loaded_once(shuffle, sampler_drops, loader_drops):
    for samples, size, batch_size in product(range(1, 12), (1, 2, 5), (1, 3)):
        real, seen = [], set()
        for rank in range(size):
            sampler = DistributedSampler(range(samples), size, rank, shuffle=shuffle, drop_last=sampler_drops)
            sampler.set_epoch(3)
            loader = DataLoader(range(samples), batch_size, sampler=sampler, drop_last=loader_drops)
            for batch_idx, batch in enumerate(loader):
                real += batch[real_sample_mask(loader, batch_idx)].tolist()
                seen.update(batch.tolist())
        assert sorted(real) == (sorted(seen) if sampler_drops or loader_drops else list(range(samples)))


@pytest.mark.parametrize("sampler", [None, EvalSampler(range(3))])
def test_a_loader_that_does_not_pad_is_all_real(sampler):
    loader = DataLoader(range(3), batch_size=2, sampler=sampler)
    assert [real_sample_mask(loader, batch_idx).tolist() for batch_idx in (0, 1)] == [[True, True], [True]]


def indices_of(rank, sampler):
    return list(sampler), len(sampler)


def test_a_sampler_built_before_the_group_follows_it(ranks):
    assert ranks(2, indices_of, EvalSampler(range(3))) == [([0, 2], 2), ([1], 1)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


class Singly(BatchSampler):
    def __iter__(self):
        return ([index] for index in self.sampler)


class Reversed(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    ("loader", "batch_idx", "message"),
    [
        (DataLoader(Stream()), 0, "cannot be known: its dataset is an IterableDataset"),
        (DataLoader(range(3), batch_sampler=Singly(DistributedSampler(range(3), 2, 0), 2, False)), 0, "Singly forms"),
        (DataLoader(range(3), sampler=Reversed(range(3), 2, 0)), 0, "cannot be known: Reversed draws"),
        (DataLoader(range(3), in_order=False), 0, "in_order"),
        (DataLoader(range(3)), 3, "has 3 batches"),
        (DataLoader(range(3)), -1, "at least 0"),
        ([DataLoader(range(3))], 0, "must be one DataLoader"),
    ],
)
def test_what_the_mask_refuses(loader, batch_idx, message):
    with pytest.raises((TypeError, ValueError), match=message):
        real_sample_mask(loader, batch_idx)


def test_a_batch_sampler_of_ones_own_is_all_real_in_one_process():
    loader = DataLoader(range(3), batch_sampler=[[0], [1, 2]])
    assert [real_sample_mask(loader, batch_idx).tolist() for batch_idx in (0, 1)] == [[True], [True, True]]


def test_a_loader_itself_remembers_that_it_is_masked():
    asked, other = (DataLoader(range(3), sampler=DistributedSampler(range(3), 2, 0)) for _ in range(2))
    real_sample_mask(asked, 0)
    assert [unmasked_repeats(loader, 2) for loader in (asked, deepcopy(asked), other)] == [0, 0, 1]


def mask_of_an_unsharded_loader(rank):
    with pytest.raises(ValueError, match="list forms its batches"):
        real_sample_mask(DataLoader(range(3), batch_sampler=[[0], [1, 2]]), 0)
    with pytest.raises(ValueError, match=r"trainer\.val_dataloaders"):
        real_sample_mask(DataLoader(torch.arange(3)), 0)


def test_an_unsharded_loader_is_refused_on_several_ranks(ranks):
    ranks(2, mask_of_an_unsharded_loader)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((iter([]),), "must have a length"), (([1], 0), "`num_replicas`"), (([1], 2, 2), "between 0 and 1")],
)
def test_what_the_sampler_refuses(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EvalSampler(*arguments)


def test_a_batchs_mean_under_the_mask_warns_if_it_holds_a_repeat():
    samples = torch.tensor([9.0, 0.0, 0.0])
    whole, padded = (DataLoader(samples, 2, sampler=DistributedSampler(samples, 2, rank, False)) for rank in (0, 1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        MeanLoss().update(4.5, real_sample_mask(whole, 0))
        MeanLoss().update(samples[[1, 0]], real_sample_mask(padded, 0))
    for add in (MeanLoss().update, partial(Reporter(every=1).log, "loss")):
        with pytest.warns(UserWarning, match="a value for each sample"):
            add(torch.tensor(4.5), real_sample_mask(padded, 0))
