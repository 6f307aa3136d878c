"""One body for every backend. Expected values come from arithmetic or from Python floats."""

from math import fsum, inf, nan

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from ddp_metrics import LastValue, MeanLoss, MetricCollection, Perplexity
from ddp_metrics.kernels import paths
from tests.support.watch import Operations

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")


def totals_after(backend, *updates, **options):
    metric = MeanLoss(**options).to(backend.device)
    with backend.no_sync():
        for update in updates:
            metric.update(*update)
        totals = metric.totals()
    return [each.item() for each in totals]


def by_python(value, weight):
    pairs = zip(*(each.flatten().tolist() for each in torch.broadcast_tensors(value, weight)), strict=True)
    kept = [(float(v), float(w)) for v, w in pairs if w > 0]
    return [fsum(v * w for v, w in kept), fsum(w for _, w in kept), 0]


def three():
    return MetricCollection({"loss": MeanLoss(), "perplexity": Perplexity(), "last": LastValue()})


@pytest.mark.quick_in_the_interpreter
@pytest.mark.parametrize(
    ("value", "weight", "propagated", "skipped"),
    [
        ([1, 3], [3, 1], [6, 4, 0], [6, 4, 0]),
        ([[1, 1], [9, 9]], [[1], [0]], [2, 2, 0], [2, 2, 0]),
        (2, [[1, 0], [1, 1]], [6, 3, 0], [6, 3, 0]),
        (nan, 0, [0, 0, 0], [0, 0, 0]),
        (nan, [0, 0], [0, 0, 0], [0, 0, 0]),
        ([nan, inf, 3], [0, 0, 2], [6, 2, 0], [6, 2, 0]),
        ([1, nan, 3], [1, 1, 1], [nan, 3, 1], [4, 2, 1]),
        ([1, inf], [1, 2], [inf, 3, 1], [1, 1, 1]),
        ([-inf, inf], [1, 1], [nan, 2, 2], [0, 0, 2]),
        (inf, 5, [inf, 5, 1], [0, 0, 1]),
        (nan, [1, 0, 1], [nan, 2, 2], [0, 0, 2]),
        (1, -1, [nan, nan, 0], [nan, nan, 0]),
        ([1, 1], [2, -1], [nan, nan, 0], [nan, nan, 0]),
        ([1, 1], [1, nan], [nan, nan, 0], [nan, nan, 0]),
        ([nan, 1], [inf, 1], [nan, nan, 0], [nan, nan, 0]),
        ([], [], [0, 0, 0], [0, 0, 0]),
        (nan, [], [0, 0, 0], [0, 0, 0]),
    ],
)
def test_masks_nonfinite_values_and_bad_weights(backend, value, weight, propagated, skipped):
    update = backend.tensor(value, torch.float32), backend.tensor(weight, torch.float32)
    assert totals_after(backend, update) == pytest.approx(propagated, nan_ok=True)
    assert totals_after(backend, update, nonfinite="skip") == pytest.approx(skipped, nan_ok=True)


def test_python_numbers_keep_all_their_bits(backend):
    assert totals_after(backend, (0.1, 2**40 + 1)) == [0.1 * (2**40 + 1), 2**40 + 1, 0]
    assert totals_after(backend, (backend.tensor(3.0), 0.1)) == [3 * 0.1, 0.1, 0]
    assert totals_after(backend, (-0.1, backend.tensor([1, 1]))) == [-0.2, 2, 0]
    assert totals_after(backend, (0.0, 5e-324)) == [0, 5e-324, 0]


def test_cpu_operands_beside_device_ones(backend):
    updates = (
        (backend.tensor(2.0), torch.tensor(3)),
        (backend.tensor([1.0, 5.0]), torch.tensor([1, 0])),
        (torch.ones(2),),
    )
    assert totals_after(backend, *updates) == [9, 6, 0]


