import json
import re

import pytest
from torch.utils.data import DataLoader

from ddp_metrics import EvalSampler, real_sample_mask
from tests.support import regression
from tests.support.programs import python, torchrun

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
