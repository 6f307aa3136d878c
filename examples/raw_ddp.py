"""A raw DDP loop with gradient accumulation, a progress line, TensorBoard, and validation that counts each sample once.

torchrun --nproc-per-node 2 examples/raw_ddp.py
"""

import argparse
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.tensorboard import SummaryWriter

import ddp_metrics as dm

VOCABULARY, IGNORED, ACCUMULATION = 32, -100, 4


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
    parser.add_argument("--output", default="runs/raw_ddp")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    is_main = dist.get_rank() == 0

    torch.manual_seed(0)
    train_set, val_set = ragged_text(options.samples), ragged_text(101)
    train_loader = DataLoader(train_set, 8, sampler=DistributedSampler(train_set))
    val_loader = DataLoader(val_set, 8, sampler=dm.EvalSampler(val_set))
    network = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)).to(device)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    metrics = dm.MetricCollection({"loss": dm.MeanLoss(), "perplexity": dm.Perplexity()})
    total = dm.optimizer_steps(train_loader, ACCUMULATION, options.epochs)
    writer = SummaryWriter(options.output) if is_main else None
    with dm.Reporter(metrics, every=20, total=total, tokens="loss", writer=writer) as reporter:
        for epoch in range(options.epochs):
            train_loader.sampler.set_epoch(epoch)
            windows = dm.accumulation_windows(train_loader, ACCUMULATION, count_targets, backward_divides=False)
            for batch, scale, is_last in windows:
                inputs, labels = (each.to(device, non_blocking=True) for each in batch)
                with nullcontext() if is_last else model.no_sync():
                    losses = nn.functional.cross_entropy(model(inputs).transpose(1, 2), labels, reduction="none")
                    (losses.sum() * scale).backward()
                metrics.update(losses, labels != IGNORED)
                if is_last:
                    optimizer.step()
                    optimizer.zero_grad()
                    reporter.step()

    perplexity = dm.LogitsPerplexity()
    with dm.isolated_rng(), torch.no_grad():
        for inputs, labels in val_loader:
            # Not the DDP wrapper, whose forward may wait for ranks that have run out of batches.
            perplexity.update(network.eval()(inputs.to(device)), labels.to(device))
    value = perplexity.compute()  # on every rank
    if is_main:
        print(f"validation perplexity {value:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
