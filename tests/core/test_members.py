"""Members of one collection that overlap: in their keys, their arguments or the metrics that they hold."""

import pytest
import torch
from torchmetrics import MeanAbsoluteError, MeanMetric, SumMetric
from torchmetrics.wrappers import MinMaxMetric

import ddp_metrics as dm
from ddp_metrics import MeanLoss, MetricCollection, Total
from tests.support.specimens import floats

COLLISIONS = {
    "keys": (dm.KeyedMean, "aux", ({"aux": 1.0},), {}),
    "groups": (lambda: dm.GroupedMean(["aux"]), "aux", (1.0,), {"group": 0}),
    "stock": (lambda: MinMaxMetric(MeanMetric()), "raw", (1.0,), {}),
}


def collide(kind, route):
    build, part, args, kwargs = COLLISIONS[kind]
    metrics = MetricCollection({"terms": build(), f"terms/{part}": MeanLoss()})
    metrics["terms"].update(*args, **kwargs)
    metrics[f"terms/{part}"].update(2.0)
    return metrics.compute_async().result() if route == "compute_async" else getattr(metrics, route)()


@pytest.mark.parametrize("route", ["compute", "compute_local", "compute_async"])
@pytest.mark.parametrize("kind", COLLISIONS)
def test_keys_that_collide_name_both_members(kind, route):
    with pytest.raises(ValueError, match=f"terms/{COLLISIONS[kind][1]}") as refusal:
        collide(kind, route)
    assert "'terms'" in str(refusal.value)


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("weighted", [MeanLoss, Total, dm.Maximum, MeanMetric])
def test_targets_are_not_taken_for_weights(weighted, method):
    metrics = MetricCollection({"weighted": weighted(), "error": MeanAbsoluteError()})
    preds, target = torch.tensor([1.0, 5.0]), torch.tensor([2.0, 2.0])
    with pytest.raises((TypeError, ValueError), match="update_each"):
        getattr(metrics, method)(preds, target)
    assert [each.update_count for each in metrics.values()] == [0, 0]
    # By keyword there is no doubt.
    metrics.update(value=3.0, preds=preds, target=target)
    assert floats(metrics.compute()) == {"weighted": 3, "error": 2}


def test_labels_are_not_taken_for_weights_among_our_own_metrics():
    with pytest.raises((TypeError, ValueError), match="update_each"):
        MetricCollection([MeanLoss(), dm.LogitsPerplexity()]).update(torch.zeros(1, 1), torch.tensor([0]))


def test_members_that_agree_on_a_weight_take_it():
    metrics = MetricCollection({"ours": MeanLoss(), "stock": MeanMetric()})
    metrics.update(torch.tensor([1.0, 3.0]), torch.tensor([1.0, 3.0]))
    assert floats(metrics.compute()) == {"ours": 2.5, "stock": 2.5}


SHARING = {
    "beside arithmetic": (lambda m: {"a": m, "b": m / 1000}, {"a": 12, "b": 0.012}),
    "after arithmetic": (lambda m: {"a": m / 1000, "b": m}, {"a": 0.012, "b": 12}),
    "twice": (lambda m: {"a": m, "b": m}, {"a": 12, "b": 12}),
    "both operands": (lambda m: {"a": m + m}, {"a": 24}),
    "two formulas": (lambda m: {"a": 2 * m + 1, "b": m * m}, {"a": 25, "b": 144}),
    "beside a wrapper": (lambda m: {"a": m, "b": MinMaxMetric(m)}, {"a": 12, "b/raw": 12, "b/min": 12, "b/max": 12}),
}


@pytest.mark.parametrize("total", [Total, SumMetric])
@pytest.mark.parametrize("name", SHARING)
def test_a_metric_under_two_members_is_updated_once(name, total):
    members, expected = SHARING[name]
    metrics = MetricCollection(members(shared := total()))
    metrics.update(12.0)
    assert shared.compute() == 12
    assert floats(metrics.compute()) == pytest.approx(expected)


@pytest.mark.parametrize("name", [name for name in SHARING if name != "beside a wrapper"])
def test_a_call_updates_it_once_too(name):
    members, expected = SHARING[name]
    metrics = MetricCollection(members(shared := Total()))
    metrics.update(100.0)
    assert floats(metrics(12.0)) == pytest.approx(expected)
    assert shared.compute() == 112


def share_on_ranks(rank):
    metrics = MetricCollection({"a": (shared := Total()), "b": shared / 1000, "c": shared}).clone()
    if rank:
        metrics.update(4.0 * rank)
    return metrics.compute(), metrics.compute_async().result()


def test_it_counts_once_over_ranks_and_in_a_clone(ranks):
    assert ranks(3, share_on_ranks) == [(pytest.approx({"a": 12, "b": 0.012, "c": 12}),) * 2] * 3


def test_two_wrappers_that_would_each_update_it_are_refused():
    shared = Total()
    with pytest.raises(ValueError, match=r"first.*second|second.*first"):
        MetricCollection({"first": MinMaxMetric(shared), "second": MinMaxMetric(shared)}).update(12.0)
    assert shared.compute() == 0


@pytest.mark.parametrize("in_a_collection", [False, True])
@pytest.mark.parametrize(
    ("build", "values", "expected"),
    [
        (lambda: Total() / 1000, [1000, 1000, 1000], [1, 2, 3]),
        (lambda: 1 + 2 * Total(), [1, 1, 1], [3, 5, 7]),
        (lambda: 2 * dm.WindowedMean(2), [1, 3, 5], [2, 4, 8]),
        (lambda: 2 * dm.MovingAverage(0.5), [1, 4], [2, 6]),
        (lambda: 2 * MeanLoss(), [1, 3, 5], [2, 6, 10]),
        (lambda: Total() / MeanLoss(), [2, 4, 2], [1, 1.5, 4]),
    ],
)
def test_a_report_keeps_the_running_operands_of_arithmetic(build, values, expected, in_a_collection):
    metric, reports = MetricCollection({"m": build()}) if in_a_collection else build(), []
    with dm.Reporter(metric, every=1, on_report=reports.append) as reporter:
        for value in values:
            metric.update(value)
            reporter.step()
    assert [value for report in reports for value in report.values.values()] == pytest.approx(expected)
