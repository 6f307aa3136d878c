import json
import random
import re
from itertools import accumulate, pairwise, product

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

from ddp_metrics import EvalSampler, real_sample_mask
from tests.support import regression
from tests.support.programs import python, torchrun
from tests.training.framework_run import UNEVEN

pytestmark = pytest.mark.frameworks


def run(framework):
    program = "-m", "tests.training.framework_run", framework
    output = python(*torchrun(2), *program, env={"DS_ACCELERATOR": "cpu"}, deadline=600).stdout
    return json.loads(re.search("RESULT (.*)", output)[1])


def test_accelerate():
    found, expected = run("accelerate"), regression.one_process(2, clip=0.5)
    assert found["windows"] == pytest.approx(expected, abs=1e-14)
    assert found["control"] != pytest.approx(expected, abs=1e-3)
    assert found["score"] == 3
    assert found["own batches"] == [9 / 6, 18 / 7]
    assert found["uneven"] == pytest.approx(regression.one_process(2, lengths=UNEVEN), abs=1e-14)


def test_deepspeed_with_zero():
    found, expected = run("deepspeed"), regression.one_process(2, clip=0.5)
    for stage in (1, 2, 3):
        assert found[f"stage {stage}"] == pytest.approx(expected, abs=1e-6)
    assert found["control"] != pytest.approx(expected, abs=1e-3)
    assert found["reported steps"] == [3, 4]


def prepared(loader, size, rank, **options):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=size, process_index=rank, **options)


@pytest.mark.parametrize("split_batches", [False, True])
@pytest.mark.parametrize("even_batches", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_mask_marks_each_sample_of_a_prepared_loader_once(split_batches, even_batches, drop_last):
    for size in (1, 2, 3):
        for samples in range(1, 40):
            real, seen = [], set()
            for rank in range(size):
                plain = DataLoader(range(samples), batch_size=6, drop_last=drop_last)
                loader = prepared(plain, size, rank, split_batches=split_batches, even_batches=even_batches)
                for batch_idx, batch in enumerate(map(list, loader.batch_sampler if len(plain) else [])):
                    real += [
                        each for each, kept in zip(batch, real_sample_mask(loader, batch_idx), strict=True) if kept
                    ]
                    seen.update(batch)
            assert sorted(real) == (sorted(seen) if drop_last else list(range(samples)))


def test_a_loader_that_is_sharded_twice_is_refused():
    loader = prepared(DataLoader(range(8), sampler=EvalSampler(range(8), 2, 0)), 2, 0)
    with pytest.raises(ValueError, match="shards its EvalSampler a second time"):
        real_sample_mask(loader, 0)


class OwnBatches:
    """Batches of the given sizes, in an order that depends on the epoch."""

    def __init__(self, sizes, batch_size=None):
        self.sizes, self.batch_size, self.epoch = sizes, batch_size, 0

    def __len__(self):
        return len(self.sizes)

    def __iter__(self):
        batches = [list(range(*ends)) for ends in pairwise(accumulate(self.sizes, initial=0))]
        if self.batch_size is None:
            random.Random(self.epoch).shuffle(batches)
        return iter(batches)


def real_samples(loaders):
    return sorted(
        sample
        for loader in loaders
        for batch_idx, batch in enumerate(loader)
        for sample in batch[real_sample_mask(loader, batch_idx)].tolist()
    )


@pytest.mark.parametrize("even_batches", [False, True])
def test_the_mask_follows_a_batch_sampler_of_ones_own_through_the_epochs(even_batches):
    for size, number in product((1, 2, 3, 5), range(1, 9)):
        batches = OwnBatches(random.Random(number).choices(range(1, 6), k=number))
        samples = range(sum(batches.sizes))
        plain = DataLoader(samples, batch_sampler=batches)
        loaders = [prepared(plain, size, rank, even_batches=even_batches) for rank in range(size)]
        for batches.epoch in range(2):
            assert real_samples(loaders) == list(samples)


@pytest.mark.parametrize(("split_batches", "even_batches"), list(product([False, True], repeat=2)))
def test_the_mask_of_a_batch_sampler_that_states_its_batch_size(split_batches, even_batches):
    for size, full, rest in product((2, 3), range(5), (1, 4, 6)):
        samples = range(6 * full + rest)
        plain = DataLoader(samples, batch_sampler=OwnBatches([6] * full + [rest], batch_size=6))
        options = {"split_batches": split_batches, "even_batches": even_batches}
        assert real_samples([prepared(plain, size, rank, **options) for rank in range(size)]) == list(samples)


def test_the_mask_of_a_batch_sampler_that_stands_as_the_sampler():
    plain = DataLoader(torch.arange(7), batch_size=None, sampler=BatchSampler(range(7), 2, drop_last=False))
    assert real_samples([prepared(plain, 3, rank) for rank in range(3)]) == list(range(7))


class Unseeded(OwnBatches):
    def __iter__(self):
        self.epoch = random.random()
        return super().__iter__()


@pytest.mark.parametrize(
    ("batches", "message"),
    [(Unseeded([1, 2, 3]), "other sizes at each pass"), (OwnBatches([1, 2, 3], batch_size=3), "loses samples")],
)
def test_batch_samplers_whose_padding_cannot_be_known_are_refused(batches, message):
    loader, before = prepared(DataLoader(range(6), batch_sampler=batches), 2, 0), random.getstate()
    with pytest.raises(ValueError, match=message):
        real_sample_mask(loader, 0)
    assert random.getstate() == before
