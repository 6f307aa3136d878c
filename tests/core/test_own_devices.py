"""A metric of your own on a GPU."""

import pytest
import torch

from ddp_metrics import MetricCollection
from tests.core.own_metrics import ASSIGNMENTS, Indexed, InPlace, Products, Range, Reassigned
from tests.core.routes import loaded, saved
from tests.support.simulated_cuda.child import on_simulated_ranks

every_assignment = pytest.mark.parametrize("kind", ASSIGNMENTS)


def on_gpu(data):
    return torch.tensor(data, device="cuda")


def placed(result):
    return result.device.type, result.tolist()


@pytest.mark.gpu
@every_assignment
@pytest.mark.parametrize("way", ["positional", "keyword", "call", "collection", "update_each"])
def test_states_follow_the_input(kind, way):
    metric, value = kind(), on_gpu(2.0)
    metric.update(torch.tensor(1.0))
    {
        "positional": lambda: metric.update(value),
        "keyword": lambda: metric.update(value=value),
        "call": lambda: metric(value),
        "collection": lambda: MetricCollection([metric]).update(value),
        "update_each": lambda: MetricCollection({"m": metric}).update_each({"m": value}),
    }[way]()
    metric.update(4.0)
    assert (metric.device.type, placed(metric.compute())) == ("cuda", ("cuda", 7))
    metric.reset()
    assert placed(metric.compute()) == ("cuda", 0)


@pytest.mark.gpu
@every_assignment
def test_moving_a_model_moves_the_states_and_keeps_their_dtype(kind):
    model = torch.nn.ModuleList([metric := kind(10.0)])
    metric.update(2.0**30 + 1)
    model.to("cuda", torch.bfloat16)
    assert placed(metric.compute()) == ("cuda", 2**30 + 11)
    model.cpu()
    assert placed(metric.compute()) == ("cpu", 2**30 + 11)
    metric.reset()
    assert placed(metric.compute()) == ("cpu", 10)


@pytest.mark.gpu
def test_saved_states_are_on_the_cpu_and_load_onto_the_gpu():
    metric = Products()
    metric.update(on_gpu([2.0]), on_gpu([3.0]))
    assert [each.device.type for each in metric.global_state_dict()["states"]["left"]] == ["cpu"]
    resumed = loaded(Products(), saved(metric))
    resumed.update(on_gpu([4.0]), on_gpu([5.0]))
    assert placed(resumed.compute()) == ("cuda", 26)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [InPlace, Indexed])
def test_a_cuda_graph_goes_on_across_a_compute_a_reset_and_a_load(kind):
    metric, value, graph = kind(), on_gpu(1.0), torch.cuda.CUDAGraph()
    metric.update(value)
    with torch.cuda.graph(graph):
        metric.update(value)
    for expected in (2, 3):
        graph.replay()
        assert metric.compute().item() == expected
    checkpoint = saved(metric)
    metric.reset()
    value.fill_(5)
    graph.replay()
    assert metric.compute().item() == 5
    loaded(metric, checkpoint)
    graph.replay()
    assert metric.compute().item() == 8


def reduce_beside_an_idle_rank(rank):
    torch.cuda.set_device(rank)
    metrics = MetricCollection({"sum": InPlace(), "grown": Reassigned(), "range": Range(), "lists": Products()})
    if rank == 1:
        metrics["sum"].update(on_gpu(2.0))
        metrics["grown"].update(on_gpu([1.0, 2.0]))
        metrics["range"].update(on_gpu(-3.0))
        metrics["lists"].update(on_gpu([2.0]), on_gpu([3.0]))
    return metrics.compute(), metrics.compute_async().result()


@pytest.mark.sweep
def test_under_nccl_an_idle_rank_still_has_its_states_on_the_cpu():
    expected = {"sum": 2, "grown": [1, 2], "range/high": -3, "range/low": -3, "lists": 6}
    assert on_simulated_ranks(2, reduce_beside_an_idle_rank) == [(expected, expected)] * 2
