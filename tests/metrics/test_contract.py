"""What every public metric promises."""

import io
import pickle
import random
from copy import deepcopy
from math import isnan

import numpy as np
import pytest
import torch
import torchmetrics

import ddp_metrics
from ddp_metrics import MetricCollection
from tests.support.specimens import RESUMABLE, SPECIMENS, TAKE_LOGITS, WatchedInputs, floats, kept
from tests.support.watch import collectives

HISTORY = [[1, 2, 3], [4], []]

every_metric = pytest.mark.parametrize("kind", SPECIMENS)


def right(kind, history):
    return pytest.approx(SPECIMENS[kind].expected(history), rel=1e-12)


def fed(kind, seeds, **options):
    return SPECIMENS[kind].feed(SPECIMENS[kind].build(**options), seeds)


def values_of(result):
    return list(result.values()) if isinstance(result, dict) else [result]


def test_every_public_metric_has_a_specimen():
    exported = {name: getattr(ddp_metrics, name) for name in ddp_metrics.__all__}
    metrics = {
        name for name, each in exported.items() if isinstance(each, type) and issubclass(each, torchmetrics.Metric)
    }
    assert metrics == {*SPECIMENS, "ExactMetric"}


def reduce_by_every_route(rank, kind):
    metric = fed(kind, HISTORY[rank])
    with collectives() as issued:
        value = metric.compute()
        count = issued()
    pending = metric.compute_async()
    with metric.sync_context():
        while_synced = metric.compute()
    again, totals = metric.compute(), metric.totals()
    local = metric.compute_local()
    metric.reset()
    return count, local, totals.nonfinite, [value, while_synced, again, pending.result(), metric.last_computed]


@every_metric
def test_exact_over_ranks_with_one_idle(ranks, kind):
    results = ranks(3, reduce_by_every_route, kind)
    for count, _, nonfinite, values in results:
        assert count == SPECIMENS[kind].collectives
        assert values == [right(kind, HISTORY)] * 5
        assert values[0] == results[0][3][0]
        assert set(values_of(nonfinite)) == {0}
    assert results[1][1] == right(kind, [[], HISTORY[1]])


def all_in_one_collection(rank):
    metrics = MetricCollection({kind: fed(kind, HISTORY[rank]) for kind in SPECIMENS})
    with collectives() as issued:
        return metrics.compute(), issued()


def test_all_pack_together(ranks):
    expected = {}
    for kind, specimen in SPECIMENS.items():
        value = specimen.expected(HISTORY)
        expected |= {f"{kind}/{key}": each for key, each in value.items()} if isinstance(value, dict) else {kind: value}
    assert ranks(3, all_in_one_collection) == [(pytest.approx(expected, rel=1e-12), 2)] * 3


def step_values(rank, kind):
    args, kwargs = SPECIMENS[kind].inputs(rank + 1)
    return [fed(kind, [9], dist_sync_on_step=synced)(*args, **kwargs) for synced in (False, True)]


@every_metric
def test_the_call_gives_the_batch(ranks, kind):
    assert ranks(2, step_values, kind) == [[right(kind, own), right(kind, [[1], [2]])] for own in ([[1]], [[], [2]])]


def save(rank, kind):
    file = io.BytesIO()
    torch.save(fed(kind, HISTORY[rank]).global_state_dict(), file)
    return file.getvalue()


def load_and_go_on(rank, kind, saved):
    metric = fed(kind, [99])
    metric.load_global_state_dict(torch.load(io.BytesIO(saved), weights_only=True))
    return metric.compute(), SPECIMENS[kind].feed(metric, [10 + rank]).compute()


@pytest.mark.parametrize("kind", RESUMABLE)
def test_resume_at_another_world_size(ranks, kind):
    saved = ranks(2, save, kind)[1]
    assert list(map(floats, load_and_go_on(0, kind, saved))) == [right(kind, HISTORY), _resumed(kind, [])]
    assert ranks(3, load_and_go_on, kind, saved) == [(right(kind, HISTORY), _resumed(kind, [[11], [12]]))] * 3


def _resumed(kind, further_ranks):
    # Seed 0 stands for an empty step, which ages the second rank's history along with the first's.
    return right(kind, SPECIMENS[kind].merged([[1, 2, 3, 10], [4, 0], *further_ranks]))


@every_metric
def test_merge_state_is_another_rank(kind):
    metric, other = fed(kind, [1, 2, 3], dist_sync_on_step=True), fed(kind, [4])
    metric.merge_state(other)
    assert floats(metric.compute()) == right(kind, SPECIMENS[kind].merged(HISTORY))
    assert floats(other.compute()) == right(kind, [[4]])
    assert floats(SPECIMENS[kind].feed(metric, [10]).compute()) == _resumed(kind, [])


@pytest.mark.quick_in_the_interpreter
@every_metric
def test_every_backend_with_no_host_sync(backend, kind):
    # Group ids and labels are checked by value on the CPU. The next test sees that they are not read elsewhere.
    checks_values = kind in ("GroupedMean", *TAKE_LOGITS)
    metric = SPECIMENS[kind].build()
    inputs = [SPECIMENS[kind].inputs(seed, backend.device) for seed in (1, 2, 3)]
    with backend.no_sync(reads_on_cpu=checks_values):
        for args, kwargs in inputs:
            metric(*args, **kwargs)
        value, pending = metric.compute(), metric.compute_async()
        metric.reset()
    assert floats(value) == floats(pending.result()) == right(kind, [[1, 2, 3]])
    assert all(each.dtype is torch.float64 and each.device.type == backend.device for each in values_of(value))


