"""Logits that are sharded over the vocabulary, on real ranks."""

import os
import warnings
from math import log

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from benchmarks.sharded import traffic
from ddp_metrics import MetricCollection, TokenAccuracy, TokenEntropy, TokenLoss, token_losses, token_statistics
from ddp_metrics.kernels import paths
from tests.support.simulated_cuda.child import on_simulated_ranks
from tests.support.watch import no_host_sync
from tests.tokens.reference import all_five, assert_right, awkward, expected_five, expected_statistics, sample


def line(device="cpu"):
    return init_device_mesh(device, (dist.get_world_size(),))


def split(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements or [Shard(tensor.ndim - 1)], src_data_rank=None)


def awkward_rows(rank, path, vocabulary, dtype, labels):
    logits, target = (each[:, labels] for each in awkward(vocabulary, dtype))
    expected, sharded = expected_statistics(logits, target), split(logits, line())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paths, "has_cpu_path", path == "cpu")
        patch.setattr(paths, "kernel_device_type", "cpu" if path == "interpreter" else None)
        found = token_statistics(sharded, target)
        assert_right(dict(zip(("losses", "mask"), token_losses(sharded, target), strict=True)), expected)
        assert (paths.LOGITS.on(logits.device) is not None) == (path == "interpreter")
    assert_right(found, expected)
    return sharded.to_local().shape[-1], found.entropy.view(torch.int64)


@pytest.mark.parametrize(
    ("path", "widths", "dtype", "labels"),
    [
        ("cpu", [25, 25, 25], torch.bfloat16, slice(None)),
        ("cpu", [4501, 4500], torch.float32, slice(None)),
        ("cpu", [2, 2, 0], torch.float64, slice(None)),
        ("cpu", [1, 0, 0], torch.float16, slice(None)),
        ("plain", [3, 3, 1], torch.float32, slice(None)),
        ("interpreter", [38, 37], torch.bfloat16, slice(1, None, 2)),
        pytest.param("interpreter", [2, 2, 0], torch.float16, slice(None), marks=pytest.mark.sweep),
        pytest.param("interpreter", [9001, 9000], torch.float32, slice(None), marks=pytest.mark.sweep),
    ],
)
def test_even_uneven_and_empty_shards_give_the_same_bits_on_all_ranks(ranks, path, widths, dtype, labels):
    if path == "interpreter":
        pytest.importorskip("triton")
        if "TRITON_INTERPRET" not in os.environ:
            pytest.skip("the kernels run on the GPU instead")
    results = ranks(len(widths), awkward_rows, path, sum(widths), dtype, labels)
    assert results == [(width, results[0][1]) for width in widths]


def batch():
    logits, target = sample(4, 5, 11, scale=1.0)
    # The second data-parallel rank has far fewer targets.
    target[2:, 2:] = -100
    return logits, target


