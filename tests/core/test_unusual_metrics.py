"""Metrics that are written in ways that torchmetrics allows, and that few people choose."""

import io
import pickle
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from torchmetrics.utilities import dim_zero_cat

from ddp_metrics import ExactMetric, GroupedMean, KeyedMean, Maximum, MeanLoss, MetricCollection
from tests.core.own_metrics import Products
from tests.core.routes import loaded, saved
from tests.support.simulated_cuda.child import on_simulated_cuda


class Sums(ExactMetric):
    def __init__(self, shape=(), **options):
        super().__init__(**options)
        self.add_state("total", torch.zeros(shape), dist_reduce_fx="sum")

    def update(self, value):
        self.total += value

    def compute(self):
        return self.total


def test_an_update_that_is_itself_compiled_counts_every_batch():
    class Compiled(Sums):
        @torch.compile(backend="aot_eager")
        def update(self, values):
            self.total += values.sum()

    metric = Compiled()
    for _ in range(3):
        metric.update(torch.tensor([1.0, 2.0]))
    assert metric.compute().item() == 9


def test_a_bool_state_still_masks():
    class MeanOfSeen(Sums):
        def __init__(self):
            super().__init__(4)
            self.add_state("seen", torch.zeros(4, dtype=torch.bool), dist_reduce_fx="max")

        def update(self, index, value):
            self.total[index] += value
            self.seen[index] = True

        def compute(self):
            return self.total[self.seen].mean()

    metric = MeanOfSeen()
    metric.update(2, 4.0)
    metric.update(3, 8.0)
    assert metric.compute().item() == 6


def test_the_one_line_on_a_class_that_only_picks_another_is_refused():
    with pytest.raises(TypeError, match="BinaryAccuracy rather than Accuracy"):
        type("Accuracy", (torchmetrics.Accuracy, ExactMetric), {})


class Histogram(Sums):
    """It has as many bins as its data needs."""

    def update(self, labels):
        counts = torch.bincount(labels, minlength=len(self.total))
        self.total = torch.nn.functional.pad(self.total, (0, len(counts) - len(self.total))) + counts


def count_labels(rank):
    metric = Histogram(1)
    metric.update(torch.tensor([[0, 0], [1, 2]][rank]))
    for compute in (metric.compute, lambda: metric.compute_async().result()):
        with pytest.raises(ValueError, match="'total' has different shapes"):
            compute()
    return metric.compute_local()


def test_a_state_that_grew_by_padding_is_refused_on_every_rank(ranks):
    assert ranks(2, count_labels) == [2, [0, 1, 1]]


class SizedByItsData(Sums):
    def update(self, value):
        self.total = self.total + value if self.total.numel() else value


def add_to_an_empty_default(rank):
    metric = SizedByItsData(0)
    metric.update(torch.tensor([1.0, 2.0]))
    return metric.compute()


def test_a_sum_may_start_from_an_empty_tensor(ranks):
    assert ranks(2, add_to_an_empty_default) == [[2, 4]] * 2


def per_batch(metric):
    return metric.total / metric.update_count


class PerBatch(Sums):
    def compute(self):
        return per_batch(self)


def read_the_count_in_a_helper(rank):
    metric = PerBatch()
    metric.update(3.0)
    return metric.compute()


def test_the_update_count_is_the_routes_in_a_helper_too(ranks):
    assert ranks(2, read_the_count_in_a_helper) == [3, 3]


def test_a_state_of_more_classes_is_refused():
    matrix = Sums((3, 3))
    matrix.update(1.0)
    with pytest.raises(ValueError, match="shape"):
        loaded(Sums(3), saved(matrix))


def test_an_indexed_write_to_a_built_in_state_counts_as_it_did():
    class ByIndex(GroupedMean):
        def update(self, value, index):
            self.sum[index] += value
            self.count[index] += 1

    metric = ByIndex(2)
    metric.update(3.0, 0)
    assert metric.compute()[0].item() == 3


class LossWithPeak(MeanLoss):
    def __init__(self):
        super().__init__()
        self.peak = Maximum()


