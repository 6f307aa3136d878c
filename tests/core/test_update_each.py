"""`MetricCollection.update_each` feeds members by name."""

from itertools import cycle, islice

import pytest
import torch
import torchmetrics

import ddp_metrics as dm
from ddp_metrics import MetricCollection
from tests.core.own_metrics import WordErrorRate
from tests.core.routes import right
from tests.support.simulated_cuda import timeline
from tests.support.simulated_cuda.child import on_simulated_cuda
from tests.support.specimens import SPECIMENS, floats

SCALAR_KINDS = {dm.MeanLoss: 2.5, dm.Maximum: 3, dm.Total: 10}
"""Each one's result for (1, 1) and (3, 3)."""


def test_a_tuple_is_the_arguments_and_anything_else_the_only_one():
    members = {"loss": dm.MeanLoss(), "norm": dm.Maximum(), "terms": dm.KeyedMean(), "rate": WordErrorRate()}
    metrics = MetricCollection({**members, "error": torchmetrics.MeanAbsoluteError(), "idle": dm.Total()})
    metrics.update_each({"loss": (1.0, 1), "norm": torch.tensor([7.0, 2.0]), "terms": {"aux": 4.0}, "rate": (1, 4)})
    metrics.update_each({"loss": (3.0, 3), "norm": (5.0,), "error": (torch.tensor([1.0]), torch.tensor([4.0]))})
    metrics.update_each({})
    assert floats(metrics.compute()) == {"loss": 2.5, "norm": 7, "terms/aux": 4, "rate": 0.25, "error": 3, "idle": 0}
    counts = {key: each.update_count for key, each in metrics.items()}
    assert counts == {"loss": 2, "norm": 2, "terms": 1, "rate": 1, "error": 1, "idle": 0}


def test_every_metric_at_once_with_the_keywords_that_it_takes(backend):
    metrics = MetricCollection({kind: specimen.build() for kind, specimen in SPECIMENS.items()})
    for seed in (1, 2, 3):
        inputs = {kind: specimen.inputs(seed, backend.device) for kind, specimen in SPECIMENS.items()}
        keywords = {name: each for _, kwargs in inputs.values() for name, each in kwargs.items()}
        metrics.update_each({kind: args for kind, (args, _) in inputs.items()}, **keywords)
    found = {kind: floats(metrics[kind].compute()) for kind in SPECIMENS}
    assert found == {kind: right(kind, [[1, 2, 3]]) for kind in SPECIMENS}


def test_scalars_of_mixed_types_each_reach_their_own_member(backend):
    members = {"last": dm.LastValue(), "low": dm.Minimum(), "mean": dm.MeanLoss(nonfinite="skip"), "sum": dm.Total()}
    metrics = MetricCollection({**members, "window": dm.WindowedMean(2)})
    for step in (1, 2, 3):
        inputs = {
            "last": backend.tensor(step, torch.bfloat16),
            "low": (backend.tensor(-step), backend.tensor(step < 3)),
            "mean": (backend.tensor([torch.nan, 1.0, 3.0][step - 1]), 2 * step),
            "sum": backend.tensor(2**40 + step),
            "window": (0.5 * step, backend.tensor(1)),
        }
        with backend.no_sync():
            metrics.update_each(inputs)
    expected = {"last": 3, "low": -2, "mean": 2.2, "sum": 3 * 2**40 + 6, "window": 1.25}
    assert floats(metrics.compute()) == pytest.approx(expected, rel=1e-14)


def test_members_that_are_not_named_take_no_step():
    metrics = MetricCollection({"last": dm.LastValue(), "window": dm.WindowedMean(1), "sum": dm.Total()})
    metrics.update(4.0)
    metrics.update_each({"sum": 1.0})
    assert floats(metrics.compute()) == {"last": 4, "window": 4, "sum": 5}


@pytest.mark.parametrize(
    ("last", "keywords", "message"),
    [
        ({"unheard_of": 1.0}, {}, "unheard_of"),
        ({"z": "text"}, {"group": 0}, "'z'"),
        ({"z": (1.0, -1)}, {"group": 0}, "'z'"),
        ({"z": (1.0, 1, 1)}, {"group": 0}, "'z'"),
        ({"z": 1.0}, {"group": 7}, "group"),
        ({"z": 1.0}, {}, "group"),
        ({"z": 1.0}, {"group": 0, "mask": 1}, "mask"),
    ],
)
def test_bad_input_changes_no_member(last, keywords, message):
    members = {"a": dm.WindowedMean(1), "b": torchmetrics.SumMetric(), "c": WordErrorRate(), "z": dm.GroupedMean(1)}
    metrics = MetricCollection(members)
    metrics.update_each({"a": 1.0, "b": 1.0, "c": (1, 1), "z": 1.0}, group=0)
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        metrics.update_each({"a": 5.0, "b": 5.0, "c": (5, 1), **last}, **keywords)
    assert floats(metrics.compute()) == {"a": 1, "b": 1, "c": 1, "z": [1]}


def feed_scalars(size):
    """The number of launches in the second of two updates, and whether the host waited; then the results."""
    metrics = MetricCollection({f"m{index:02}": kind() for index, kind in enumerate(islice(cycle(SCALAR_KINDS), size))})
    for value in (1, 3):
        inputs = {
            key: (torch.tensor(float(value * scale), device="cuda"), torch.tensor(value, device="cuda"))
            for scale, key in enumerate(metrics.keys(), 1)
        }
        with timeline.recording() as entries:
            metrics.update_each(inputs)
    kinds = [each.kind for each in entries]
    return kinds.count("launch"), "host sync" in kinds, list(metrics.compute().values())


@pytest.mark.sweep
def test_launches_do_not_grow_with_the_number_of_scalars():
    (few, *_), (many, waited, results) = (on_simulated_cuda(feed_scalars, size) for size in (3, 40))
    assert 0 < many <= few
    assert not waited
    assert results == [scale * each for scale, each in enumerate(islice(cycle(SCALAR_KINDS.values()), 40), 1)]
