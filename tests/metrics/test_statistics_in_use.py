"""The statistics in reports, `self.log`, compiled steps, CUDA graphs and plots."""

from math import isnan, nan, sqrt

import pytest
import torch
from pytest import approx  # noqa: PT013
from torch._dynamo.utils import counters

import ddp_metrics as dm
from tests.lightning.test_exact_against_stock import fitted
from tests.support.simulated_cuda.child import on_simulated_cuda, on_simulated_ranks
from tests.support.specimens import SPECIMENS, batch, floats, kept
from tests.support.watch import log_lines, no_host_sync

KINDS = ["StandardDeviation", "StandardError", "ConfidenceInterval", "Quantiles", "RankSpread"]


def all_five():
    return dm.MetricCollection({kind: SPECIMENS[kind].build() for kind in KINDS})


def right(history):
    flat = {}
    for kind in KINDS:
        value = SPECIMENS[kind].expected(history)
        flat |= {f"{kind}/{key}": each for key, each in value.items()} if isinstance(value, dict) else {kind: value}
    return approx(flat, rel=1e-12)


def report_three_steps(rank):
    """Each rank has a batch, then none has, then the second alone."""
    metrics, written, reports = all_five(), {}, []
    metrics.add_metrics({"steps": dm.Total()})

    def write(values, step):
        written[step] = {name: each for name, each in values.items() if name.split("/")[0] in KINDS}

    with log_lines() as lines, dm.Reporter(metrics, every=1, writer=write, on_report=reports.append) as reporter:
        for seed in [[1, 0, 0], [2, 0, 3]][rank]:
            metrics.update_each({**dict.fromkeys(KINDS, batch(seed)), "steps": 1})
            reporter.step()
    return written, lines, [each.values for each in reports]


def test_a_report_leaves_out_those_with_no_data(ranks):
    (written, lines, values), (_, _, on_the_other_rank) = ranks(2, report_three_steps)
    assert written == {1: right([[1], [2]]), 2: {}, 3: right([[], [3]])}
    assert [[kind in line for kind in KINDS] for line in lines] == [[True] * 5, [False] * 5, [True] * 5]
    assert {name for name, each in values[1].items() if isnan(each)} == written[1].keys()
    assert on_the_other_rank[2] == values[2] == {**written[3], "steps": 6}


def written_after(metrics, *args, **kwargs):
    written = {}
    with dm.Reporter(metrics, every=1, writer=lambda values, step: written.update(values)) as reporter:
        metrics.update(*args, **kwargs)
        reporter.step()
    return {name: each for name, each in written.items() if "per_second" not in name}


def test_a_report_shows_a_nan_that_comes_from_data():
    written = written_after(all_five(), torch.tensor([1, nan]))
    assert [name for name, each in written.items() if not isnan(each)] == [
        "RankSpread/low_rank",
        "RankSpread/high_rank",
    ]
    assert len(written) == 12


@pytest.mark.parametrize(("groups", "name"), [(2, "spread/1"), (["a", "b"], "spread/b")])
def test_a_report_leaves_out_a_group_with_no_data(groups, name):
    spread = dm.StandardDeviation(0, groups, name="spread")
    assert written_after(spread, torch.tensor([1, 3]), group=1) == {name: 1}


def tokens_per_step(rank, kind):
    metrics, reports = all_five(), []
    with dm.Reporter(metrics, every=1, tokens=kind, on_report=reports.append) as reporter:
        metrics.update(*batch(1 + rank))
        reporter.step()
    return reports[0].tokens_per_second / reports[0].steps_per_second


@pytest.mark.parametrize("kind", KINDS)
def test_each_can_count_a_reports_tokens(ranks, kind):
    assert ranks(2, tokens_per_step, kind) == [approx(len(kept([1, 2])))] * 2


def fit_all_five(rank):
    metrics = dict(all_five().items())

    def train(module, seed):
        for kind, metric in metrics.items():
            # The second rank sits the last step out.
            if seed:
                metric.update(*batch(seed))
                module.log(kind, metric, on_step=True, on_epoch=True)

    return fitted(train, [[1, 2, 3, 4], [5, 6, 0, 0]][rank], members=metrics, accumulate_grad_batches=2)


def test_self_log_gives_all_ranks_and_micro_batches(ranks):
    series = ranks(2, fit_all_five)[0]

    def logged(level, at):
        return {name.replace(level, ""): points[at][1] for name, points in series.items() if level in name}

    assert [logged("_step", 0), logged("_step", 1)] == [right([[1, 2], [5, 6]]), right([[3, 4]])]
    assert logged("_epoch", 0) == right([[1, 2, 3, 4], [5, 6]])


def compile_on_a_rank(rank, compiler):
    torch._dynamo.reset()
    metrics, grouped = all_five(), dm.StandardDeviation(groups=2)

    @torch.compile(backend=compiler, fullgraph=True)
    def step(losses, mask, shifted):
        grouped.update(shifted, group=torch.arange(2)[:, None])
        return metrics(losses, mask)

    for seed in (1 + rank, 3 + rank):
        latest = step(*batch(seed), 1e9 + torch.tensor([[seed], [2 * seed]], dtype=torch.float64))
    return latest, metrics.compute(), grouped.compute()


@pytest.mark.sweep
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_a_compiled_step_on_ranks(ranks, compiler):
    together = right([[1, 3], [2, 4]]), approx([sqrt(5 / 3), 2 * sqrt(5 / 3)], rel=1e-12)
    found = ranks(2, compile_on_a_rank, compiler, deadline=900)
    assert found == [(right([[3]]), *together), (right([[], [4]]), *together)]


