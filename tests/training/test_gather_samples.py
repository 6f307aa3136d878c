"""Every sample's outputs come back once, whatever loader shared them out."""

from collections import namedtuple
from itertools import islice
from random import Random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler

from ddp_metrics import EvalSampler, SyncError, gather_samples, real_sample_mask
from ddp_metrics.lightning import ExactLogging
from ddp_metrics.sync.groups import ranks_of
from tests.lightning.test_exact_against_stock import PACKAGES, recording_trainer, scripted
from tests.support.simulated_cuda.child import on_simulated_ranks
from tests.support.watch import collectives

Pair = namedtuple("Pair", "left right")


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class SizedStream(Stream):
    def __len__(self):
        return len(self.samples)


def prepared(loader, **options):
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader

    PartialState._reset_state()
    PartialState(cpu=True)
    return prepare_data_loader(loader, torch.device("cpu"), put_on_device=True, **options)


def through_fabric(loader):
    fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp")
    fabric.launch()
    return fabric.setup_dataloaders(loader)


def shuffled(samples):
    (sampler := DistributedSampler(samples, seed=5)).set_epoch(2)
    return sampler


IN_ORDER = {
    "padded": lambda samples, **options: DataLoader(
        samples, sampler=DistributedSampler(samples, shuffle=False), **options
    ),
    "shuffled": lambda samples, **options: DataLoader(samples, sampler=shuffled(samples), **options),
    "unpadded": lambda samples, **options: DataLoader(samples, sampler=EvalSampler(samples), **options),
    "batches as the sampler": lambda samples, batch_size, drop_last=False, **options: DataLoader(
        torch.tensor(samples), None, sampler=BatchSampler(shuffled(samples), batch_size, drop_last), **options
    ),
    "fabric": lambda samples, **options: through_fabric(DataLoader(samples, **options)),
    "shuffled by fabric": lambda samples, **options: through_fabric(DataLoader(samples, shuffle=True, **options)),
    "accelerate": lambda samples, **options: prepared(DataLoader(samples, **options)),
    "accelerate, uneven": lambda samples, **options: prepared(DataLoader(samples, **options), even_batches=False),
    "accelerate, split": lambda samples, batch_size, **options: prepared(
        DataLoader(samples, batch_size * dist.get_world_size(), **options), split_batches=True
    ),
    "dispatched": lambda samples, **options: prepared(DataLoader(samples, **options), dispatch_batches=True),
    "dispatched stream": lambda samples, **options: prepared(DataLoader(Stream(samples), **options)),
    "sharded stream": lambda samples, **options: prepared(
        DataLoader(Stream(samples), **options), dispatch_batches=False
    ),
    "sized sharded stream": lambda samples, **options: prepared(
        DataLoader(SizedStream(samples), **options), dispatch_batches=False
    ),
}
LOADERS = {
    **IN_ORDER,
    "random": lambda samples, **options: prepared(
        DataLoader(samples, sampler=RandomSampler(samples, generator=torch.Generator().manual_seed(0)), **options)
    ),
}


def gathered_and_seen(kind, samples, steps=None, **options):
    loader = LOADERS[kind](range(samples), **options)
    batches = list(loader if steps is None else islice(loader, steps))
    found = gather_samples([{"id": batch, "text": list(map(str, batch.tolist()))} for batch in batches], loader)
    seen = [None] * dist.get_world_size()
    dist.all_gather_object(seen, [batch.tolist() for batch in batches])
    ids = found["id"].tolist() if found else []
    assert ids == [] or found["text"] == list(map(str, ids))
    return ids, seen


def random_passes(rank, kind):
    random, size = Random(f"{kind} {dist.get_world_size()}"), dist.get_world_size()
    # Accelerate cannot dispatch fewer samples than there are ranks.
    least = size if "dispatched" in kind else 1
    for samples, batch_size in [(7, 2), (least, 2), *((random.randint(3, 40), random.randint(1, 6)) for _ in range(6))]:
        ids, _ = gathered_and_seen(kind, samples, batch_size=batch_size)
        assert (ids if kind in IN_ORDER else sorted(ids)) == list(range(samples)), (samples, batch_size)
    for options in ({"drop_last": True}, {"steps": 2}):
        ids, seen = gathered_and_seen(kind, 25, batch_size=4, **options)
        assert sorted(ids) == sorted({sample for of_rank in seen for batch in of_rank for sample in batch})
        assert len(ids) < 25


