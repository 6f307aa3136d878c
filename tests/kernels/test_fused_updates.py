"""The updates that keep more than a sum, on shapes that reach each way through the kernels and the CPU's blocks."""

from math import log, nan

import numpy as np
import pytest
import torch

import ddp_metrics as dm
from benchmarks.fused import PER_TOKEN, SEVERAL_INPUTS, per_token_input
from benchmarks.logits import peak_bytes
from benchmarks.measure import Setting
from ddp_metrics.kernels import paths
from tests.support.specimens import SPECIMENS, floats
from tests.support.watch import Operations

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")

GROUPS = 5
# The shapes of the values, the weights and the ids.
SHAPES = {
    "long rows": ((3, 4500), (3, 4500), (3, 1)),
    "many short rows": ((1100, 3), (1100, 1), (1100, 1)),
    "an id for each token": ((9, 130), (9, 130), (9, 130)),
    "an id for each position": ((70, 6), (1, 6), (1, 6)),
    "ids in the middle": ((4, 7, 20), (4, 1, 20), (1, 7, 1)),
    "one id": ((5, 64), (5, 64), ()),
    "too many dimensions": ((2, 3, 2, 3, 2, 3), (2, 1, 2, 1, 2, 1), (2, 3, 1, 1, 2, 3)),
}
# The CPU reads these in several blocks.
LARGE_SHAPES = {
    "blocks of rows": ((300, 1001), (300, 1001), (300, 1001)),
    "rows longer than a block": ((2, 3, 70_001), (2, 1, 70_001), (2, 1, 1)),
    "a last block of one": ((2**17 + 1,), (2**17 + 1,), ()),
}


def check_against_numpy(backend, shapes, nonfinite):
    random = np.random.default_rng(0)
    # Transposed and far from 0, where plain squares would cancel.
    values = (random.normal(size=shapes[0][::-1]) + 1e6).T
    weights, ids = random.integers(0, 3, shapes[1]) / 2, random.integers(0, GROUPS - 1, shapes[2])
    spread, sizes = np.broadcast_to(weights, values.shape).copy(), random.integers(1, 5, values.shape)
    given = np.where(spread == 0, nan, values)
    if nonfinite == "skip":
        given.flat[3], spread.flat[3] = nan, 0
    value, weight, group, num_bytes = map(backend.tensor, (given, weights, ids, sizes))
    metrics = {
        "deviation": (dm.StandardDeviation, (value, weight), {}),
        "error": (dm.StandardError, (value, weight), {}),
        "means": (lambda **options: dm.GroupedMean(GROUPS, **options), (value, weight), {"group": group}),
        "deviations": (
            lambda **options: dm.StandardDeviation(groups=GROUPS, **options),
            (value, weight),
            {"group": group},
        ),
        "bits": (dm.BitsPerByte, (value, weight), {"num_bytes": num_bytes}),
        "keys": (dm.KeyedMean, ({"a": value, "b": -value, "c": value.float()}, weight), {}),
        "median": (lambda **options: dm.Quantiles(0.5, **options), (value - 1e6 + 9, weight), {}),
        "lowest": (dm.Minimum, (value, weight), {}),
    }
    found = {}
    for name, (build, args, kwargs) in metrics.items():
        metric = build(nonfinite=nonfinite).to(backend.device)
        with backend.no_sync():
            # What a call returns comes from the record of the latest update.
            found[name] = metric(*args, **kwargs)
        found[name] = floats(found[name])
        assert floats(metric.compute()) == pytest.approx(found[name], rel=1e-12, nan_ok=True)

    def mean_and_deviation(of):
        if not of.any():
            return nan, nan
        mean = np.average(values, weights=of)
        return mean, np.sqrt((of * (values - mean) ** 2).sum() / (of.sum() - 1))

    mean, deviation = mean_and_deviation(spread)
    means, deviations = zip(*(mean_and_deviation(spread * (ids == each)) for each in range(GROUPS)), strict=True)
    by_row = (spread * (values - mean)).reshape(len(values), -1).sum(1)
    rows = spread.reshape(len(values), -1).any(1).sum()
    median = np.quantile(values - 1e6 + 9, 0.5, weights=spread, method="inverted_cdf")
    assert found == {
        "deviation": pytest.approx(deviation, rel=1e-9),
        "error": pytest.approx(np.sqrt(rows / (rows - 1) * (by_row**2).sum()) / spread.sum(), rel=1e-6),
        "means": pytest.approx(list(means), rel=1e-12, nan_ok=True),
        "deviations": pytest.approx(list(deviations), rel=1e-9, nan_ok=True),
        "bits": pytest.approx((values * spread).sum() / (sizes * spread).sum() / log(2), rel=1e-12),
        "keys": pytest.approx({"a": mean, "b": -mean, "c": np.average(np.float32(values), weights=spread)}, rel=1e-12),
        "median": pytest.approx({"p50": float(median)}, rel=0.01),
        "lowest": values[spread > 0].min(),
    }