def test_a_released_checkpoint_of_a_subclass_that_holds_a_metric_opens():
    states = {"sum": [4.0], "count": [2.0], "nonfinite": [0.0]}
    states = {name: torch.tensor(each, dtype=torch.float64) for name, each in states.items()}
    metric = LossWithPeak()
    metric.load_global_state_dict({"version": 1, "class": "LossWithPeak", "shape": {}, "keys": None, "states": states})
    assert metric.compute().item() == 2


def test_a_compute_that_resets_does_so_in_a_collection_as_it_did():
    class SinceLastLook(MeanLoss):
        def compute(self):
            value = super().compute()
            self.reset()
            return value

    metrics, values = MetricCollection({"m": SinceLastLook()}), []
    for loss in (1.0, 3.0):
        metrics.update(loss)
        values.append(metrics.compute()["m"].item())
    assert values == [1, 3]


def test_a_call_of_a_keyed_subclass_has_this_batchs_keys_as_it_did():
    class Plain(KeyedMean):
        def update(self, values):
            super().update(values)

    metric = Plain()
    metric({"a": 1.0})
    assert {key: each.item() for key, each in metric({"b": 2.0}).items()} == {"b": 2}


def test_an_old_pickle_keeps_a_subclasss_attributes():
    metric = pickle.loads((Path(__file__).parents[1] / "fixtures/version_1/pickles/private_names.pkl").read_bytes())
    assert (metric._seen, metric._size, metric.compute()) == (7, 8, 30)


def test_a_formula_may_ask_for_the_built_in_value_by_another_route():
    class Doubled(MeanLoss):
        def compute(self):
            return self.compute_async().result() + self.compute_local()

    assert Doubled()(3.0) == 6


def test_a_sized_state_that_has_grown_resumes():
    metric = SizedByItsData(1)
    metric.update(torch.ones(3))
    assert loaded(SizedByItsData(1), saved(metric)).compute().tolist() == [1, 1, 1]


def count_out_of_sight(rank):
    metric = type("Hidden", (Sums,), {"compute": lambda self: self.total / attrgetter("update_count")(self)})()
    metric.update(3.0)
    with pytest.raises(RuntimeError, match="in a state instead"):
        metric.compute()
    return metric.compute_local()


def test_an_update_count_that_was_not_reduced_is_refused(ranks):
    assert ranks(2, count_out_of_sight) == [3, 3]


class Items(ExactMetric):
    def __init__(self):
        super().__init__()
        self.add_state("items", [], dist_reduce_fx="cat")

    def update(self, item):
        self.items.append(item)

    def compute(self):
        for each in self.items:
            each *= 100
        return dim_zero_cat(self.items).mean()


def test_a_formula_that_scales_a_lists_items_works_on_copies():
    metric = Items()
    metric.update(torch.tensor([1.0]))
    assert [metric.compute().item() for _ in range(2)] == [100, 100]


def test_a_list_of_numpy_numbers_opens_with_weights_only():
    metric = Items()
    metric.update(np.mean([1.0, 2.0]))
    assert torch.load(io.BytesIO(saved(metric)), weights_only=True)["states"]["items"] == [1.5]


def resume_a_list_on_the_gpu():
    metric = Products()
    metric.update(torch.tensor([2.0]), torch.tensor([3.0]))
    resumed = loaded(Products().to("cuda"), saved(metric))
    resumed.update(torch.tensor([4.0], device="cuda"), torch.tensor([5.0], device="cuda"))
    return resumed.compute()


@pytest.mark.sweep
def test_a_list_resumes_in_a_metric_that_is_on_the_gpu_already():
    assert on_simulated_cuda(resume_a_list_on_the_gpu) == 26


def test_a_formula_that_reads_the_update_count_refuses_compiled_updates():
    class MeanPerBatch(Sums):
        def compute(self):
            return self.total / self.update_count

    metric = MeanPerBatch()
    step = torch.compile(lambda value: metric.update(value), backend="aot_eager")
    for value in (2.0, 4.0):
        step(torch.tensor(value))
    with pytest.raises(RuntimeError, match="compiled updates are not counted"):
        metric.compute()