@pytest.mark.parametrize(
    "size", [pytest.param(1, marks=pytest.mark.sweep), 2, pytest.param(3, marks=pytest.mark.sweep)]
)
@pytest.mark.parametrize("kind", LOADERS)
def test_each_sample_comes_once_and_in_order(ranks, size, kind):
    ranks(size, random_passes, kind)


def with_workers(rank, kind):
    return gathered_and_seen(kind, 11, batch_size=2, num_workers=2, multiprocessing_context="fork")[0]


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["shuffled", "accelerate"])
def test_with_workers(ranks, kind):
    assert ranks(2, with_workers, kind) == [list(range(11))] * 2


def in_random_order(rank):
    return gathered_and_seen("random", 7, batch_size=2)


def test_an_order_that_cannot_be_replayed_is_step_by_step_and_rank_by_rank(ranks):
    ids, (first, second) = ranks(2, in_random_order)[1]
    assert ids == [*first[0], *second[0], *first[1], second[1][0]]


def of_own_streams(rank):
    loader = DataLoader(Stream([[1, 2, 3], [], [10, 10]][rank]), 2)
    return gather_samples(list(loader), loader), gather_samples(list(loader)), gather_samples([])


def test_nothing_is_dropped_from_a_stream_or_without_a_loader(ranks):
    assert ranks(3, of_own_streams) == [([1, 2, 10, 10, 3], [1, 2, 10, 10, 3], [])] * 3


def of_whole_batches(rank):
    batches = [torch.tensor([0, 1]), torch.tensor([2]), torch.tensor([3, 4, 5])]
    loader = DataLoader(batches, None, sampler=shuffled(batches))
    return gather_samples(list(loader), loader)


def test_a_dataset_whose_items_are_batches(ranks):
    assert ranks(2, of_whole_batches) == [list(range(6))] * 2


def mask_of_a_stream(rank):
    loader = LOADERS["dispatched stream"](range(7), batch_size=2)
    real = [batch[real_sample_mask(loader, step)] for step, batch in enumerate(loader)]
    with pytest.raises(ValueError, match="inside the loop"):
        real_sample_mask(loader, 0)
    return real


def test_the_mask_of_a_dispatched_stream(ranks):
    assert ranks(3, mask_of_a_stream) == [[[0, 1], [6]], [[2, 3], []], [[4, 5], []]]


def under_lightning(rank, package, mixins):
    outputs, found = [], []
    loader = DataLoader(range(7), 2)

    def gather(module):
        found.append(gather_samples(outputs, module.trainer.val_dataloaders))

    hooks = {"on_validation_epoch_end": gather, "predict_step": lambda module, batch: {"id": batch}}
    module = scripted(None, lambda module, batch: outputs.append(batch), package, mixins, **hooks)
    runner = recording_trainer(package)
    runner.validate(module, loader, verbose=False)
    return *found, gather_samples(runner.predict(module, loader), runner.predict_dataloaders)["id"]


@pytest.mark.parametrize(("size", "package"), [(2, PACKAGES[1]), (3, PACKAGES[0])])
@pytest.mark.parametrize("mixins", [(ExactLogging,), ()])
def test_the_trainers_own_loaders(ranks, size, package, mixins):
    assert ranks(size, under_lightning, package, mixins) == [(list(range(7)),) * 2] * size


def every_form(rank):
    def entry(ids):
        return {
            "pair": Pair(ids.to(torch.bfloat16).requires_grad_() * 2, (ids > 0, ids.numpy().astype(np.uint16))),
            "names": tuple(map(str, ids.tolist())),
            "words": np.array(["x" * count for count in ids.tolist()]),
            "boxes": [{"corners": torch.full((count, 2), 0.5).T} for count in ids.tolist()],
            "tokens": ids[:, None, None].expand(-1, 1, 1 + int(ids[0])),
            "squeezed": ids.squeeze(),
        }

    loader = DataLoader(range(2), 2, sampler=EvalSampler(range(2)))
    with torch.inference_mode(rank == 1):
        found = gather_samples([entry(ids) for ids in loader], loader, pad=-1)
    doubled, (flags, array) = pair = found.pop("pair")
    assert (type(pair), doubled.dtype, doubled.requires_grad, array.dtype) == (Pair, torch.bfloat16, False, np.uint16)
    return {**found, "words": found["words"].tolist(), "pair": [doubled, flags, array.tolist()]}


