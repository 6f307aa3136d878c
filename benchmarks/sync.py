"""What compute() costs across ranks, beside a stock collection and the floor: one bare all-reduce."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torchmetrics

from benchmarks.measure import OURS, STOCK, Setting, race, require_value
from benchmarks.results import Table, Target
from ddp_metrics import MeanLoss, MetricCollection

UNCHECKED = f"{OURS}, no rank check"
FLOOR = "bare all-reduce"


def run(setting: Setting) -> Iterator[Table]:
    for members in (1, 16, setting.size(256, 20)):
        table = measure(setting, members, with_stock=True)
        table.targets.append(Target("collectives", table.columns["collectives"][OURS], "exactly", 1))
        if members == 16:
            speedup = table.timings[STOCK].median / table.timings[OURS].median
            table.targets += [
                Target("speed-up over a stock collection", speedup, "at least", 10 if setting.on_gpu else 25),
            ]
        yield table


def group_label() -> str:
    size, backend = dist.get_world_size(), dist.get_backend()
    return f"{size} {backend} ranks" if size > 1 else f"a one-rank {backend} group (no traffic, no rank check)"


def measure(setting: Setting, members: int, *, with_stock: bool) -> Table:
    rank, size, names = dist.get_rank(), dist.get_world_size(), [f"m{index}" for index in range(members)]
    collections = {
        OURS: MetricCollection({name: MeanLoss() for name in names}),
        UNCHECKED: MetricCollection({name: MeanLoss() for name in names}, check_ranks=False),
    }
    if with_stock:
        stock = {name: torchmetrics.MeanMetric(compute_with_cache=False) for name in names}
        collections[STOCK] = torchmetrics.MetricCollection(stock, compute_groups=False)
    for contender, collection in collections.items():
        collection.to(setting.device).update(torch.tensor(rank + 1.0, device=setting.device), rank + 1)
        for value in collection.compute().values():
            # The sum of the squares up to `size`, over the sum of the numbers.
            require_value(contender, value, (2 * size + 1) / 3)
    payload = torch.zeros(3 * members, dtype=torch.float64, device=setting.device)
    work = {**{name: each.compute for name, each in collections.items()}, FLOOR: lambda: dist.all_reduce(payload)}
    issued = {name: _collectives(compute) for name, compute in work.items()}
    timings = race(work, setting, rounds=15, calls=max(2, min(40, 320 // members)), together=True)
    return Table(f"compute() of {members} on {group_label()}", timings, {"collectives": issued})


def _collectives(work: Callable[[], object]) -> int:
    """By the process group's own counter, so it shows that they were really issued."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    work()
    return dist.group.WORLD._get_sequence_number_for_group() - before
