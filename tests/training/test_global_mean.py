from math import inf, isnan, nan

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ddp_metrics import global_mean
from tests.support import regression
from tests.support.watch import collectives, no_host_sync


def wrapped(wrapper):
    network = regression.model()
    if wrapper == "ddp":
        return DistributedDataParallel(network)
    return fully_shard(network, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def train(rank, wrapper, form):
    network = wrapped(wrapper)
    optimizer = torch.optim.SGD(network.parameters(), regression.RATE)
    for batch in regression.batches(rank):
        optimizer.zero_grad()
        if form == "tokens":
            loss = global_mean(regression.losses(network, batch), batch[2])
        elif form == "control":
            loss = regression.batch_mean(network, batch)
        else:
            loss = global_mean(regression.batch_mean(network, batch), batch[2] if form == "mask" else batch[2].sum())
        loss.backward()
        optimizer.step()
    return regression.weights(network)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("form", ["tokens", "count", "mask"])
def test_trains_as_one_process(ranks, wrapper, form):
    assert ranks(2, train, wrapper, form) == [pytest.approx(regression.one_process(1), abs=1e-14)] * 2


def test_the_mean_of_means_does_not(ranks):
    assert ranks(2, train, "ddp", "control")[0] != pytest.approx(regression.one_process(1), abs=1e-2)


def slope(rank, terms):
    """The loss and gradient of w times a sum of means, at w = 1. A NaN stands for a masked element."""
    network = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).double())
    torch.nn.init.ones_(network.module.weight)
    w = network(torch.ones(1, dtype=torch.float64))
    inputs = [torch.tensor(term[rank], dtype=torch.float64) for term in terms]
    with collectives() as issued:
        loss = sum(global_mean(w * x.nan_to_num(), ~x.isnan()) for x in inputs)
        assert issued() == len(terms)
    loss.backward()
    return loss.item(), network.module.weight.grad.item()


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([([1], [3, 3, 3])], 2.5),
        ([([nan, nan], [2, 4])], 3),
        ([([], [2, 4])], 3),
        ([([nan], [nan])], 0),
        ([([1, 1, 1], [5]), ([2], [10, 10, 10])], 10),
    ],
    ids=["ragged", "a masked rank", "an empty rank", "all masked", "two denominators"],
)
def test_known_gradients(ranks, terms, expected):
    assert ranks(2, slope, terms) == [pytest.approx((expected, expected), abs=1e-14)] * 2


def in_pairs(rank):
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    value = torch.tensor(1.0 + rank // 2 * 2, requires_grad=True)
    loss = global_mean(value, 1 + rank // 2 * 2, process_group=group)
    loss.backward()
    return loss.item(), value.grad.item()


def test_a_subgroup(ranks):
    assert ranks(4, in_pairs) == [(2.5, 0.5), (2.5, 0.5), (2.5, 1.5), (2.5, 1.5)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp16_with_a_loss_scale_and_more_tokens_than_fp16_can_count(device):
    losses = torch.full((2**17,), 8.0, dtype=torch.float16, device=device, requires_grad=True)
    mask = torch.ones_like(losses, dtype=torch.bool)
    with no_host_sync(device):
        loss = global_mean(losses, mask)
        (loss * 2**16).backward()
    assert (loss.item(), loss.dtype) == (8, torch.float32)
    assert losses.grad.unique().tolist() == [0.5]


def test_an_all_ignored_cross_entropy_is_harmless():
    logits = torch.zeros(2, 3, requires_grad=True)
    loss = global_mean(torch.nn.functional.cross_entropy(logits, torch.tensor([-100, -100])), 0)
    loss.backward()
    assert loss.item() == 0
    assert not logits.grad.any()


def test_learned_weights_get_their_gradient():
    values, weights = (torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in ([1, 4], [3, 1]))
    assert torch.autograd.gradcheck(global_mean, (values, weights))


def test_a_broken_loss_does_not_look_healthy():
    assert global_mean(torch.tensor([1, inf], requires_grad=True)).item() == inf
    assert isnan(global_mean(torch.tensor([1, nan])))
    assert isnan(global_mean(torch.ones(2), torch.tensor([1, -1])))


def test_it_reads_no_tensor():
    values = torch.ones(4, device="meta", requires_grad=True)
    global_mean(values, torch.ones(4, device="meta")).backward()
    assert values.grad.shape == (4,)


@pytest.mark.sweep
def test_it_compiles_into_one_graph():
    compiled = torch.compile(global_mean, fullgraph=True, backend="aot_eager")
    values = torch.tensor([1.0, 3.0], requires_grad=True)
    loss = compiled(values, torch.tensor([3, 1]))
    loss.backward()
    assert (loss.item(), values.grad.tolist()) == (1.5, [0.75, 0.25])


def compiled_on_ranks(rank):
    compiled = torch.compile(lambda value, weight: global_mean(value, weight), fullgraph=True, backend="aot_eager")
    value = torch.tensor(1.0 + 2 * rank, requires_grad=True)
    loss = compiled(value, torch.tensor(1 + 2 * rank))
    loss.backward()
    return loss, value.grad


@pytest.mark.sweep
def test_it_runs_in_a_compiled_step_on_ranks(ranks):
    assert ranks(2, compiled_on_ranks) == [(2.5, 0.5), (2.5, 1.5)]


def test_the_ambiguous_forms_are_refused():
    with pytest.raises(ValueError, match="Pass the mean"):
        global_mean(torch.ones(2), 2)
