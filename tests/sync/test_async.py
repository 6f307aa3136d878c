from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torchmetrics

from ddp_metrics import Maximum, MeanLoss, MetricCollection, SyncError
from tests.support.watch import collectives, no_host_sync


def late_peer(rank):
    store = dist.distributed_c10d._get_default_store()
    metrics = MetricCollection({"loss": MeanLoss(), "stock": torchmetrics.SumMetric(), "worst": Maximum()})
    # Rank 1 does not begin until rank 0 has started everything, so a call that blocked would hang.
    if rank == 1:
        store.wait(["rank 0 is through"])
    handles = []
    for step in range(3):
        metrics.update(step + rank)
        handles.append(metrics.compute_async())
        metrics.reset()
    if rank == 0:
        assert not handles[0].done()
        store.set("rank 0 is through", "")
    with collectives() as issued:
        values = [handle.result() for handle in reversed(handles)][::-1]
        return values, metrics.last_computed, handles[0].result(), handles[0].done(), issued()


def test_several_in_flight_behind_a_late_peer(ranks):
    values = [{"loss": step + 0.5, "stock": 2 * step + 1, "worst": step + 1} for step in range(3)]
    assert ranks(2, late_peer) == [(values, values[2], values[0], True, 0)] * 2


def swapped(rank, blocking):
    metrics = [MeanLoss(name=name, check_ranks=False) for name in "ab"]
    metrics[0].update(1.0)
    metrics[1].update(100.0)
    for metric in metrics[:: 1 - 2 * rank]:
        with pytest.raises(SyncError, match=f"'{metric.name}' was reduced with something else"):
            metric.compute() if blocking else metric.compute_async().result()
    return metrics[0].last_computed, metrics[0].compute()


@pytest.mark.parametrize("blocking", [False, True])
def test_the_fingerprint_catches_swapped_metrics_of_one_size(ranks, blocking):
    assert ranks(2, swapped, blocking) == [(None, 1)] * 2


def with_a_member_that_syncs_by_itself(rank):
    metrics = MetricCollection({"seen": torchmetrics.CatMetric()}, name=f"of rank {rank}")
    metrics.update(1.0)
    with collectives() as issued, pytest.raises(SyncError, match="different metrics"):
        metrics.compute_async()
    return issued()


def test_a_member_that_syncs_by_itself_is_checked_first(ranks):
    # No fingerprint travels with its own collectives, so nothing else would notice.
    assert ranks(2, with_a_member_that_syncs_by_itself) == [0, 0]


def on_cuda(rank):
    torch.cuda.set_device(0)
    metrics = MetricCollection({"loss": MeanLoss(), "worst": Maximum(), "idle": MeanLoss(), "one rank": MeanLoss()})
    loss = torch.tensor(1.0 + rank, device="cuda")
    for name in ("loss", "worst", *["one rank"] * (rank == 0)):
        metrics[name].update(loss)
    assert metrics["one rank"].compute() == 1
    metrics.compute()
    # gloo stages CUDA tensors through the host by design, in its own thread.
    with no_host_sync("cuda") if dist.get_backend() == "nccl" else nullcontext(), collectives() as issued:
        blocking, pending = metrics.compute(), metrics.compute_async()
        metrics.reset()
        count = issued()
    return [(values["loss"], values["worst"]) for values in (blocking, pending.result())], count


@pytest.mark.gpu
@pytest.mark.parametrize(("backend_name", "size", "expected"), [("nccl", 1, (1, 1)), ("gloo", 2, (1.5, 2))])
def test_on_cuda(ranks, backend_name, size, expected):
    assert ranks(size, on_cuda, backend=backend_name) == [([expected] * 2, 4)] * size
