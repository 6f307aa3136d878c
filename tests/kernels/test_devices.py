"""How numbers reach a device: on the simulated GPU, or on a real one where the test is marked."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import ddp_metrics as dm
from ddp_metrics.kernels import address_lists, devices, paths
from tests.support.simulated_cuda import timeline
from tests.support.simulated_cuda.child import on_simulated_cuda
from tests.support.specimens import RESUMABLE, SPECIMENS


def uploads():
    metrics = dm.MetricCollection([dm.MeanLoss(), dm.BitsPerByte(), dm.GroupedMean(4)])
    ids = torch.arange(4, dtype=torch.int64)
    with timeline.recording() as entries:
        metrics.update(torch.ones(4, device="cuda"), ids > 0, num_bytes=np.ones(4, np.float16), group=ids)
        dm.global_mean(torch.ones(4, device="cuda"), ids.half())
    assert "host sync" not in [each.kind for each in entries]
    copies = [each.operands for each in entries if each.what == "copy_"]
    return {(place, str(dtype), shape) for copy in copies for place, dtype, shape in copy if "cuda" not in place}


@pytest.mark.sweep
def test_inputs_and_states_are_sent_from_pinned_memory_and_widened_on_the_device():
    sent = on_simulated_cuda(uploads)
    assert {place for place, _, _ in sent} == {"pinned"}
    assert {dtype for _, dtype, shape in sent if shape == (4,)} == {"torch.bool", "torch.float16", "torch.int64"}


def devices_that_the_operator_gets(kind):
    graphs, metric = [], SPECIMENS[kind].build().cuda()
    args, kwargs = SPECIMENS[kind].inputs(1, "cuda")
    torch._dynamo.reset()

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph.graph) or graph, fullgraph=True)
    def step():
        for weight in (None, torch.tensor([[1], [0]]))[: 2 * (kind != "LogitsPerplexity")] or args[1:]:
            metric.update(args[0], weight, **kwargs)

    step()
    calls = [node for node in graphs[0].nodes if "accumulate" in str(node.target)]
    operands = [each for node in calls for each in node.all_input_nodes]
    is_static = [each.meta["tensor_dict"].get("_dynamo_static_input_type") for node in calls for each in node.args[0]]
    return {each.meta["example_value"].device.type for each in operands}, all(is_static)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["MeanLoss", "WindowedMean", "BitsPerByte", "Maximum", "LogitsPerplexity"])
def test_a_compiled_update_reads_nothing_that_a_cuda_graph_would_freeze(kind):
    # The states are static too, or `mode="reduce-overhead"` would give up on graphs for changing its inputs.
    assert on_simulated_cuda(devices_that_the_operator_gets, kind) == ({"cuda"}, True)


@pytest.mark.gpu
@pytest.mark.parametrize("weight_on", [None, "number", "cpu", "cuda"])
def test_reduce_overhead_sees_each_step(weight_on):
    torch._dynamo.reset()
    counters.clear()
    metrics = dm.MetricCollection({f"m{index}": dm.MeanLoss() for index in range(9)}).cuda()
    step = torch.compile(lambda loss, weight: metrics.update(loss * 2, weight) or loss + 1, mode="reduce-overhead")
    weights = {None: [1] * 6, "number": [3] * 6}.get(weight_on, range(1, 7))
    for loss, weight in enumerate(weights):
        given = torch.tensor(weight, device=weight_on) if weight_on in ("cpu", "cuda") else weight_on and weight
        step(torch.tensor(float(loss), device="cuda"), given)
    assert metrics["m8"].totals() == (sum(2 * loss * weight for loss, weight in enumerate(weights)), sum(weights), 0)
    # Only a tensor on the CPU is a reason to run without graphs.
    assert weight_on == "cpu" or not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_capture_refuses_a_cpu_tensor(shape):
    metric, loss = dm.MeanLoss(), torch.ones(shape, device="cuda")
    metric.update(loss, torch.ones(shape))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        metric.update(loss)
        with pytest.raises(ValueError, match="cannot capture a tensor on the CPU"):
            metric.update(loss, torch.ones(shape))
    assert metric.totals().count == loss.numel()


@pytest.mark.gpu
def test_a_graph_of_many_members_outlives_the_cache_of_their_addresses():
    metrics = dm.MetricCollection({f"m{index}": dm.Total() for index in range(20)})
    value, graph = torch.ones((), device="cuda"), torch.cuda.CUDAGraph()
    metrics.update(value)
    with torch.cuda.graph(graph):
        metrics.update(value)
    address_lists._uploaded.cache_clear()
    # These would take the list's memory if that were free.
    litter = [torch.zeros(20, dtype=torch.int64, device="cuda") for _ in range(100)]
    graph.replay()
    assert [each.item() for each in metrics.compute().values()] == [2] * 20
    assert not any(each.any() for each in litter)


def as_on_mps(kind):
    """MPS has no float64, not even on the way: a copy to or from it must not convert to or from that as well."""
    with pytest.MonkeyPatch.context() as patch, timeline.recording() as entries:
        patch.setattr(devices, "TYPE_WITHOUT_FLOAT64", "cuda")
        patch.setattr(paths, "kernel_device_type", None)
        specimen = SPECIMENS[kind]
        metric = specimen.feed(specimen.build(), [1])
        metric.compute()
        metric.cuda()
        specimen.feed(metric, [2])
        metric.merge_state(specimen.feed(specimen.build(), [3]))
        saved = metric.global_state_dict()
        if kind in RESUMABLE:
            metric.load_global_state_dict(saved)
        on_device = metric.compute()
        weight = torch.ones(3, dtype=torch.float64, requires_grad=True)
        mean = dm.global_mean(torch.arange(3.0, device="cuda"), weight)
        # As in Lightning's teardown.
        metric.cpu()
    doubles = [each.what for each in entries if torch.float64 in [dtype for _, dtype, _ in each.operands]]
    return doubles, on_device, metric.compute(), str(metric.dtype), mean


@pytest.mark.sweep
@pytest.mark.parametrize("kind", SPECIMENS)
def test_a_device_without_float64(kind):
    right = pytest.approx(SPECIMENS[kind].expected(SPECIMENS[kind].merged([[1, 2], [3]])), rel=1e-5)
    assert on_simulated_cuda(as_on_mps, kind) == ([], right, right, "torch.float64", 1)


def a_large_count_without_float64():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "TYPE_WITHOUT_FLOAT64", "cuda")
        patch.setattr(paths, "kernel_device_type", None)
        metric, one = dm.MeanLoss(), torch.ones((), device="cuda")
        metric.update(one, 2**24)
        for _ in range(1000):
            metric.update(one, one)
        # A number on the CPU does not bring the metric back.
        metric.update(1.0, 0)
        result = metric.compute()
        return metric.totals().count.item(), str(metric.device), str(result.device), str(result.dtype)


@pytest.mark.sweep
def test_counts_stay_exact_on_a_device_without_float64():
    assert on_simulated_cuda(a_large_count_without_float64) == (2**24 + 1000, "cuda:0", "cuda:0", "torch.float32")


@pytest.mark.parametrize(("has_fp64", "widest"), [(True, torch.float64), (False, torch.float32)])
def test_an_xpu_is_asked_for_float64(monkeypatch, has_fp64, widest):
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: SimpleNamespace(has_fp64=has_fp64))
    assert devices.widest_dtype(torch.device("xpu", 0)) is widest
