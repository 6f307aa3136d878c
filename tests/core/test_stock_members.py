"""torchmetrics' metrics with awkward states or formulas, as members of our collection."""

import pytest
import torch
import torchmetrics
from torchmetrics.classification import BinaryAccuracy
from torchmetrics.retrieval import RetrievalMAP
from torchmetrics.wrappers import MinMaxMetric

import ddp_metrics as dm
from ddp_metrics import MetricCollection
from tests.core.routes import loaded, saved
from tests.support.specimens import floats


@pytest.mark.parametrize("method", ["update", "forward"])
def test_when_a_stock_member_refuses_only_the_stock_members_before_it_have_counted(method):
    members = {"a": dm.WindowedMean(1), "b": torchmetrics.MeanSquaredError(), "c": BinaryAccuracy()}
    metrics = MetricCollection({**members, "d": dm.Total(), "e": torchmetrics.MeanAbsoluteError()})
    metrics.update(value=2.0, preds=torch.tensor([1.0]), target=torch.tensor([1]))
    with pytest.raises(RuntimeError, match="target"):
        getattr(metrics, method)(value=9.0, preds=torch.tensor([1.0]), target=torch.tensor([7]))
    assert floats(metrics.compute()) == {"a": 2, "b": 18, "c": 1, "d": 2, "e": 0}


def query(metrics, index):
    """Query `index` has `index` irrelevant documents above its relevant one, so its precision is 1 / (index + 1)."""
    scores = torch.linspace(0.9, 0.1, index + 1)
    metrics.update(scores, torch.arange(index + 1) == index, indexes=torch.full((index + 1,), index))


def retrieve(rank, before, after):
    metrics = MetricCollection({"map": RetrievalMAP()})
    for index in before[rank]:
        query(metrics, index)
    if after:
        metrics = loaded(MetricCollection({"map": RetrievalMAP()}), saved(metrics))
        for index in after[rank]:
            query(metrics, index)
    return metrics.compute()["map"], metrics.compute_async().result()["map"]


@pytest.mark.parametrize(
    ("before", "after"),
    [([[0], [1, 2]], None), ([[], [0, 1, 2]], None), ([[0], [1]], [[2], [3]]), ([[0, 1], []], [[], [2]])],
    ids=["unequal", "idle", "resumed", "resumed with idle ranks"],
)
def test_lists_with_no_reduction(ranks, before, after):
    precisions = [1 / (index + 1) for indexes in before + (after or []) for index in indexes]
    expected = pytest.approx(sum(precisions) / len(precisions))
    assert ranks(2, retrieve, before, after, deadline=30) == [(expected, expected)] * 2


def three_outputs(rank, idle, route):
    def build():
        members = {"r2": torchmetrics.R2Score(multioutput="raw_values"), "steps": dm.Total()}
        return MetricCollection(members, check_ranks=route != "unchecked")

    metrics = build()
    metrics["steps"].update(1)
    if rank != idle:
        target = torch.tensor([[0.0] * 3, [2.0] * 3])
        metrics["r2"].update(target + torch.tensor([0, 0.5, 1]), target)
    if route == "saved":
        metrics = loaded(build(), saved(metrics))
    return metrics.compute_async().result() if route == "async" else metrics.compute()


@pytest.mark.parametrize("idle", [0, 1])
@pytest.mark.parametrize("route", ["blocking", "unchecked", "async", "saved"])
def test_a_state_that_grows_on_first_use_beside_an_idle_rank(ranks, idle, route):
    assert ranks(2, three_outputs, idle, route, deadline=30) == [{"r2": [1, 0.75, 0], "steps": 2}] * 2


def look_locally_first(rank, mean):
    metrics = MetricCollection({"m": MinMaxMetric(mean())})
    metrics.update([1.0, 9.0][rank])
    return metrics.compute_local()["m/raw"], metrics.compute()


@pytest.mark.parametrize("mean", [dm.MeanLoss, torchmetrics.MeanMetric])
def test_a_local_look_leaves_a_wrapper_as_it_was(ranks, mean):
    expected = {"m/raw": 5, "m/min": 5, "m/max": 5}
    assert ranks(2, look_locally_first, mean) == [(1, expected), (9, expected)]


class PerUpdate(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, value):
        self.total += value

    def compute(self):
        return self.total / self.update_count


def divide_by_updates(rank, values):
    metrics = MetricCollection({"m": PerUpdate()})
    for value in values[rank]:
        metrics.update(value)
    blocking, count, pending = metrics.compute(), metrics["m"].update_count, metrics.compute_async()
    metrics.reset()
    return blocking["m"], pending.result()["m"], count


@pytest.mark.parametrize(("values", "mean"), [([[4, 4]], 4), ([[4, 4], [], [7]], 5)])
def test_a_formula_reads_the_update_count_of_all_ranks(ranks, values, mean):
    assert ranks(len(values), divide_by_updates, values) == [(mean, mean, len(own)) for own in values]
