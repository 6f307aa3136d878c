"""Each kind of state in a metric of your own, over ranks with unequal or no data, and through a checkpoint."""

from math import nan

import pytest
import torch
import torch.distributed as dist

from ddp_metrics import Maximum, MeanLoss, MetricCollection, SyncError
from tests.core.own_metrics import InPlace, Mean, Products, Range, Reassigned, WordErrorRate
from tests.core.routes import assert_all, global_values, loaded, saved
from tests.support.watch import collectives

INT64 = torch.iinfo(torch.int64)


def count_collectives(rank):
    builds = [
        WordErrorRate,
        Range,
        lambda: MetricCollection([WordErrorRate(), InPlace(0), Mean(), MeanLoss()]),
        lambda: MetricCollection([WordErrorRate(), Range(), Maximum()]),
    ]
    counts = []
    for metric in (build() for build in builds):
        for reduce in (metric.compute, metric.compute_async, metric.compute_local):
            with collectives() as issued:
                result = reduce()
                if reduce == metric.compute_async:
                    result.result()
                counts.append(issued())
    return counts


def test_sums_take_one_collective_and_extremes_one_more(ranks):
    assert ranks(2, count_collectives) == [[1, 1, 0, 2, 2, 0] * 2] * 2


def cross_and_recover(rank):
    metrics = [InPlace(name="train"), InPlace(name="val")]
    for metric, value in zip(metrics, (1.0, 100.0), strict=True):
        metric.update(value)
    with pytest.raises(SyncError, match="train"):
        metrics[rank].compute()
    return [each.compute() for each in metrics]


def test_the_rank_check_tells_own_metrics_apart(ranks):
    assert ranks(2, cross_and_recover) == [[2, 200]] * 2


def keep_to_a_scope(rank):
    group = [dist.new_group(members) for members in ([0], [1, 2])][rank > 0]
    results = []
    for options in ({"process_group": group}, {"sync_on_compute": False}):
        metric = InPlace(**options)
        metric.update(1.0 + rank)
        results.append((metric.compute(), loaded(InPlace(**options), saved(metric)).compute()))
    return results


def test_the_options_choose_the_ranks(ranks):
    assert ranks(3, keep_to_a_scope) == [[(shared, shared), (own, own)] for shared, own in [(1, 1), (5, 2), (5, 3)]]


def feed(metric, batches):
    for batch in batches:
        metric.update(*(torch.tensor(each) for each in (batch if isinstance(batch, tuple) else (batch,))))
    return metric


def reduce_and_save(rank, kind, arguments, batches):
    unchecked = feed(kind(*arguments, check_ranks=False), batches[rank]).compute()
    metric = feed(kind(*arguments), batches[rank])
    checkpoint, values = saved(metric), global_values(metric)
    # A report holds floats, which round the largest integers.
    return checkpoint, values.pop("report"), values | {"unchecked": unchecked}


def resume(rank, kind, arguments, checkpoint, batches):
    return feed(loaded(feed(kind(*arguments), batches), checkpoint), batches * (rank == 1)).compute()