@pytest.mark.parametrize(("shapes", "nonfinite"), [*zip(SHAPES, ["propagate", "skip"] * 4, strict=False)])
def test_they_agree_with_numpy(backend, shapes, nonfinite):
    check_against_numpy(backend, SHAPES[shapes], nonfinite)


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("nonfinite", ["propagate", "skip"])
@pytest.mark.parametrize("shapes", LARGE_SHAPES)
def test_large_inputs_agree_with_numpy(backend, shapes, nonfinite):
    check_against_numpy(backend, LARGE_SHAPES[shapes], nonfinite)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in PER_TOKEN if name not in SEVERAL_INPUTS])
def test_the_cpu_needs_less_memory_than_the_input(name):
    losses, mask = per_token_input(2048, 2048)
    update = PER_TOKEN[name](losses.masked_fill_(~mask, nan), mask)
    assert peak_bytes(update, Setting(torch.device("cpu"), tiny=True)) < losses.nbytes


def test_an_id_out_of_range_is_found_in_any_block():
    ids = torch.zeros(300_000, dtype=torch.uint8)
    ids[-1] = 200
    with pytest.raises(ValueError, match="the id 200"):
        dm.GroupedMean(100).update(torch.ones(300_000), group=ids)


@pytest.mark.parametrize("keys", [3, 20, 300])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_each_key_takes_its_own_values(backend, keys, compiled):
    torch._dynamo.reset()
    # Of one kind, so many keys take several launches in a compiled step.
    shapes = [()] * 3 if keys > 20 else [(), (4,), (4100,)]
    values = {f"{key:03}": backend.tensor(torch.full(shapes[key // 2 % 3], float(key))) for key in range(keys)}
    (metric := dm.KeyedMean().to(backend.device)).update(values)
    (torch.compile(metric.update, backend="aot_eager", fullgraph=True) if compiled else metric.update)(values)
    assert floats(metric.totals().sum) == {name: 2 * int(name) * each.numel() for name, each in values.items()}


def test_a_window_longer_than_the_kernel_moves_at_once(backend):
    metric = dm.WindowedMean(1000).to(backend.device)
    metric.sum, metric.count = backend.tensor(torch.arange(1000.0)), backend.tensor(torch.ones(1000))
    metric.update(backend.tensor(-1.0))
    assert metric.sum.tolist() == list(range(-1, 999))


@pytest.mark.parametrize(("weight_dtype", "is_fused"), [(torch.float32, False), (torch.bool, True)])
def test_a_histogram_of_fractional_weights_honours_deterministic_algorithms(backend, weight_dtype, is_fused):
    metric, values = dm.Quantiles(0.5).to(backend.device), backend.tensor([1.0, 2.0, 4.0])
    torch.use_deterministic_algorithms(True)
    try:
        with Operations() as operations:
            metric.update(values, backend.tensor([1, 1, 1], weight_dtype))
    finally:
        torch.use_deterministic_algorithms(False)
    assert ("scatter_add_" not in operations.names) == (is_fused and backend.uses_kernels)
    assert metric.compute() == {"p50": 2}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", SPECIMENS)
def test_a_cuda_graph_replays_every_kind_of_update(kind):
    specimen = SPECIMENS[kind]
    metric, (args, kwargs) = specimen.build().cuda(), specimen.inputs(1, "cuda")
    metric.update(*args, **kwargs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        metric.update(*args, **kwargs)
    graph.replay()
    graph.replay()
    assert floats(metric.compute()) == pytest.approx(specimen.expected([[1, 1, 1]]))
    assert paths.describe_path(torch.device("cuda")) == "Triton kernels"


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in PER_TOKEN if name not in SEVERAL_INPUTS])
def test_sums_of_floats_repeat_bit_for_bit(name):
    losses, mask = (each.cuda() for each in per_token_input(4, 3000))
    states = []
    for _ in range(3):
        (update := PER_TOKEN[name](losses, mask))()
        states.append({key: each.tolist() for key, each in update.func.__self__.metric_state.items()})
    assert states[0] == states[1] == states[2]


def test_an_update_on_the_cpu_works_inside_a_transform():
    metric = dm.StandardDeviation()
    torch.func.grad(lambda values: metric.update(values.detach()) or values.sum())(torch.tensor([1.0, 2.0, 3.0]))
    assert metric.compute() == 1
