"""Trains the regression problem under a real framework. torchrun starts it, and rank 0 prints the results as JSON."""

import json
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from ddp_metrics import MeanLoss, Reporter, accumulation_windows, lockstep, real_sample_mask
from tests.support import regression

STEPS = 2
UNEVEN = (7, 3)


def scaled(network, batch, scale, method):
    return regression.batch_mean(network, batch) if method == "control" else regression.summed(network, batch) * scale


def under_accelerate():
    from accelerate import Accelerator

    accelerator, results = Accelerator(cpu=True, gradient_accumulation_steps=STEPS), {}
    dealt = [batch for pair in zip(regression.batches(0), regression.batches(1), strict=True) for batch in pair]
    for method in ("windows", "control"):
        network = regression.model()
        network, optimizer, loader = accelerator.prepare(
            network,
            torch.optim.SGD(network.parameters(), regression.RATE),
            DataLoader(dealt, collate_fn=lambda samples: samples[0]),
        )
        for batch, scale, is_last in accumulation_windows(loader, STEPS, regression.count, backward_divides=True):
            accelerator.sync_gradients = is_last
            accelerator.backward(scaled(network, batch, scale, method))
            if is_last:
                accelerator.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        results[method] = regression.weights(network)

    score, loader = MeanLoss(), accelerator.prepare(DataLoader([9.0, 0.0, 0.0], batch_size=2))
    for batch_idx, batch in enumerate(loader):
        score.update(batch, real_sample_mask(loader, batch_idx))
    results["score"] = score.compute().item()

    masked, unmasked = MeanLoss(), MeanLoss()
    loader = accelerator.prepare(DataLoader([9.0] + [0.0] * 5, batch_sampler=[[0], [1, 2, 3], [4, 5]]))
    for batch_idx, batch in enumerate(loader):
        masked.update(batch, real_sample_mask(loader, batch_idx))
        unmasked.update(batch)
    results["own batches"] = [masked.compute().item(), unmasked.compute().item()]

    network = regression.model()
    network, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters(), regression.RATE))
    stream = iter(regression.batches(dist.get_rank())[: UNEVEN[dist.get_rank()]])
    windows = accumulation_windows(
        lockstep(stream), STEPS, lambda step: regression.count(step[0]) * step[1], backward_divides=True
    )
    for (batch, is_real), scale, is_last in windows:
        accelerator.sync_gradients = is_last
        accelerator.backward(regression.summed(network, batch) * scale * is_real)
        optimizer.step()
        optimizer.zero_grad()
    return {**results, "uneven": regression.weights(network)}


def under_deepspeed():
    import deepspeed

    deepspeed.init_distributed("gloo")
    results = {}
    for method, stage in [("stage 1", 1), ("stage 2", 2), ("stage 3", 3), ("control", 2)]:
        network = regression.model(torch.float32)
        engine = deepspeed.initialize(
            model=network,
            optimizer=torch.optim.SGD(network.parameters(), regression.RATE),
            config={
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": STEPS,
                "gradient_clipping": 0.5,
                "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
                "zero_allow_untested_optimizer": True,
            },
        )[0]
        batches, tokens, reports = regression.batches(dist.get_rank(), torch.float32), MeanLoss(), []
        with Reporter(tokens, every=3, on_report=reports.append) as reporter:
            for batch, scale, is_last in accumulation_windows(batches, STEPS, regression.count, backward_divides=True):
                engine.set_gradient_accumulation_boundary(is_last)
                engine.backward(scaled(engine, batch, scale, method))
                engine.step()
                reporter.step(engine.global_steps)
        with deepspeed.zero.GatheredParameters(list(network.parameters()), enabled=stage == 3):
            results[method] = regression.weights(network)
        results["reported steps"] = [report.step for report in reports]
    return results


if __name__ == "__main__":
    found = {"accelerate": under_accelerate, "deepspeed": under_deepspeed}[sys.argv[1]]()
    if dist.get_rank() == 0:
        print(f"\nRESULT {json.dumps(found)}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
