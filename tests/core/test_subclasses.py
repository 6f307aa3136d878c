"""A subclass of a built-in metric has its own formula on every route, and may add states."""

from math import nan, sqrt

import pytest
import torch
from lightning_utilities import apply_to_collection

import ddp_metrics as dm
from tests.core.routes import assert_all, every_metric, global_values, loaded, local_values, only_member, saved
from tests.support.specimens import SPECIMENS, floats
from tests.support.watch import collectives

HISTORY = [[1, 2, 3], [], [4]]
ARGUMENTS = {"WindowedMean": [2], "MovingAverage": [0.5], "GroupedMean": [["first", "second"]], "TokenAccuracy": [2]}


def twice(result):
    return apply_to_collection(result, (torch.Tensor, float), lambda each: 2 * each)


def doubled(kind, **options):
    class Doubled(getattr(dm, kind)):
        def compute(self):
            return twice(super().compute())

    return Doubled(*ARGUMENTS.get(kind, []), **options)


def twice_right(kind, history):
    return pytest.approx(twice(SPECIMENS[kind].expected(history)), rel=1e-12)


def test_a_doubled_mean_of_three_is_six():
    metric = doubled("MeanLoss")
    values = {"call": metric(3, 1), **local_values(metric), **global_values(metric)}
    assert_all({route: float(each) for route, each in values.items()}, 6)


def doubled_by_every_route(rank, kind):
    metric = SPECIMENS[kind].feed(doubled(kind), HISTORY[rank])
    with collectives() as issued:
        metric.compute()
        count = issued()
    args, kwargs = SPECIMENS[kind].inputs(rank + 1)
    calls = {}
    for is_synced in (False, True):
        alone, member = (SPECIMENS[kind].feed(doubled(kind, dist_sync_on_step=is_synced), [9]) for _ in range(2))
        calls[is_synced] = [alone(*args, **kwargs), only_member(dm.MetricCollection({"m": member})(*args, **kwargs))]
    return count, calls, local_values(metric), global_values(metric)


@pytest.mark.sweep
@every_metric
def test_an_overridden_formula_holds_on_every_route(ranks, kind):
    for rank, (count, calls, local, everywhere) in enumerate(ranks(3, doubled_by_every_route, kind)):
        assert_all(everywhere, twice_right(kind, HISTORY))
        assert calls[False] == [twice_right(kind, [[]] * rank + [[rank + 1]])] * 2
        assert calls[True] == [twice_right(kind, [[1], [2], [3]])] * 2
        assert count == SPECIMENS[kind].collectives
        if HISTORY[rank]:
            assert_all(local, twice_right(kind, [[]] * rank + [HISTORY[rank]]))


class Described(dm.MeanLoss):
    def compute(self):
        totals = self.totals()
        return {"root": super().compute(), "count": totals.count, "nonfinite": totals.nonfinite, "sum": self.sum.sum()}


def describe(rank):
    metric = Described(transform=torch.sqrt, nonfinite="skip")
    metric.update(torch.nan)
    metric.update(100.0, 0)
    with collectives() as issued:
        call = metric(*[(1.0, 1), (5.0, 3)][rank])
        local = local_values(metric)
        counts = [issued()]
        metric.compute()
        counts.append(issued())
        metric.compute_async().result()
        counts.append(issued())
    return call, local, global_values(metric), counts


def test_states_totals_and_the_parents_formula_are_the_routes_and_start_no_collective(ranks):
    own = [{"root": 1, "count": 1, "sum": 1}, {"root": pytest.approx(sqrt(5)), "count": 3, "sum": 15}]
    for mine, (call, local, everywhere, counts) in zip(own, ranks(2, describe), strict=True):
        assert call == {**mine, "nonfinite": 0}
        assert_all(local, {**mine, "nonfinite": 1})
        assert_all(everywhere, {"root": 2, "count": 4, "sum": 16, "nonfinite": 2})
        assert counts == [0, 1, 2]


class WithBatches(dm.MeanLoss):
    def __init__(self, **options):
        super().__init__(**options)
        self.add_state("batches", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("largest", torch.tensor(0.0), dist_reduce_fx="max")

    def update(self, value, weight=None):
        super().update(value, weight)
        self.batches += 1
        self.largest = self.largest.clamp(min=weight)

    def compute(self):
        return {"mean": super().compute(), "batches": self.batches, "largest": self.largest}


def count_batches(rank):
    metric = WithBatches()
    # Beside a plain mean, whose update a collection may share among its members.
    metrics = dm.MetricCollection({"plain": dm.MeanLoss(), "counting": metric})
    for batch in [[(1.0, 1), (1.0, 1)], [], [(3.0, 6)]][rank]:
        metrics.update(*batch)
    return saved(metric), global_values(metric), metric.compute()["batches"]


def test_added_states_are_reduced_reset_and_saved(ranks):
    for checkpoint, everywhere, after_the_report in ranks(3, count_batches):
        assert_all(everywhere, {"mean": 2.5, "batches": 3, "largest": 6})
        assert after_the_report == 0
        resumed = loaded(WithBatches(), checkpoint)
        assert floats(resumed(10.0, 2)) == {"mean": 10, "batches": 1, "largest": 2}
        assert floats(resumed.compute()) == {"mean": 4, "batches": 4, "largest": 6}


def test_a_subclass_keeps_the_released_shape():
    class OneGroup(dm.GroupedMean):
        def compute(self):
            return 2 * super().compute()

    plain, metric = dm.GroupedMean(1), OneGroup(1)
    assert [each(3.0, group=0).tolist() for each in (plain, metric)] == [[3], [6]]
    assert [each.tolist() for each in (metric.compute(), *local_values(metric).values())] == [[6]] * 3


@pytest.mark.parametrize(
    ("kind", "values"), [(dm.MeanLoss, [3, nan, 7]), (dm.Maximum, [5, nan, 7]), (dm.Total, [6, 0, 7])]
)
def test_a_call_covers_all_that_an_update_adds_be_it_much_or_nothing(kind, values):
    class Chunked(kind):
        def update(self, chunks):
            for chunk in chunks:
                super().update(chunk)

    metric = Chunked()
    assert [metric(chunks).item() for chunks in ([5.0, 1.0], [], [7.0])] == pytest.approx(values, nan_ok=True)
    assert (metric.totals(), metric.update_count) == ((13, 3, 0), 3)
