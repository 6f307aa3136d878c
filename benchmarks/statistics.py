"""What the statistics cost, beside a plain mean and beside keeping every value. Always on the CPU."""

from collections.abc import Iterator
from functools import partial
from statistics import NormalDist

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import CatMetric

from benchmarks.measure import OURS, STOCK, Setting, race, require_value
from benchmarks.results import Table, Target
from benchmarks.sync import group_label
from ddp_metrics import (
    ConfidenceInterval,
    MeanLoss,
    MetricCollection,
    Quantiles,
    RankSpread,
    StandardDeviation,
    StandardError,
)

KINDS = (StandardDeviation, StandardError, ConfidenceInterval, Quantiles, RankSpread)
SHARES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


def run(setting: Setting) -> Iterator[Table]:
    setting, generator = Setting(torch.device("cpu"), setting.tiny), torch.Generator().manual_seed(0)
    losses = torch.empty(8, 2048).exponential_(0.3, generator=generator)
    mask = torch.arange(2048) < torch.randint(1024, 2049, (8, 1), generator=generator)
    metrics = {kind.__name__: kind() for kind in (MeanLoss, *KINDS)}
    together = MetricCollection(metrics)
    together.update(losses, mask)
    results = together.compute()
    for name, expected in _in_plain_torch(losses.double(), mask).items():
        require_value(name, results[name], expected, 0.01 if name.startswith("Quantiles") else 1e-9)

    metrics = {f"{OURS}, {name}": metric for name, metric in metrics.items()}
    sizes_before = {name: _kibibytes(metric) for name, metric in metrics.items()}
    updates = {name: partial(metric.update, losses, mask) for name, metric in metrics.items()}
    timings = race(updates, setting, rounds=21, calls=100)
    ratios = {name: each.median / timings[f"{OURS}, MeanLoss"].median for name, each in timings.items()}
    sizes = {name: _kibibytes(metric) for name, metric in metrics.items()}
    targets = [
        Target(f"time of {name} over that of MeanLoss", ratios[f"{OURS}, {name}"], "at most", bound)
        for name, bound in {
            "StandardDeviation": 5,
            "StandardError": 5,
            "ConfidenceInterval": 5,
            "Quantiles": 15,
        }.items()
    ]
    targets += [
        Target("growth of the states in KiB", sum(sizes.values()) - sum(sizes_before.values()), "exactly", 0),
        Target("state of Quantiles in KiB", sizes[f"{OURS}, Quantiles"], "under", 128),
    ]
    columns = {"times MeanLoss": ratios, "state in KiB": sizes}
    yield Table("update of the statistics with 8 x 2,048 losses and a mask", timings, columns, targets)


def on_ranks(setting: Setting) -> Iterator[Table]:
    rank, size, rows = dist.get_rank(), dist.get_world_size(), setting.size(1000, 20)
    losses = torch.empty(rows, 1000).exponential_(0.3, generator=torch.Generator().manual_seed(0))
    ours, stock = MetricCollection([kind() for kind in KINDS]), CatMetric(compute_with_cache=False)
    for batch in losses[rank::size].split(10):
        ours.update(batch)
        stock.update(batch.flatten())
    shares = torch.tensor(list(SHARES.values()))

    def gather_and_sort() -> tuple[Tensor, Tensor]:
        values = stock.compute()
        return values.std(), values.quantile(shares)

    results, (spread, quantiles) = ours.compute(), gather_and_sort()
    expected = _in_plain_torch(losses.double(), torch.ones_like(losses, dtype=torch.bool))
    for name in ("StandardDeviation", "StandardError", "ConfidenceInterval/high"):
        require_value(name, results[name], expected[name], 1e-9)
    require_value(STOCK, spread, expected["StandardDeviation"])
    for name, found in zip(SHARES, quantiles, strict=True):
        require_value(OURS, results[f"Quantiles/{name}"], expected[f"Quantiles/{name}"], 0.01)
        require_value(STOCK, found, expected[f"Quantiles/{name}"], 0.01)
    timings = race({OURS: ours.compute, STOCK: gather_and_sort}, setting, rounds=11, calls=3, together=True)
    speedup = Target("speed-up over CatMetric", timings[STOCK].median / timings[OURS].median, "at least", 10)
    title = f"compute() of the five statistics after {losses.numel():,} values on {group_label()}"
    yield Table(title, timings, targets=[speedup])


def _in_plain_torch(losses: Tensor, mask: Tensor) -> dict[str, float]:
    kept, rows = losses[mask], len(losses)
    mean = kept.mean().item()
    error = (((losses - mean) * mask).sum(1).square().sum().item() * rows / (rows - 1)) ** 0.5 / len(kept)
    return {
        "MeanLoss": mean,
        "RankSpread/high": mean,
        "StandardDeviation": kept.std().item(),
        "StandardError": error,
        "ConfidenceInterval/high": mean + NormalDist().inv_cdf(0.975) * error,
        **{f"Quantiles/{name}": kept.quantile(q, interpolation="higher").item() for name, q in SHARES.items()},
    }


def _kibibytes(metric: MeanLoss) -> float:
    """All that it keeps on its device, the latest update's share included."""
    return metric._exact_member.tally.data.nbytes / 1024
