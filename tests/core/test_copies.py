"""Clones and pickles of metrics and collections."""

import pickle
from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from torchmetrics import CatMetric, MeanMetric, SumMetric
from torchmetrics.wrappers import MinMaxMetric

from ddp_metrics import MeanLoss, MetricCollection, Total
from tests.core.own_metrics import ASSIGNMENTS, Mean, Products
from tests.support.specimens import SPECIMENS

BUILDS = {
    **{kind: specimen.build for kind, specimen in SPECIMENS.items()},
    "own": Mean,
    "collection": lambda: MetricCollection([MeanLoss(), Mean(), SumMetric()]),
}


def repickled(metric):
    return pickle.loads(pickle.dumps(metric))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", BUILDS)
def test_a_clone_of_a_clone_does_not_grow(kind):
    metric = BUILDS[kind]().clone().clone()
    size = len(pickle.dumps(metric))
    for _ in range(40):
        metric = metric.clone()
    # Under a byte for each clone: a pickle holds a few addresses and counters, whose lengths may differ.
    assert len(pickle.dumps(metric)) < size + 40


@pytest.mark.parametrize("copy", [deepcopy, repickled, lambda metric: metric.clone()])
@pytest.mark.parametrize("kind", ASSIGNMENTS)
def test_a_copy_of_an_own_metric_goes_on_by_itself(kind, copy):
    original = kind(10.0)
    original.update(1.0)
    with torch.inference_mode():
        twin = copy(original)
    twin.update(2.0)
    original.update(4.0)
    assert (original.compute(), twin.compute()) == (15, 13)
    twin.reset()
    assert (original.compute(), twin.compute()) == (15, 10)


@pytest.mark.parametrize("copy", [deepcopy, repickled])
def test_a_copy_has_lists_of_its_own(copy):
    original = Products()
    original.update(torch.tensor([2.0]), torch.tensor([3.0]))
    twin = copy(original)
    twin.update(torch.tensor([4.0]), torch.tensor([5.0]))
    assert (original.compute(), twin.compute()) == (6, 26)


def pickle_with_a_group(rank):
    group = [dist.new_group(members) for members in ([0], [1, 2])][rank > 0]
    members = {"ours": Total(), "own": Mean(), "sum": SumMetric(), "all": CatMetric(), "m": MinMaxMetric(MeanMetric())}
    metrics = MetricCollection(members, process_group=group)
    metrics.update(torch.tensor(1.0 + rank))
    results = [each.compute() for each in (repickled(metrics), repickled(repickled(metrics).clone()), metrics)]
    return [[each[key] for key in ("ours", "own", "sum", "all", "m/raw")] for each in results]


def test_a_collection_with_stock_members_and_a_process_group_pickles(ranks):
    assert ranks(3, pickle_with_a_group) == [[[1] * 5] * 3] + [[[5, 2.5, 5, [2, 3], 2.5]] * 3] * 2