@every_metric
def test_no_tensor_is_read_on_another_device(kind):
    metric = SPECIMENS[kind].build()
    args, kwargs = SPECIMENS[kind].inputs(1, "meta")
    metric(*args, **kwargs)
    assert all(each.is_meta for each in values_of(metric.compute()))


@pytest.mark.sweep
@every_metric
def test_compiled(kind):
    torch._dynamo.reset()
    metric = SPECIMENS[kind].build()
    step = torch.compile(lambda args, kwargs: metric(*args, **kwargs), backend="aot_eager", fullgraph=True)
    for seed in range(1, 4):
        step(*SPECIMENS[kind].inputs(seed))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert floats(step(*SPECIMENS[kind].inputs(4))) == right(kind, [[4]])
    assert floats(metric.compute()) == right(kind, [[1, 2, 3, 4]])


@every_metric
def test_reset_and_nothing_seen(kind):
    metric = fed(kind, [1])
    assert metric.last_computed is None
    metric.compute()
    metric.reset()
    assert floats(metric.last_computed) == right(kind, [[1]])
    for empty in (metric, SPECIMENS[kind].build()):
        assert all(each == 0 if kind == "Total" else isnan(each) for each in values_of(empty.compute()))
        assert (empty._forward_cache, empty.update_called) == (None, False)
    assert floats(SPECIMENS[kind].feed(metric, [2]).compute()) == right(kind, [[2]])


@every_metric
def test_results_are_snapshots_and_the_state_does_not_grow(kind):
    metric = fed(kind, [1])
    value, local, totals = metric.compute(), metric.compute_local(), metric.totals()
    sizes = [each.numel() for each in metric.metric_state.values()]
    SPECIMENS[kind].feed(metric, range(2, 12))
    assert floats(value) == floats(local) == right(kind, [[1]])
    assert values_of(floats(totals.count))[0] == len(kept([1], 0 if kind == "GroupedMean" else slice(None)))
    assert [each.numel() for each in metric.metric_state.values()] == sizes


@every_metric
def test_transform(kind):
    expected = [-each for each in values_of(SPECIMENS[kind].expected([[1]]))]
    if kind == "ConfidenceInterval":
        expected.reverse()  # Its ends stay in order.
    assert values_of(floats(fed(kind, [1], transform=torch.neg).compute())) == pytest.approx(expected, rel=1e-12)


@every_metric
@pytest.mark.parametrize("copy", [deepcopy, lambda metric: pickle.loads(pickle.dumps(metric))])
def test_copies_are_independent(kind, copy):
    original = fed(kind, [1])
    with torch.inference_mode():
        twin = copy(original)
    SPECIMENS[kind].feed(twin, [2])
    assert (floats(original.compute()), floats(twin.compute())) == (right(kind, [[1]]), right(kind, [[1, 2]]))


@every_metric
def test_persistent_states(kind):
    metric, fresh = fed(kind, [1, 2]), fed(kind, [7])
    assert metric.state_dict() == {}
    metric.persistent(True)
    fresh.load_state_dict(metric.state_dict())
    assert floats(fresh.compute()) == right(kind, [[1, 2]])


@every_metric
def test_inference_mode_leaves_the_metric_usable(backend, kind):
    args, kwargs = SPECIMENS[kind].inputs(1, backend.device)
    with torch.inference_mode():
        metric = SPECIMENS[kind].build()
        metric.update(*args, **kwargs)
        metric.compute()
        metric.reset()
    metric.update(*args, **kwargs)
    assert floats(metric.compute()) == right(kind, [[1]])


@every_metric
def test_built_on_meta(kind):
    with torch.device("meta"):
        model = torch.nn.ModuleList([SPECIMENS[kind].build(), SPECIMENS[kind].build()])
    model[0].to_empty(device="cpu")
    assert [floats(SPECIMENS[kind].feed(metric, [1]).compute()) for metric in model] == [right(kind, [[1]])] * 2


@every_metric
@pytest.mark.parametrize("as_parameters", [False, True])
def test_no_generator_gradient_or_weight_is_touched(kind, as_parameters):
    def generators():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    given = WatchedInputs(kind, as_parameters)
    before = generators()
    metric = SPECIMENS[kind].build()
    results = values_of(metric(*given.args, **given.kwargs)) + values_of(metric.compute())
    assert not any(each.requires_grad for each in [*results, *metric.metric_state.values()])
    assert (generators(), given.touched()) == (before, [])
    assert list(metric.parameters()) == list(metric.buffers()) == []


@every_metric
def test_plot(kind):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    metric = fed(kind, [1])
    _, ax = metric.plot()
    drawn = [bar.get_width() for bar in ax.patches] or [np.unique(line.get_ydata()).item() for line in ax.lines]
    # An interval's ends are a band and the ranks are text, which test_statistics_in_use.py looks at.
    as_lines = {"ConfidenceInterval": slice(1, 2), "RankSpread": slice(2)}.get(kind, slice(None))
    assert drawn == pytest.approx(values_of(SPECIMENS[kind].expected([[1]]))[as_lines])
    _, ax = metric.plot([metric.compute()] * 3)
    assert len(ax.lines[0].get_ydata()) == 3
    pyplot.close("all")
