"""What collections, extremes, many groups or keys, and a user's own metric cost. Always on the CPU."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import exp

import torch
import torch.distributed as dist
import torchmetrics
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score, MulticlassPrecision, MulticlassRecall

from benchmarks.measure import OURS, STOCK, Setting, Timing, race, require_value
from benchmarks.results import Table, Target
from benchmarks.sync import group_label
from ddp_metrics import ExactMetric, GroupedMean, KeyedMean, Maximum, MeanLoss, MetricCollection, Perplexity

NOISE = 1.2
"""The most that equal work may seem to cost, as a multiple of its rival's time."""
COLLECTIONS = {OURS: MetricCollection, STOCK: torchmetrics.MetricCollection}
BASES = {OURS: ExactMetric, STOCK: torchmetrics.Metric}


class ErrorRate:
    """The body of a user's metric, for either base class."""

    full_state_update = False

    def __init__(self, **options):
        super().__init__(**options)
        self.add_state("errors", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("words", torch.tensor(0.0), dist_reduce_fx="sum")

    def compute(self):
        return self.errors / self.words


class InPlace(ErrorRate):
    def update(self, errors, words):
        self.errors += errors
        self.words += words


class Rebinding(ErrorRate):
    def update(self, errors, words):
        self.errors = self.errors + errors
        self.words = self.words + words


def run(setting: Setting) -> Iterator[Table]:
    setting = Setting(torch.device("cpu"), setting.tiny)
    yield _three_means(setting)
    yield _maximum(setting)
    yield from _classification_members(setting)
    yield from _regression_members(setting)
    yield _many_groups(setting)
    yield _many_keys(setting)
    yield from _users_metric(setting, InPlace, "x += y")
    yield from _users_metric(setting, Rebinding, "x = x + y")


def on_ranks(setting: Setting) -> Iterator[Table]:
    rank, size = dist.get_rank(), dist.get_world_size()
    collections = {}
    for name, base in BASES.items():
        kind = _on_base(InPlace, base)
        members = {f"m{index}": kind(compute_with_cache=False) for index in range(16)}
        # Compute groups would take the members for one, since they are fed alike.
        collections[name] = COLLECTIONS[name](members, **({"compute_groups": False} if name == STOCK else {}))
        collections[name].update(torch.tensor((rank + 1.0) ** 2), torch.tensor(rank + 1.0))
        # The sum of the squares up to `size`, over the sum of the numbers.
        _require_values(name, collections[name].compute(), dict.fromkeys(members, (2 * size + 1) / 3))
    computes = {name: collection.compute for name, collection in collections.items()}
    timings = race(computes, setting, rounds=15, calls=20, together=True)
    target = Target("speed-up over torchmetrics.Metric", _ratio(timings, STOCK, OURS), "at least", 10)
    yield Table(f"compute() of 16 of a user's metrics on {group_label()}", timings, targets=[target])


def _three_means(setting: Setting) -> Table:
    loss, count = torch.tensor(2.5), torch.tensor(100)
    one, three = MeanLoss(), MetricCollection({"a": MeanLoss(), "b": MeanLoss(), "perplexity": Perplexity()})
    for metric in (one, three):
        metric.update(loss, count)
        metric.update(loss * 2, count * 3)
    require_value(OURS, one.compute(), 4.375)
    _require_values(OURS, three.compute(), {"a": 4.375, "b": 4.375, "perplexity": exp(4.375)})
    updates = {"one mean": partial(one.update, loss, count), "3 means": partial(three.update, loss, count)}
    return _growth("update(loss, count) of a collection", updates, setting, calls=500, at_most=2.5)


def _maximum(setting: Setting) -> Table:
    metrics = {OURS: Maximum(), STOCK: torchmetrics.MaxMetric()}
    for name, metric in metrics.items():
        for value in (1.5, 4.0, 2.5):
            metric.update(torch.tensor(value))
        require_value(name, metric.compute(), 4.0)
    updates = {name: partial(metric.update, torch.tensor(2.5)) for name, metric in metrics.items()}
    timings = race(updates, setting, rounds=21, calls=500)
    target = Target("speed-up over MaxMetric", _ratio(timings, STOCK, OURS), "at least", 3)
    return Table("Maximum.update(scalar)", timings, targets=[target])


def _classification_members(setting: Setting) -> Iterator[Table]:
    def members():
        kinds = {"accuracy": MulticlassAccuracy, "precision": MulticlassPrecision}
        kinds |= {"recall": MulticlassRecall, "f1": MulticlassF1Score}
        return {name: kind(num_classes=10) for name, kind in kinds.items()}

    # Each odd class is taken for the even one below it. That has recall 1 and precision 1/2, and the odd one neither.
    target = torch.arange(250) % 10
    preds = torch.nn.functional.one_hot(target - target % 2, 10).float()
    expected = {"accuracy": 1 / 2, "precision": 1 / 4, "recall": 1 / 2, "f1": 1 / 3}
    return _stock_members("4 stock classification members", members, (preds, target), expected, setting)


def _regression_members(setting: Setting) -> Iterator[Table]:
    def members():
        return {"squared": torchmetrics.MeanSquaredError(), "absolute": torchmetrics.MeanAbsoluteError()}

    target = torch.arange(256.0)
    preds = target + torch.tensor([1.0, -3.0]).repeat(128)
    expected = {"squared": (1 + 9) / 2, "absolute": (1 + 3) / 2}
    return _stock_members("2 stock members that share no update", members, (preds, target), expected, setting)


def _stock_members(
    what: str, members: Callable[[], dict], batch: tuple, expected: Mapping[str, float], setting: Setting
) -> Iterator[Table]:
    collections = {name: kind(members()) for name, kind in COLLECTIONS.items()}
    for name, collection in collections.items():
        # A stock collection forms its compute groups in the first update, and uses them from the second.
        collection.update(*batch)
        collection.update(*batch)
        _require_values(name, collection.compute(), expected)
    updates = {name: partial(collection.update, *batch) for name, collection in collections.items()}
    yield _no_slower(f"update of {what}", updates, setting, calls=100, at_most=NOISE)

    calls = {name: partial(collection, *batch) for name, collection in collections.items()}
    for name, call in calls.items():
        _require_values(name, call(), expected)
    yield _no_slower(f"call of {what}", calls, setting, calls=30, at_most=NOISE)


def _many_groups(setting: Setting) -> Table:
    losses, updates = torch.arange(64.0), {}
    for groups in (8, setting.size(1_000_000, 1000)):
        metric, stride = GroupedMean(groups), groups // 8
        update = partial(metric.update, losses, group=torch.arange(64) % 8 * stride)
        update()
        # The mean of 7, 15, ..., 63.
        require_value(OURS, metric.compute()[7 * stride], 35)
        updates[f"{groups:,} groups"] = update
    return _growth("GroupedMean.update of 64 losses", updates, setting, calls=20, at_most=3)


def _many_keys(setting: Setting) -> Table:
    calls = {}
    for keys in (setting.size(1000, 10), setting.size(10_000, 100)):
        values = {f"key{index}": index + 0.5 for index in range(keys)}
        call = partial(KeyedMean(), values)
        _require_values(OURS, call(), values)
        calls[f"{keys:,} keys"] = call
    return _growth("call of a KeyedMean", calls, setting, calls=2, at_most=12)


def _users_metric(setting: Setting, body: type, style: str) -> Iterator[Table]:
    errors, words = torch.tensor(3.0), torch.tensor(20.0)
    metrics = {name: _on_base(body, base)() for name, base in BASES.items()}
    for name, metric in metrics.items():
        metric.update(errors * 3, words)
        require_value(name, metric(errors, words), 3 / 20)
        require_value(name, metric.compute(), 12 / 40)
    updates = {name: partial(metric.update, errors, words) for name, metric in metrics.items()}
    yield _no_slower(f"update of a user's metric, {style}", updates, setting, calls=500, at_most=1)
    calls = {name: partial(metric, errors, words) for name, metric in metrics.items()}
    yield _no_slower(f"call of a user's metric, {style}", calls, setting, calls=200, at_most=1)


def _on_base(body: type, base: type) -> type:
    return type(body.__name__, (body, base), {})


def _require_values(contender: str, found: Mapping[str, object], expected: Mapping[str, float]) -> None:
    for key, value in expected.items():
        require_value(f"{contender}, for {key},", found[key], value)


def _ratio(timings: Mapping[str, Timing], name: str, to: str) -> float:
    return timings[name].median / timings[to].median


def _no_slower(title: str, work: Mapping[str, Callable], setting: Setting, *, calls: int, at_most: float) -> Table:
    timings = race(work, setting, rounds=21, calls=calls)
    target = Target("time as a multiple of torchmetrics'", _ratio(timings, OURS, STOCK), "at most", at_most)
    return Table(title, timings, targets=[target])


def _growth(title: str, work: Mapping[str, Callable], setting: Setting, *, calls: int, at_most: float) -> Table:
    """Ours against itself, at a small size and then a large one."""
    small, large = work
    timings = race({f"{OURS}, {size}": each for size, each in work.items()}, setting, rounds=21, calls=calls)
    ratio = _ratio(timings, f"{OURS}, {large}", f"{OURS}, {small}")
    return Table(title, timings, targets=[Target(f"time for {large} over that for {small}", ratio, "at most", at_most)])