def test_the_result_has_the_form_of_an_entry_even_on_a_rank_with_no_batch(ranks):
    expected = {
        "pair": [[0, 2], [False, True], [0, 1]],
        "names": ["0", "1"],
        "words": ["", "x"],
        "boxes": [{"corners": [[], []]}, {"corners": [[0.5], [0.5]]}],
        "tokens": [[[0, -1]], [[1, 1]]],
        "squeezed": [0, 1],
    }
    assert ranks(3, every_form) == [expected] * 3


BAD = {
    "too many entries": (lambda: [torch.ones(2)] * 3, {}, ValueError, "rank 1: `outputs` has 3 entries"),
    "other rows": (lambda: [torch.ones(3)], {}, ValueError, r"rank 1: `outputs\[0\]` has 3 rows"),
    "parts of other lengths": (lambda: [(torch.ones(2), [1])], {}, ValueError, "a row for each sample"),
    "no list": (lambda: torch.ones(2), {}, TypeError, "must be a list"),
    "a number": (lambda: [{"loss": 1.0}], {}, TypeError, r"`outputs\[0\]\['loss'\]` is float"),
    "a changing form": (lambda: [torch.ones(2), [1, 2]], {}, ValueError, "another form"),
    "another rank's form": (lambda: [[1, 2]], {}, ValueError, "different forms"),
    "other shapes on a rank": (lambda: [torch.ones(2, 1), torch.ones(2, 2)], {}, ValueError, "Pass `pad`"),
    "other shapes between ranks": (lambda: [torch.ones(2, 2)], {}, ValueError, "Pass `pad`"),
    "other dimensions": (lambda: [torch.ones(2)], {"pad": 0}, ValueError, "Use a list"),
    "a pad that does not fit": (lambda: [torch.ones(2, 2).byte()], {"pad": -100}, ValueError, "cannot hold"),
    "an item that does not pickle": (lambda: [[lambda: 0, 1]], {}, ValueError, "rank 1: .*(pickle|local object)"),
}


def with_bad_outputs(rank):
    loader = DataLoader(range(8), 2, sampler=EvalSampler(range(8)))
    for outputs, options, error, message in BAD.values():
        with pytest.raises(error, match=message):
            gather_samples(outputs() if rank else [torch.ones(2, 1).byte()], loader, **options)
    same = DataLoader(range(2), 2, sampler=EvalSampler(range(2), 1, 0))
    with pytest.raises(ValueError, match="process_group"):
        gather_samples(list(same), same)
    return gather_samples(list(loader), loader)


def test_bad_outputs_on_one_rank_raise_on_all_and_the_next_call_works(ranks):
    assert ranks(2, with_bad_outputs) == [list(range(8))] * 2


def in_groups(rank):
    group = [dist.new_group([0, 2]), dist.new_group([1])][rank % 2]
    loader = DataLoader(range(3), sampler=DistributedSampler(range(3), group.size(), group.rank()))
    return gather_samples(list(loader), loader, process_group=group)


def test_a_process_group(ranks):
    assert ranks(3, in_groups) == [[0, 1, 2]] * 3


def on_rank_0_alone(rank):
    ranks_of(dist.group.WORLD).timeout = 0.2
    if rank == 0:
        with pytest.raises(SyncError, match=r"gather_samples\(\) has waited 0.2 s for rank 1. Every rank"):
            gather_samples([torch.ones(1)])


def test_a_rank_that_does_not_call_it_is_named(ranks):
    ranks(2, on_rank_0_alone)


def costs(rank, batches):
    pickled = []
    outputs = [{"rows": torch.ones(2, 1000), "items": [torch.ones(1000)] * 2}] * batches
    with pytest.MonkeyPatch.context() as patch, collectives() as issued:
        patch.setattr(torch.Tensor, "__reduce_ex__", lambda *args: pickled.append(args))
        gather_samples(outputs)
    return issued(), len(pickled)


def test_no_tensor_is_pickled_and_the_collectives_do_not_grow_with_the_batches(ranks):
    assert ranks(2, costs, 1) == ranks(2, costs, 50) == [(4, 0)] * 2


def from_gpus(rank):
    torch.cuda.set_device(rank)
    loader = DataLoader(range(3), 2, sampler=shuffled(range(3)))
    rows, items = gather_samples([(batch.cuda(), list(batch.cuda())) for batch in loader], loader)
    return rows.tolist(), [item.tolist() for item in items], rows.device.type, items[0].device.type


@pytest.mark.sweep
def test_tensors_on_a_gpu_come_back_on_the_cpu():
    assert on_simulated_ranks(2, from_gpus) == [([0, 1, 2], [0, 1, 2], "cpu", "cpu")] * 2
