"""A DeepSpeed ZeRO loop with the true step total, and the global loss on one line.

torchrun --nproc-per-node 2 examples/deepspeed_loop.py
"""

import argparse

import deepspeed
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from ddp_metrics import MeanLoss, MetricCollection, Perplexity, Reporter, accumulation_windows, optimizer_steps

VOCABULARY, IGNORED, BATCH_SIZE, ACCUMULATION = 32, -100, 8, 4


def ragged_text(samples):
    """Stands in for your data: rows that count upward, with labels that are padded from a random length on."""
    tokens = (torch.randint(VOCABULARY, (samples, 1)) + torch.arange(17)) % VOCABULARY
    labels = tokens[:, 1:].masked_fill(torch.arange(16) > torch.randint(16, (samples, 1)), IGNORED)
    return torch.utils.data.TensorDataset(tokens[:, :-1], labels)


def count_targets(batch):
    return (batch[1] != IGNORED).sum()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--samples", type=int, default=4000)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")

    torch.manual_seed(0)
    dataset = ragged_text(options.samples)
    loader = DataLoader(dataset, BATCH_SIZE, sampler=DistributedSampler(dataset))
    model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY))
    config = {
        "train_micro_batch_size_per_gpu": BATCH_SIZE,
        "gradient_accumulation_steps": ACCUMULATION,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1_000_000},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), 0.01), config=config)

    metrics = MetricCollection({"loss": MeanLoss(), "perplexity": Perplexity()})
    total = optimizer_steps(loader, ACCUMULATION, options.epochs)
    with Reporter(metrics, every=20, total=total, start=engine.global_steps, tokens="loss") as reporter:
        for epoch in range(options.epochs):
            loader.sampler.set_epoch(epoch)
            for batch, scale, is_last in accumulation_windows(
                loader, ACCUMULATION, count_targets, backward_divides=True
            ):
                inputs, labels = (each.to(engine.device, non_blocking=True) for each in batch)
                # Without this, an epoch's short last window would run on into the next epoch.
                engine.set_gradient_accumulation_boundary(is_last)
                losses = nn.functional.cross_entropy(engine(inputs).transpose(1, 2), labels, reduction="none")
                engine.backward(losses.float().sum() * scale)
                engine.step()
                metrics.update(losses, labels != IGNORED)
                reporter.step(engine.global_steps)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
