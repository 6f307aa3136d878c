import pickle
from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.distributed.device_mesh import init_device_mesh

from ddp_metrics import LogitsPerplexity, MeanLoss, MetricCollection, SyncError, token_losses
from tests.support.programs import finish, python, start, torchrun
from tests.support.ranks import free_port


def tensor_parallel_pairs(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    metric = MeanLoss(process_group=mesh.get_group("dp"))
    metrics = MetricCollection(
        {"ours": MeanLoss(), "stock": torchmetrics.SumMetric()}, process_group=mesh.get_group("dp")
    )
    metric.update(rank // 2, 3)
    metrics.update(3.0)
    resumed = deepcopy(metric)
    resumed.load_global_state_dict(metric.global_state_dict())
    copies = [metric, deepcopy(metric), pickle.loads(pickle.dumps(metric)), resumed]
    return (
        [each.totals() for each in copies],
        metrics.clone().compute(),
        metrics["stock"].compute(),
        pickle.dumps(metric),
    )


def compute_unpickled(rank, pickled):
    with pytest.raises(SyncError, match=r"pickled with a process group of ranks \[0, 2\]"):
        pickle.loads(pickled).compute()
    return pickle.loads(pickled).compute_local()


def test_a_data_parallel_subgroup_counts_replicas_once(ranks):
    results = ranks(4, tensor_parallel_pairs)
    assert [each[:3] for each in results] == [([(3, 6, 0)] * 4, {"ours": 3, "stock": 6}, 6)] * 4
    assert ranks(1, compute_unpickled, results[2][3]) == [1]


def outsider(rank):
    metric = MeanLoss(process_group=dist.new_group([0, 1]))
    metric.update(rank)
    if rank < 2:
        return metric.compute()
    for call in (metric.compute, metric.compute_async, metric.totals, MetricCollection([metric]).compute):
        with pytest.raises(SyncError, match="Rank 2 is not a member"):
            call()
    with pytest.raises(TypeError, match="`process_group` must be a ProcessGroup"):
        MeanLoss(process_group=[0, 1]).compute()
    return metric.compute_local()


def test_a_non_member_gets_a_clear_error(ranks):
    assert ranks(3, outsider) == [0.5, 0.5, 2]


def dtensors(rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = init_device_mesh("cpu", (2,))

    def placed(local, placement):
        return DTensor.from_local(local, mesh, [placement])

    metric, perplexity = MeanLoss(), LogitsPerplexity()
    metric.update(placed(torch.tensor(2.0), Replicate()), placed(torch.tensor(3), Replicate()))
    metric.update(placed(torch.tensor(1.0), Partial()).redistribute(placements=[Replicate()], async_op=True))
    for placement in (Partial(), Shard(0)):
        with pytest.raises(ValueError, match=r"`value` is a DTensor .*full_tensor"):
            metric.update(placed(torch.ones(2), placement))
    labels = torch.zeros(3, dtype=torch.long)
    perplexity.update(placed(torch.zeros(3, 4), Replicate()), placed(labels, Replicate()))
    assert token_losses(placed(torch.zeros(3, 4), Shard(1)), labels)[0].exp().tolist() == pytest.approx([8] * 3)
    return metric.totals(), perplexity.compute()


def test_dtensors(ranks):
    assert ranks(2, dtensors) == [((16, 8, 0), pytest.approx(4))] * 2


def under_fsdp2(rank):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import Replicate

    with torch.device("meta"):
        model = torch.nn.Linear(4, 1, bias=False)
        model.loss, model.norm = MeanLoss(), MeanLoss()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.to_empty(device="cpu")
    torch.nn.init.ones_(model.weight)
    loss = model(torch.full((1, 4), 1.0 + 2 * rank)).sum()
    loss.backward()
    model.loss.update(loss, 257 * (1 + 2 * rank))
    # Older versions of torch leave the norm as a partial result.
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 100)
    model.norm.update(norm.redistribute(placements=[Replicate()]))
    return model.loss.totals(), model.norm.compute() / model.weight.grad.full_tensor().norm()


def test_under_fsdp2(ranks):
    assert ranks(2, under_fsdp2) == [((257 * 40, 257 * 4, 0), 1)] * 2


TWO_NODES = """
import torch.distributed as dist
from ddp_metrics import MeanLoss, SyncError

dist.init_process_group("gloo")
rank = dist.get_rank()
metrics = [MeanLoss() for _ in range(2)]
metrics[0].update(1 + 2 * rank, 1 + 2 * rank)
try:
    metrics[rank].compute()
except SyncError:
    print("refused, then", metrics[0].compute().item())
dist.destroy_process_group()
"""


@pytest.mark.sweep
def test_across_two_torchrun_agents_with_the_code_in_different_folders(tmp_path):
    port, agents = free_port(), []
    for node in range(2):
        script = tmp_path / f"node{node}" / "train.py"
        script.parent.mkdir()
        script.write_text(TWO_NODES)
        agents.append(start(*torchrun(1, port), "--nnodes=2", f"--node-rank={node}", script))
    assert [finish(agent).stdout.splitlines()[-1] for agent in agents] == ["refused, then 2.5"] * 2


ENDS_WITH_A_REDUCTION = """
import os, signal, sys, torch, torch._dynamo, torch.distributed as dist, ddp_metrics

def main(rank, path, attempt):
    dist.init_process_group("gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    ddp_metrics.MeanLoss(check_ranks=False).compute() if attempt % 2 else ddp_metrics.global_mean(1.0)
    dist.destroy_process_group()

for attempt in range(60):
    for rank in (0, 1):
        if os.fork() == 0:
            signal.alarm(30)
            main(rank, f"{sys.argv[1]}/{attempt}", attempt)
            os._exit(0)
    assert [os.wait()[1] for _ in (0, 1)] == [0, 0]
print("all ended")
"""


@pytest.mark.sweep
def test_a_ddp_program_that_ends_with_a_reduction_does_not_hang(tmp_path):
    # It is a race, which about one run in six loses unless the works are kept.
    assert python("-c", ENDS_WITH_A_REDUCTION, tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}).stdout.endswith(
        "all ended\n"
    )


FORKS_AFTER_A_GROUP_HAS_ENDED = """
import gc, os, signal, torch.distributed as dist, ddp_metrics as dm
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
gc.disable()
dm.MeanLoss(process_group=dist.new_group()).compute()
dist.destroy_process_group()
if not (worker := os.fork()):
    signal.alarm(5)
    gc.collect()
    os._exit(0)
print(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
"""


@pytest.mark.sweep
def test_a_forked_worker_survives_the_garbage_of_a_destroyed_group():
    assert python("-c", FORKS_AFTER_A_GROUP_HAS_ENDED).stdout.splitlines()[-1] == "0"
