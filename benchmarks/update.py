"""The cost of an update, and of a step between reports."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch.profiler import ProfilerActivity, profile
from torchmetrics import MeanMetric

from benchmarks.measure import OURS, STOCK, Setting, race, require_value
from benchmarks.reporting import quiet_reporter
from benchmarks.results import Table, Target
from ddp_metrics import MeanLoss

PEERS = ("torcheval", "ignite")


def missing_peers() -> list[str]:
    return [peer for peer in PEERS if find_spec(peer) is None]


def run(setting: Setting) -> Iterator[Table]:
    loss, count = torch.tensor(2.5, device=setting.device), torch.tensor(100, device=setting.device)
    yield _scalars(setting, loss, count)

    calls = {name: partial(metric, loss, count) for name, metric in _means(setting).items()}
    for name, call in calls.items():
        require_value(name, call(), 2.5)
    table = Table("metric(loss, count)", race(calls, setting, rounds=21, calls=200))
    yield _with_cpu_target(table, setting, 10)

    losses = torch.rand(8, 2048, device=setting.device)
    mask = torch.rand_like(losses) < 0.8
    means = _means(setting)
    updates = {name: partial(metric.update, losses, mask) for name, metric in means.items()}
    for name, update in updates.items():
        update()
        require_value(name, means[name].compute(), _mean(losses, mask))
    table = Table("update(losses, mask), 8 x 2,048", race(updates, setting, rounds=21, calls=200))
    yield _with_cpu_target(table, setting, 1.5)

    with quiet_reporter(MeanLoss(sync_on_compute=False), every=10**9) as reporter:
        timings = race({OURS: reporter.step}, setting, rounds=21, calls=10_000)
    yield Table(
        "Reporter.step() between reports", timings, targets=[Target("us", timings[OURS].host * 1e6, "under", 2)]
    )


def _mean(losses: torch.Tensor, mask: torch.Tensor) -> float:
    return losses[mask].double().mean().item()


def _means(setting: Setting) -> dict:
    kinds = {OURS: MeanLoss, STOCK: MeanMetric}
    return {name: kind(sync_on_compute=False).to(setting.device) for name, kind in kinds.items()}


def _with_cpu_target(table: Table, setting: Setting, times: float, goal: float | None = None) -> Table:
    if not setting.on_gpu:
        speedup = table.timings[STOCK].median / table.timings[OURS].median
        table.targets.append(Target("speed-up over MeanMetric", speedup, "at least", times, goal))
    return table


def _scalars(setting: Setting, loss: torch.Tensor, count: torch.Tensor) -> Table:
    contenders = {name: (metric.update, metric.compute) for name, metric in _means(setting).items()}
    if "torcheval" not in missing_peers():
        from torcheval.metrics import Mean

        mean = Mean(device=setting.device)
        contenders["torcheval"] = lambda loss, count: mean.update(loss, weight=count), mean.compute
    if "ignite" not in missing_peers():
        from ignite.metrics import Average

        # It takes no weight, so it does less than the others. Its compute() would involve the other ranks.
        average = Average(device=setting.device)
        contenders["ignite"] = lambda loss, _: average.update(loss), lambda: average.accumulator / average.num_examples
    for name, (update, compute) in contenders.items():
        update(loss, count)
        update(loss * 2, count * 3)
        require_value(name, compute(), 3.75 if name == "ignite" else 4.375)
    updates = {name: partial(update, loss, count) for name, (update, _) in contenders.items()}
    timings = race(updates, setting, rounds=21, calls=500)

    table = _with_cpu_target(Table("update(loss, count)", timings), setting, 15, goal=20)
    if setting.on_gpu:
        launches = {name: _launches(update) for name, update in updates.items()}
        syncs = {name: _host_syncs(update) for name, update in updates.items()}
        table.columns = {"launches": launches, "host syncs": syncs}
        speedup = timings[STOCK].host / timings[OURS].host
        table.targets += [
            Target("speed-up over MeanMetric in host time", speedup, "at least", 5, goal=10),
            Target("launches", launches[OURS], "exactly", 1),
            Target("host syncs", syncs[OURS], "exactly", 0),
        ]
    elif peers := [timings[peer].median for peer in PEERS if peer in timings]:
        table.targets.append(Target("speed-up over the faster peer", min(peers) / timings[OURS].median, "at least", 2))
    return table


def _launches(work: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in trace.events())


def _host_syncs(work: Callable[[], object]) -> int:
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(each.message) for each in caught)
