import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from ddp_metrics import accumulation_windows
from tests.support import regression
from tests.support.watch import collectives, no_host_sync
from tests.training.test_global_mean import wrapped


def train(rank, wrapper, steps, clip, control=False):
    network = wrapped(wrapper)
    optimizer = torch.optim.SGD(network.parameters(), regression.RATE)
    without_length = iter(regression.batches(rank))
    for batch, scale, is_last in accumulation_windows(without_length, steps, regression.count, backward_divides=False):
        with nullcontext() if is_last or wrapper == "fsdp" else network.no_sync():
            loss = (
                regression.batch_mean(network, batch) / steps if control else regression.summed(network, batch) * scale
            )
            loss.backward()
        if is_last:
            if clip:
                # In two steps, because `clip_grad_norm_` of shards is not exact in torch 2.8.
                norm = torch.nn.utils.get_total_norm([each.grad for each in network.parameters()])
                torch.nn.utils.clip_grads_with_norm_(
                    network.parameters(), clip, norm.full_tensor() if wrapper == "fsdp" else norm
                )
            optimizer.step()
            optimizer.zero_grad()
    return regression.weights(network)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize(("steps", "clip"), [(1, None), (2, None), (2, 0.5), (100, None)])
def test_trains_as_one_process(ranks, wrapper, steps, clip):
    expected = pytest.approx(regression.one_process(steps, clip), abs=1e-14)
    assert ranks(2, train, wrapper, steps, clip) == [expected] * 2


def test_the_mean_of_means_does_not(ranks):
    assert ranks(2, train, "ddp", 2, None, True)[0] != pytest.approx(regression.one_process(2), abs=1e-2)


@pytest.mark.parametrize("backward_divides", [False, True])
@pytest.mark.parametrize(("batches", "gradients"), [([[1], [3, 3, 3]], [2.5]), ([[1], [3], [4]], [2, 4])])
def test_known_gradients(batches, gradients, backward_divides):
    w, found = torch.ones((), requires_grad=True), []
    for batch, scale, is_last in accumulation_windows(batches, 2, len, backward_divides=backward_divides):
        (w * sum(batch) * scale / (2 if backward_divides else 1)).backward()
        if is_last:
            found.append(w.grad.item())
            w.grad = None
    assert found == gradients


def two_denominators(rank):
    batches = [[([1, 1], [2]), ([1], [])], [([5], [10]), ([], [10, 10])]][rank]
    gradient = 0
    with collectives() as issued:
        windows = accumulation_windows(batches, 2, lambda batch: tuple(map(len, batch)), backward_divides=False)
        for (graphs, atoms), (per_graph, per_atom), _ in windows:
            gradient += sum(graphs) * per_graph + sum(atoms) * per_atom
        return gradient, issued()


def test_two_denominators_take_one_collective(ranks):
    gradients, issued = zip(*ranks(2, two_denominators), strict=True)
    assert (sum(gradients) / 2, issued) == (10, (1, 1))


def scale_in_a_subgroup(rank):
    group = [dist.new_group(members) for members in ([0], [1, 2])][rank > 0]
    (only,) = accumulation_windows([[4, 1, 15][rank]], 1, int, backward_divides=False, process_group=group)
    return only.scale


def test_the_scale_undoes_the_average_over_the_group_and_not_the_world(ranks):
    assert ranks(3, scale_in_a_subgroup) == [1 / 4, 2 / 16, 2 / 16]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp16_with_a_loss_scaler_and_large_counts(device):
    w = torch.ones((), device=device, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([w], 1.0), torch.amp.GradScaler(device, init_scale=2.0**12)
    batches = [torch.full((size,), x, dtype=torch.float16, device=device) for size, x in [(2**16, 1), (3 * 2**16, 3)]]
    with no_host_sync(device):
        windows = list(accumulation_windows(batches, 2, lambda batch: (batch > 0).sum(), backward_divides=False))
    for batch, scale, _ in windows:
        scaler.scale((w.half() * batch).sum(dtype=torch.float32) * scale).backward()
    scaler.step(optimizer)
    assert w.item() == 1 - 2.5


def test_at_most_one_window_is_held():
    alive, most = weakref.WeakSet(), 0

    def source():
        nonlocal most
        for _ in range(10):
            box = [torch.ones(1)]
            alive.add(box[0])
            most = max(most, len(alive))
            yield box.pop()

    for micro_batch in accumulation_windows(source(), 3, len, backward_divides=False):
        del micro_batch
    assert most == 3


def test_it_reads_no_tensor():
    (only,) = accumulation_windows([torch.ones(3, device="meta")], 2, torch.sum, backward_divides=False)
    assert only.scale.is_meta


@pytest.mark.parametrize(
    ("steps", "count", "divides", "message"),
    [
        (0, len, False, "`steps` must be at least 1"),
        (2, 5, False, "`count` must be a function"),
        (2, len, 1, "True or"),
    ],
)
def test_bad_arguments_raise_at_once(steps, count, divides, message):
    with pytest.raises((TypeError, ValueError), match=message):
        accumulation_windows([], steps, count, backward_divides=divides)


@pytest.mark.parametrize(
    ("counts", "message"),
    [([1, None], "got None"), ([1, -1], "not negative"), ([1, (1, 2)], "one length"), ([(), ()], "one length")],
)
def test_bad_counts(counts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(accumulation_windows(counts, 2, lambda batch: batch, backward_divides=False))