def replay_a_graph():
    metrics, grouped = all_five(), dm.StandardDeviation(groups=2)
    losses, mask, ids = (each.cuda() for each in (*batch(9), torch.arange(2)[:, None]))

    def update():
        metrics.update(losses, mask)
        grouped.update(losses, mask, group=ids)

    update()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        update()
    metrics.reset()
    grouped.reset()
    results = []
    for seed in (1, 2, 3):
        for static, new in zip((losses, mask), batch(seed), strict=True):
            static.copy_(new)
        with no_host_sync("cuda"):
            graph.replay()
            results.append(metrics.compute())
    return list(map(floats, results)), floats(grouped.compute())


@pytest.mark.parametrize("is_simulated", [True, pytest.param(False, marks=pytest.mark.gpu)])
@pytest.mark.sweep
def test_each_replay_of_a_cuda_graph_counts(is_simulated):
    results, by_sample = on_simulated_cuda(replay_a_graph) if is_simulated else replay_a_graph()
    assert results == [right([[1]]), right([[1, 2]]), right([[1, 2, 3]])]
    assert by_sample == approx([torch.tensor(kept([1, 2, 3], sample)).std().item() for sample in range(2)], rel=1e-6)


@pytest.mark.gpu
def test_reduce_overhead_sees_each_step():
    torch._dynamo.reset()
    counters.clear()
    metrics = all_five().cuda()
    step = torch.compile(lambda losses, mask: metrics.update(losses, mask) or losses + 1, mode="reduce-overhead")
    for seed in range(1, 7):
        step(*(each.cuda() for each in batch(seed)))
    assert floats(metrics.compute()) == right([range(1, 7)])
    assert not counters["inductor"]["cudagraph_skips"]


def reduce_on_gpus(rank):
    torch.cuda.set_device(rank)
    metrics, inputs = all_five().cuda(), [each.cuda() for each in batch(1 + rank)]
    with no_host_sync("cuda"):
        metrics.update(*inputs)
        results = metrics.compute()
    return results


@pytest.mark.sweep
def test_no_host_sync_under_nccl():
    assert on_simulated_ranks(2, reduce_on_gpus) == [right([[1], [2]])] * 2


class InHalves(dm.StandardError):
    def update(self, value):
        for half in value.chunk(2):
            super().update(half)


def test_a_subclass_may_update_twice_in_a_call():
    error = InHalves()
    assert error(1e9 + torch.tensor([1.0, 3.0], dtype=torch.float64)) == 1
    assert error(1e9 + torch.tensor([5.0, 11.0], dtype=torch.float64)) == 3
    assert error.compute() == approx(sqrt(56 / 12))


@pytest.fixture
def pyplot():
    module = pytest.importorskip("matplotlib.pyplot")
    yield module
    module.close("all")


def corners(band):
    return {tuple(point) for point in band.get_paths()[0].vertices.tolist()}


def test_an_interval_is_a_line_in_a_band(pyplot):
    history = [{"low": 1, "mean": 2, "high": 4}, {"low": 0, "mean": 1, "high": 2}]
    _, ax = dm.ConfidenceInterval(name="loss").plot(
        [{key: torch.tensor(each[key]) for key in each} for each in history]
    )
    assert (list(ax.lines[0].get_ydata()), ax.get_ylabel()) == ([2, 1], "loss")
    assert corners(*ax.collections) == {(0, 1), (0, 4), (1, 0), (1, 2)}
    assert corners(*dm.ConfidenceInterval().plot(history[0])[1].collections) == {(0, 1), (0, 4), (1, 1), (1, 4)}


def test_quantiles_are_lines(pyplot):
    tail, (_, given) = dm.Quantiles([0.5, 1]), pyplot.subplots()
    _, ax = tail.plot([tail(torch.tensor(values)) for values in ([1, 2, 9], [3, 4, 5])], given)
    assert ax is given
    assert {line.get_label(): list(line.get_ydata()) for line in ax.lines} == {"p50": [2, 4], "p100": [9, 5]}
    with pytest.raises(ValueError, match=r"keys \['p50', 'p100'\]"):
        tail.plot(torch.ones(2))


def test_a_rank_spread_names_the_ranks_that_are_furthest_out(pyplot):
    rows = [(1, 2, 0, 1), (nan, nan, nan, nan), (0.5, 3, 2, 3), (1, 9, 0, 5)]
    _, ax = dm.RankSpread().plot(
        [dict(zip(["low", "high", "low_rank", "high_rank"], row, strict=True)) for row in rows]
    )
    assert [(text.get_text(), text.xy) for text in ax.texts] == [("rank 2", (2, 0.5)), ("rank 5", (3, 9))]


def test_the_spreads_of_named_groups_are_bars(pyplot):
    spread = dm.StandardDeviation(0, ["a", "b"])
    spread.update(torch.tensor([[1, 3], [0, 8]]), group=["a", "b"])
    assert [bar.get_width() for bar in spread.plot()[1].patches] == [1, 4]


def test_a_collection_plots_each_in_its_own_way(pyplot):
    metrics = dm.MetricCollection({"interval": dm.ConfidenceInterval(), "tail": dm.Quantiles(0.5)})
    history = [metrics(torch.tensor(values)) for values in ([1, 3], [5, 7])]
    (_, interval), (_, tail) = metrics.plot(history)
    assert (list(interval.lines[0].get_ydata()), len(interval.collections)) == ([2, 6], 1)
    assert list(tail.lines[0].get_ydata()) == [1, 5]
