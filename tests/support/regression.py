"""A small ragged regression problem, and what one process learns from it. It uses nothing from the package."""

import torch
from torch import nn

FEATURES, POSITIONS, RATE = 3, 6, 0.1
# The number of targets in each micro-batch of each rank. With windows of two, rank 0 has none in the second, no rank
# has any in the third, and the last is short.
COUNTS = [[1, 5, 0, 0, 0, 0, 2], [6, 2, 3, 6, 0, 0, 5]]


def model(dtype=torch.float64):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(FEATURES, 4), nn.Tanh(), nn.Linear(4, 1)).to(dtype)


def batches(rank, dtype=torch.float64):
    generator = torch.Generator().manual_seed(rank)
    return [
        (
            torch.randn(POSITIONS, FEATURES, generator=generator).to(dtype),
            (torch.randn(POSITIONS, generator=generator) + 2 * rank).to(dtype),
            torch.arange(POSITIONS) < count,
        )
        for count in COUNTS[rank]
    ]


def count(batch):
    return batch[2].sum()


def losses(network, batch):
    return (network(batch[0]).squeeze(-1) - batch[1]) ** 2


def summed(network, batch):
    return (losses(network, batch) * batch[2]).sum()


def batch_mean(network, batch):
    return summed(network, batch) / count(batch).clamp(min=1)


def weights(network):
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in network.parameters()]
    return torch.cat([each.detach().flatten() for each in whole]).tolist()


def one_process(steps, clip=None, size=2, epochs=1, lengths=(7, 7)):
    """The weights after SGD on each window's joined batches, of which each rank has the first `lengths[rank]`."""
    network = model()
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    for start in [*range(0, max(lengths), steps)] * epochs:
        window = [batch for rank in range(size) for batch in batches(rank)[: lengths[rank]][start : start + steps]]
        joined = [torch.cat(parts) for parts in zip(*window, strict=True)]
        optimizer.zero_grad()
        batch_mean(network, joined).backward()
        if clip:
            nn.utils.clip_grad_norm_(network.parameters(), clip)
        optimizer.step()
    return weights(network)