# The class, its arguments, each rank's batches and their result; then more batches, and the result with those too.
STATES = {
    "floats": (InPlace, [0.0], [[2.0**40, 1.0], [], [0.5]], 2**40 + 1.5, [1.0], 2**40 + 2.5),
    "integers": (InPlace, [0], [[2**62 + 1], [], [-7, 2]], 2**62 - 4, [1], 2**62 - 3),
    "the ends of int64": (InPlace, [0], [[INT64.max], [INT64.min], []], -1, [3], 2),
    "a matrix": (InPlace, [[0, 0]], [[], [[1, 2]], [[3, 4]]], [4, 6], [[1, 1]], [5, 7]),
    "a float default": (InPlace, [10.0], [[1.0], [2.0], []], 13, [4.0], 17),
    "an integer default": (InPlace, [2**60], [[], [1], [2]], 2**60 + 3, [4], 2**60 + 7),
    "a default and no data": (InPlace, [10.0], [[], [], []], 10, [4.0], 14),
    "grown, first idle": (Reassigned, [0.0], [[], [[1.0, 2.0]], [[3.0, 4.0]]], [4, 6], [[1.0, 1.0]], [5, 7]),
    "grown on one rank": (Reassigned, [0], [[[1, 2, 3]], [], []], [1, 2, 3], [1], [2, 3, 4]),
    "grown beside a scalar": (Reassigned, [0.0], [[5.0], [], [[1.0, 2.0]]], [6, 7], [1.0], [7, 8]),
    "grown from a default": (Reassigned, [10.0], [[], [[1.0, 2.0]], []], [11, 12], [[1.0, 1.0]], [12, 13]),
    "extremes": (Range, [], [[-5.0, -3.0], [], [-4.0]], {"high": -3, "low": -5}, [-1.0], {"high": -1, "low": -5}),
    "integer extremes": (
        Range,
        [INT64.min, INT64.max],
        [[2**62 + 1], [], [2**62 + 2]],
        {"high": 2**62 + 2, "low": 2**62 + 1},
        [-(2**62) - 1],
        {"high": 2**62 + 2, "low": -(2**62) - 1},
    ),
    "extremes at the ends of int64": (
        Range,
        [INT64.min, INT64.max],
        [[INT64.min + 1], [INT64.max - 1], []],
        {"high": INT64.max - 1, "low": INT64.min + 1},
        [INT64.min, INT64.max],
        {"high": INT64.max, "low": INT64.min},
    ),
    **{
        f"lists by {reduction}": (
            Products,
            [reduction],
            [[], [([1.0], [2.0])], [([3.0, 4.0], [5.0, 6.0]), ([7.0], [8.0])]],
            97,
            [([1.0], [3.0])],
            100,
        )
        for reduction in ("cat", None)
    },
    **{
        f"empty lists by {reduction}": (Products, [reduction], [[], [], []], 0, [([1.0], [3.0])], 3)
        for reduction in ("cat", None)
    },
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", STATES)
def test_by_every_route_and_after_a_resume_on_fewer_ranks(ranks, name):
    kind, arguments, batches, expected, later, resumed = STATES[name]
    results = ranks(3, reduce_and_save, kind, arguments, batches, deadline=30)
    for _, report, everywhere in results:
        assert_all(everywhere, expected)
        # In a report, a metric that no rank has updated is NaN.
        assert report == pytest.approx(expected if any(batches) else nan, rel=1e-15, nan_ok=not any(batches))
    assert ranks(2, resume, kind, arguments, results[-1][0], later, deadline=30) == [resumed] * 2


@pytest.mark.parametrize(
    ("batches", "high", "low"),
    [
        ([[[nan, 1.0]], [[7.0, 2.0]], []], [nan, 2], [nan, 1]),
        ([[], [[7.0, 2.0]], [[nan, 1.0]]], [nan, 2], [nan, 1]),
        ([[], [[torch.inf, 2.0]], [[0.0, -torch.inf]]], [torch.inf, 2], [0, -torch.inf]),
    ],
)
def test_extremes_that_are_not_finite_reach_every_rank(ranks, batches, high, low):
    expected = {"high": pytest.approx(high, nan_ok=True), "low": pytest.approx(low, nan_ok=True)}
    assert ranks(3, extremes_by_three_routes, batches, deadline=30) == [[expected] * 3] * 3


def extremes_by_three_routes(rank, batches):
    metric = feed(Range(), batches[rank])
    return [metric.compute(), metric.compute_async().result(), loaded(Range(), saved(metric)).compute()]


def test_a_default_counts_once_in_calls_and_merges():
    metric, other = InPlace(10.0), InPlace(10.0)
    assert [metric(1.0), metric(2.0), metric.compute()] == [11, 12, 13]
    other.update(4.0)
    metric.merge_state(other)
    assert (metric.compute(), other.compute()) == (17, 14)


class Joined(Products):
    def compute(self):
        return self.left


def join_in_rank_order(rank):
    metric = Joined()
    for size in [[2, 1], [], [3]][rank]:
        metric.update(torch.full((size, 2), rank), torch.zeros(1))
    return (joined := metric.compute()), str(joined.dtype), len(metric.left)


def test_cat_joins_in_rank_order_and_leaves_each_rank_its_own(ranks):
    joined = [[0, 0]] * 3 + [[2, 2]] * 3
    assert ranks(3, join_in_rank_order) == [(joined, "torch.int64", own) for own in (2, 0, 1)]


def product(stacked):
    return stacked.prod(0)


def own_reduction(rank, reduction):
    metric = InPlace([1.0, 1.0], reduction)
    if rank != 1:
        metric.update(torch.tensor([1.0, 2.0]) + rank)
    for holder in (metric, MetricCollection({"m": metric, "loss": MeanLoss()})):
        with pytest.raises(ValueError, match="held"):
            holder.global_state_dict()
    return metric.compute(), metric.compute_async().result(), MetricCollection({"m": metric}).compute()["m"]


@pytest.mark.parametrize(("reduction", "expected"), [(None, [[2, 3], [1, 1], [4, 5]]), (product, [8, 15])])
def test_none_and_callables_see_the_ranks_stacked_and_cannot_be_saved(ranks, reduction, expected):
    assert ranks(3, own_reduction, reduction) == [(expected,) * 3] * 3


def largest_item(items):
    return torch.cat(list(items)).max()


def reduce_a_list(rank):
    metric = Joined(largest_item)
    for value in [[], [1.0], [5.0, 3.0]][rank]:
        metric.update(torch.tensor([value]), torch.zeros(1))
    return metric.compute()


def test_a_callable_sees_the_items_of_all_ranks_lists(ranks):
    assert ranks(3, reduce_a_list, deadline=30) == [5] * 3


@pytest.mark.parametrize(
    ("saver", "message"), [(Mean, "Mean"), (lambda: InPlace([0.0] * 3), "shape")], ids=["class", "shape"]
)
def test_the_state_of_another_metric_is_refused(saver, message):
    metric = feed(InPlace([0.0] * 2), [1.0])
    with pytest.raises(ValueError, match=message):
        loaded(metric, saved(saver()))
    assert metric.compute().tolist() == [1, 1]


def test_persistent_states_are_copied_in():
    metric, fresh = feed(InPlace(), [3.0]), feed(InPlace(), [100.0])
    assert metric.state_dict() == {}
    for each in (metric, fresh):
        each.persistent(True)
    fresh.load_state_dict(state := {key: each.float() for key, each in metric.state_dict().items()})
    fresh.update(2.0**40)
    assert (fresh.compute().item(), state["held"].item()) == (2**40 + 3, 3)
