"""A whole DDP loop: accumulation, grad norm, tokens seen, loss by domain, evaluation, a checkpoint and a resume.

torchrun --nproc-per-node 2 examples/raw_ddp.py

Run it again with more `--steps`, and it goes on from its latest checkpoint.
"""

import argparse
import os
from contextlib import nullcontext
from itertools import count, islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.tensorboard import SummaryWriter

import ddp_metrics as dm

VOCABULARY, IGNORED, ACCUMULATION = 32, -100, 4
DOMAINS = {"ones": 1, "twos": 2}


def ragged_text(samples, domain):
    """Stands in for your data: rows that count upward, with labels that are padded from a random length on."""
    tokens = (torch.randint(VOCABULARY, (samples, 1)) + DOMAINS[domain] * torch.arange(17)) % VOCABULARY
    labels = tokens[:, 1:].masked_fill(torch.arange(16) > torch.randint(16, (samples, 1)), IGNORED)
    return [(*sample, domain) for sample in zip(tokens[:, :-1], labels, strict=True)]


def count_targets(batch):
    return (batch[1] != IGNORED).sum()


def endless(loader):
    for epoch in count():
        loader.sampler.set_epoch(epoch)
        yield from loader


def evaluate(network, loader, reporter, device):
    # Not the DDP wrapper, whose forward may wait for ranks that have run out of batches.
    network.eval()
    for buffer in network.buffers():  # such as BatchNorm's, so that every rank scores the model that rank 0 saves
        dist.broadcast(buffer, src=0)
    with reporter.evaluating(), dm.isolated_rng(), torch.no_grad():
        for inputs, labels, domains in loader:
            losses, mask = dm.token_losses(network(inputs.to(device)), labels.to(device))
            reporter.log("val/loss", losses, weight=mask)
            reporter.log("val/perplexity", losses, weight=mask, transform=torch.exp)
            reporter.log("val/domain", losses, weight=mask, group=domains)
    network.train()


def save(path, step, network, optimizer, metrics):
    saved_metrics = metrics.global_state_dict()  # on every rank
    if dist.get_rank() == 0:
        state = {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "metrics": saved_metrics}
        # In two moves, so that a job that is killed meanwhile keeps its last checkpoint.
        torch.save({"step": step, **state}, partial := path.with_suffix(".partial"))
        partial.replace(path)


def load(path, network, optimizer, metrics):
    saved = torch.load(path, map_location="cpu", weights_only=True)
    network.load_state_dict(saved["network"])
    optimizer.load_state_dict(saved["optimizer"])
    metrics.load_global_state_dict(saved["metrics"])  # on every rank
    return saved["step"]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", type=Path, default="runs/raw_ddp")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")

    torch.manual_seed(0)
    train_set, val_set = ragged_text(1500, "ones") + ragged_text(500, "twos"), ragged_text(101, "ones")
    train_loader = DataLoader(train_set, 8, sampler=DistributedSampler(train_set))
    val_loader = DataLoader(val_set, 8, sampler=dm.EvalSampler(val_set))
    network = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)).to(device)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    # These are metric objects so that a checkpoint can hold them. Any other value needs only `reporter.log`.
    metrics = dm.MetricCollection(
        {
            "loss": dm.MeanLoss(),
            "domain": dm.GroupedMean(list(DOMAINS)),
            "grad_norm": dm.Maximum(),
            "tokens_seen": dm.Total(),
        }
    )
    checkpoint = options.output / "checkpoint.pt"
    step = load(checkpoint, network, optimizer, metrics) if checkpoint.exists() else 0

    writer = SummaryWriter(options.output) if dist.get_rank() == 0 else None
    batches = islice(endless(train_loader), step * ACCUMULATION, options.steps * ACCUMULATION)
    windows = dm.accumulation_windows(batches, ACCUMULATION, count_targets, backward_divides=False)
    with dm.Reporter(metrics, every=10, start=step, total=options.steps, tokens="loss", writer=writer) as reporter:
        for (inputs, labels, domains), scale, is_last in windows:
            inputs, labels = inputs.to(device, non_blocking=True), labels.to(device, non_blocking=True)
            with nullcontext() if is_last else model.no_sync():
                losses = nn.functional.cross_entropy(model(inputs).transpose(1, 2), labels, reduction="none")
                (losses.sum() * scale).backward()
            mask = labels != IGNORED
            metrics.update_each({"loss": (losses, mask), "domain": (losses, mask), "tokens_seen": mask}, group=domains)
            if not is_last:
                continue

            metrics.update_each({"grad_norm": nn.utils.clip_grad_norm_(model.parameters(), 1.0)})
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            reporter.step()
            if step % 20 == 0:
                evaluate(network, val_loader, reporter, device)
            if step % 25 == 0:
                save(checkpoint, step, network, optimizer, metrics)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
