"""Draws docs/pictures/statistics.png from made-up data on four gloo ranks."""

from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing

from ddp_metrics import ConfidenceInterval, Quantiles, RankSpread, StandardDeviation
from ddp_metrics.sync.loopback import host_store, init_group

PICTURE = Path(__file__).parents[2] / "docs" / "pictures" / "statistics.png"
RANKS, STEPS, SLOW_RANK = 4, 40, 3
TASKS = {"code": 0.9, "math": 1.6, "chat": 0.4}


def run(rank: int, port: int) -> None:
    torch.set_num_threads(1)
    init_group("gloo", rank, RANKS, port)
    random = np.random.default_rng(rank)
    gain = ConfidenceInterval(name="loss of new minus old, so far")
    rewards = StandardDeviation(groups=list(TASKS), name="standard deviation of the reward")
    tail, seconds = Quantiles(name="loss of a token"), RankSpread(name="seconds for a forward pass")
    histories = {"gain": [], "tail": [], "seconds": []}
    for step in range(STEPS):
        mask = np.arange(128) < random.integers(16, 129, (8, 1))
        gain.update(random.normal(-0.01, 0.06, (8, 1)) + random.normal(0, 0.3, (8, 128)), mask)
        rewards.update(random.normal(0, list(TASKS.values())), group=list(TASKS))
        shape = 0.8 + 2.5 * np.exp(-step / 8)
        tail.update(random.gamma(shape, 2.0, (8, 128)), mask)
        seconds.update(random.normal(0.2, 0.004) + 0.06 * (rank == SLOW_RANK and step >= 22))
        for history, metric in zip(histories.values(), (gain, tail, seconds), strict=True):
            history.append(metric.compute())
        tail.reset()
        seconds.reset()
    spreads = rewards.compute()
    dist.destroy_process_group()
    if rank == 0:
        draw(
            {
                "Is this gain real?": (gain, histories["gain"]),
                "How spread out are my rewards?": (rewards, spreads),
                "How bad is the tail?": (tail, histories["tail"]),
                "Which rank is slow?": (seconds, histories["seconds"]),
            }
        )


def draw(panels: dict) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.4), layout="constrained")
    for ax, (question, (metric, results)) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        metric.plot(results, ax)
        ax.set_title(question, loc="left")
    figure.axes[0].axhline(0, color="black", linewidth=0.8)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    store = host_store()
    torch.multiprocessing.start_processes(run, (store.port,), RANKS, start_method="fork")