def beside_data_parallelism(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    logits, target = batch()
    own_logits, own_target = (each.chunk(2)[mesh.get_local_rank("dp")] for each in (logits, target))
    on_both = split(logits, mesh, Shard(0), Shard(2))
    ways = [
        (split(own_logits, mesh["tp"]), own_target),
        (split(own_logits, mesh["tp"]), split(own_target, mesh["tp"], Replicate())),
        (on_both, own_target),
        (on_both, split(target, mesh, Shard(0), Replicate())),
    ]
    results = []
    for preds, labels in ways:
        metrics = all_five(process_group=mesh.get_group("dp"))
        metrics.update(preds[:, :-1], labels[:, 1:])
        results.append((metrics.compute(), metrics["top5"].totals().count))
    return results


def test_tensor_beside_data_parallelism(ranks):
    logits, target = batch()
    expected = pytest.approx(expected_five(logits[:, :-1], target[:, 1:]), rel=1e-6), 2 * 4 + 2 * 1
    assert ranks(4, beside_data_parallelism) == [[expected] * 4] * 4


def counted(rank, is_compiled):
    mesh, (logits, target), found = line(), batch(), []
    alone = init_device_mesh("cpu", (2, 1)).get_group(1)
    cases = [
        (split(logits, mesh), {}),
        (split(logits, mesh, Replicate()), {}),
        (split(logits, mesh), {"process_group": alone}),
        (split(logits, mesh), {"sync_on_compute": False}),
        (logits, {}),
    ]
    for preds, options in cases:
        torch._dynamo.reset()
        metric = TokenLoss(**options)
        update = lambda preds, target: metric.update(preds, target)  # noqa: B023, E731
        (torch.compile(update, backend="eager", fullgraph=True) if is_compiled else update)(preds, target)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            counts = [metric.totals().count.item() for _ in range(2)]
        found.append((counts[1] / (target != -100).sum().item(), ["token 2 times" in str(w.message) for w in caught]))
    return found


@pytest.mark.sweep
@pytest.mark.parametrize("is_compiled", [False, True])
def test_totals_over_ranks_that_share_the_logits_warn_once(ranks, is_compiled):
    assert ranks(2, counted, is_compiled) == [[(2, [True]), (2, [True]), (1, []), (1, []), (2, [])]] * 2


def from_a_parallel_head(rank):
    torch.manual_seed(0)
    head, hidden, target = torch.nn.Linear(4, 11), torch.randn(4, 5, 4), batch()[1]
    expected = expected_statistics(head(hidden), target)
    parallelize_module(head, line(), ColwiseParallel(use_local_output=False))
    assert_right(token_statistics(logits := head(hidden), target), expected)
    with torch.inference_mode():
        assert_right(token_statistics(logits, target), expected)
    assert_right(token_statistics(logits[:0], target[:0]), expected_statistics(torch.zeros(0, 5, 11), target[:0]))
    return logits.to_local().shape[-1]


def test_the_logits_of_a_column_parallel_head(ranks):
    assert ranks(2, from_a_parallel_head) == [6, 5]


def exchanged(rank):
    mesh, sizes = line(), []
    for metrics in (all_five(), MetricCollection([TokenLoss(), TokenEntropy()])):
        for vocabulary in (3, 30_000):
            logits, target = sample(10, vocabulary)
            sharded = split(logits, mesh)
            sizes.append(traffic(lambda: metrics.update(sharded, target), mesh.get_group()))  # noqa: B023
    return sizes


def test_at_most_two_collectives_whatever_the_vocabulary(ranks):
    # Ten tokens, and 8 bytes a number.
    assert ranks(2, exchanged) == [[[80, 560], [80, 560], [480], [480]]] * 2


def compiled(rank):
    torch._dynamo.reset()
    metrics, (logits, target) = all_five(), batch()
    step = torch.compile(lambda logits, target: metrics.update(logits, target), backend="aot_eager", fullgraph=True)
    step(split(logits, line()), target)
    return metrics.compute()


@pytest.mark.sweep
def test_compiled(ranks):
    assert ranks(2, compiled) == [pytest.approx(expected_five(*batch()), rel=1e-6)] * 2


def ignoring_different_labels(rank):
    metrics = MetricCollection({"all": TokenAccuracy(ignore_index=None), "some": TokenAccuracy(ignore_index=2)})
    return metrics(split(torch.zeros(4, 3), line()), torch.tensor([0, 1, 2, 2]))


def test_members_that_ignore_different_labels(ranks):
    assert ranks(2, ignoring_different_labels) == [{"all": 1 / 4, "some": 1 / 2}] * 2


def refusals(rank):
    mesh, metric, labels = line(), TokenLoss(), torch.tensor([0, 4])
    logits, square = split(torch.zeros(2, 5), mesh), init_device_mesh("cpu", (2, 1))
    cases = [
        (logits, labels + 1, r"label 5, which is neither in \[0, 5\)"),
        (logits, labels + rank, "different labels"),
        (logits, labels[:1], r"on this rank do not fit"),
        (DTensor.from_local(logits.to_local(), mesh, [Shard(1)]), labels, "`shape` and `stride`"),
        (DTensor.from_local(torch.zeros(2, 5), square, [Partial(), Shard(1)]), labels, "no placement may be partial"),
        (split(torch.zeros(2, 5), square, Shard(1), Shard(1)), labels, "one dimension of the mesh"),
    ]
    for preds, target, message in cases:
        with pytest.raises(ValueError, match=message):
            metric.update(preds, target)
    metric.update(logits, labels)
    return metric.compute_local(), metric.update_count


def test_bad_input_is_refused_on_all_ranks_and_they_stay_in_step(ranks):
    assert ranks(2, refusals) == [(pytest.approx(log(5)), 1)] * 2


def on_gpus(rank):
    torch.cuda.set_device(rank)
    logits, target = sample(3, 35, dtype=torch.bfloat16)
    sharded, labels, metric = split(logits.cuda(), line("cuda")), target.cuda(), TokenLoss(nonfinite="skip").cuda()
    differing = labels * 0 + rank
    with no_host_sync("cuda"):
        found = token_statistics(sharded, labels)
        metric.update(sharded, differing)
    assert_right(found, expected_statistics(logits, target))
    return paths.describe_path(labels.device), metric.compute_local().isnan().item()


@pytest.mark.sweep
def test_under_nccl_there_is_no_host_sync_and_different_labels_give_nan():
    assert on_simulated_ranks(2, on_gpus) == [("Triton kernels", True)] * 2


@pytest.mark.gpu
def test_on_a_one_rank_nccl_group(ranks):
    assert ranks(1, on_gpus, backend="nccl") == [("Triton kernels", False)]