@pytest.mark.parametrize("value_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("weight_dtype", [torch.bool, torch.uint8, torch.int32, torch.bfloat16])
def test_dtypes(backend, value_dtype, weight_dtype):
    generator = torch.Generator().manual_seed(0)
    value = (torch.rand(3, 50, generator=generator) * 1000).to(value_dtype)
    weight = torch.randint(0, 250, (3, 50), generator=generator).to(weight_dtype)
    totals = totals_after(backend, (backend.tensor(value), backend.tensor(weight)))
    assert totals == pytest.approx(by_python(value, weight), rel=1e-14)


VIEWS = {
    "transposed": lambda value, weight: (value.transpose(0, 2), weight.transpose(0, 2)),
    "shifted": lambda value, weight: (value[:, :-1], weight[:, 1:]),
    "stepped": lambda value, weight: (value[::2, ::3, ::2], weight[::2, ::3, 1::2]),
    "per sample": lambda value, weight: (value, weight[:, :1, :1]),
    "per position": lambda value, weight: (value, weight[:1, :, :1]),
    "expanded": lambda value, weight: (value[:1].expand_as(weight), weight),
    "one value": lambda value, weight: (value[1, 2, 3], weight[:, ::2]),
    "one weight": lambda value, weight: (value[:, ::2], weight[:1, :1, :1] + 1),
    "six dimensions": lambda value, weight: (
        value.view(2, 2, 2, 3, 2, 4).permute(5, 3, 1, 4, 2, 0),
        weight.view(4, 3, 2, 2, 2, 2),
    ),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strides(backend, view):
    generator = torch.Generator().manual_seed(0)
    value, weight = torch.randn(4, 6, 8, generator=generator), torch.randint(0, 3, (4, 6, 8), generator=generator)
    update = VIEWS[view](backend.tensor(value).requires_grad_(), backend.tensor(weight))
    assert totals_after(backend, update) == pytest.approx(by_python(*VIEWS[view](value, weight)), rel=1e-13)


@pytest.mark.parametrize("size", [1023, 1025, 4097, 30_001])
def test_large_inputs_give_the_same_bits_each_time(backend, size):
    generator = torch.Generator().manual_seed(size)
    value, weight = torch.rand(size, generator=generator), torch.rand(size, generator=generator)
    update = backend.tensor(value), backend.tensor(weight)
    once = totals_after(backend, update)
    assert once == pytest.approx(by_python(value, weight), rel=1e-13)
    assert totals_after(backend, update, update) == [2 * each for each in once]


def test_more_blocks_than_programs(backend, monkeypatch):
    if backend.uses_kernels:
        monkeypatch.setattr("ddp_metrics.kernels.triton_accumulate.MAX_PROGRAMS", 2)
    size = 20_000
    assert totals_after(backend, (backend.tensor(torch.arange(size)),)) == [size * (size - 1) / 2, size, 0]


def test_inputs_are_not_changed_or_kept(backend):
    value, weight = backend.tensor([1.0, nan], torch.float64), backend.tensor([1.0, 0.0], torch.float64)
    metric = LastValue()
    metric.update(value, weight)
    assert value.tolist() == pytest.approx([1, nan], nan_ok=True)
    assert weight.tolist() == [1, 0]
    value.fill_(9)
    assert metric.compute() == 1
    assert metric.device == value.device


def test_a_collection_takes_one_launch_and_nothing_else(backend, monkeypatch):
    if not backend.uses_kernels:
        pytest.skip("counts kernel launches")
    metrics = three().to(backend.device)
    updates = [(backend.tensor(2.0), 3), (backend.tensor(torch.ones(4, 9))[:, 1:], backend.tensor(torch.ones(4, 1)))]
    launches = []

    def count(launcher, device, variant, programs, warps, tables, listed, number, *_):
        launches.append(number)

    monkeypatch.setattr("ddp_metrics.kernels.triton_launch.Launcher.__call__", count)
    monkeypatch.setattr("ddp_metrics.kernels.triton_launch.Launcher.relaunch", lambda *_: False)
    with Operations() as operations:
        for update in updates:
            metrics.update(*update)
    assert launches == [3, 3]
    assert operations.names == []


@pytest.mark.parametrize("members", [8, 9, 300])
@pytest.mark.parametrize("size", [(), (5000,)])
def test_many_members_each_take_the_update_once(backend, members, size):
    metrics = MetricCollection({f"m{index:03}": (LastValue if index % 3 else MeanLoss)() for index in range(members)})
    metrics.to(backend.device)
    for value in (1.0, 5.0):
        metrics.update(backend.tensor(torch.full(size, value)))
    assert [each.item() for each in metrics.compute().values()] == [5 if index % 3 else 3 for index in range(members)]


@pytest.mark.sweep
def test_more_members_than_a_compiled_step_passes_at_once(backend, monkeypatch):
    if backend.uses_kernels:
        monkeypatch.setattr("ddp_metrics.kernels.triton_accumulate.MAX_SLOTS", 4)
    torch._dynamo.reset()
    metrics = MetricCollection({f"m{index}": MeanLoss() for index in range(10)}).to(backend.device)
    torch.compile(metrics.update, backend="aot_eager", fullgraph=True)(backend.tensor(2.0), 3)
    assert [metric.totals() for metric in metrics.values()] == [(6, 3, 0)] * 10


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_compiled_step(backend, compiler):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(compiler)
    metrics, alone = three().to(backend.device), MeanLoss().to(backend.device)

    @torch.compile(backend=counter, fullgraph=True)
    def step(loss, count):
        metrics.update(loss, count)
        return alone(loss, count)

    count = backend.tensor(2)
    assert [step(backend.tensor(float(loss)), count).item() for loss in range(20)] == list(range(20))
    assert counter.frame_count == 1
    assert (alone.compute(), metrics.compute()["loss"], metrics.compute()["last"]) == (9.5, 9.5, 19)
    alone.reset()
    step(backend.tensor(7.0), count)
    assert (alone.compute(), counter.frame_count) == (7, 1)


@pytest.mark.sweep
def test_compiled_step_with_python_numbers_and_changing_shapes(backend):
    torch._dynamo.reset()
    metric = MeanLoss()
    step = torch.compile(lambda value, weight: metric.update(value, weight), backend="aot_eager", fullgraph=True)
    for size in range(1, 13):
        step(backend.tensor(1.0), size)
        step(backend.tensor(torch.full((2, size), 3.0)), backend.tensor([[1], [0]]))
    assert metric.totals() == (4 * 78, 2 * 78, 0)


def test_the_state_follows_the_input_with_no_host_read():
    metrics = three()
    metrics(torch.ones(2, 3, device="meta"), torch.ones(2, 1, device="meta"))
    assert all(value.is_meta for value in metrics.compute().values())
    # A dry run leaves nothing behind, and swallows nothing that comes after it.
    metrics.update(1.0, 2)
    assert metrics["loss"].totals() == (2, 2, 0)


def test_other_tensor_dtypes_and_subclasses(backend):
    class Tagged(torch.Tensor):
        pass

    eight_bit = backend.tensor(torch.tensor([1.0, 2.0]).to(torch.float8_e4m3fn))
    assert totals_after(backend, (eight_bit,), (backend.tensor([3.0]).as_subclass(Tagged),)) == [6, 3, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 100_000])
def test_cuda_graph_replays_survive_reset_and_loading(size):
    metrics = three()
    value, weight = torch.ones(size, device="cuda"), torch.ones(size, device="cuda")
    metrics.update(value, weight)
    saved = metrics.global_state_dict()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        metrics.update(value, weight)
    metrics.reset()
    metrics.load_global_state_dict(saved)
    for loss, mean in [(3, 2), (8, 4)]:
        value.fill_(loss)
        graph.replay()
        assert (metrics.compute()["loss"], metrics.compute()["last"]) == (mean, loss)
    assert paths.describe_path(value.device) == "Triton kernels"


def test_a_view_whose_memory_holds_the_other_sign(backend):
    negated = torch.tensor([1j, 2j], device=backend.device).conj().imag
    assert totals_after(backend, (negated,), (negated[0],), (negated[0],)) == [-5, 4, 0]
