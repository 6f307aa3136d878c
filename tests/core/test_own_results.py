"""The `compute` of a metric of your own is its formula on every route."""

from typing import NamedTuple

import pytest
import torch

from ddp_metrics import MetricCollection
from tests.core.own_metrics import InPlace, Products, WordErrorRate
from tests.core.routes import assert_all, global_values, local_values

ROUTES = {
    "call": lambda metric: metric.clone()(2.0),
    "compute": lambda metric: metric.compute(),
    "async": lambda metric: metric.compute_async().result(),
    "local": lambda metric: metric.compute_local(),
    "collection": lambda metric: MetricCollection({"m": metric}).compute()["m"],
}


def error_rates(rank):
    metric = WordErrorRate()
    calls = [metric(*batch) for batch in [[(1, 2), (0, 2)], [], [(9, 12)]][rank]]
    synced = WordErrorRate(dist_sync_on_step=True)
    synced.update(100, 100)
    together = MetricCollection({"m": synced})
    steps = [synced(rank, 4), together(rank, 2)["m"]]
    return calls, steps, local_values(metric), global_values(metric), metric.words


def test_every_route(ranks):
    results = ranks(3, error_rates)
    assert [calls for calls, *_ in results] == [[0.5, 0], [], [0.75]]
    for own, (_, steps, local, everywhere, after_the_report) in zip([0.25, torch.nan, 0.75], results, strict=True):
        assert steps == [0.25, 0.5]
        assert_all(local, pytest.approx(own, nan_ok=True))
        assert_all(everywhere, 0.625)
        assert after_the_report == 0


class PerUpdate(InPlace):
    def compute(self):
        return self.held / self.update_count


def divide_by_updates(rank):
    metric = PerUpdate()
    calls = [metric(value) for value in [[4.0, 4.0], [], [7.0]][rank]]
    return calls, metric.update_count, metric.compute_local(), global_values(metric)


def test_the_update_count_is_the_routes(ranks):
    results = ranks(3, divide_by_updates)
    assert [each[:3] for each in results[::2]] == [([4, 4], 2, 4), ([7], 1, 7)]
    for *_, everywhere in results:
        assert_all(everywhere, 5)


class Pair(NamedTuple):
    narrow: torch.Tensor
    whole: torch.Tensor


class Structured(InPlace):
    def compute(self):
        scale = torch.ones((), requires_grad=True)
        pair = Pair((self.held * scale).float().reshape(1, 1), self.held.long().expand(1, 2))
        return [pair, {"number": self.held.item(), "text": "as it is"}]


@pytest.mark.parametrize("route", ROUTES)
def test_the_result_is_detached_and_squeezed_in_its_own_structure_and_dtype(route):
    metric = Structured()
    metric.update(2.0)
    pair, rest = result = ROUTES[route](metric)
    assert (type(result), type(pair), rest) == (list, Pair, {"number": 2, "text": "as it is"})
    assert (pair.narrow.tolist(), pair.narrow.dtype, pair.narrow.requires_grad) == (2, torch.float32, False)
    assert (pair.whole.tolist(), pair.whole.dtype) == ([[2, 2]], torch.int64)


def test_the_value_of_a_call_cannot_be_a_loss():
    assert not InPlace()(torch.ones((), requires_grad=True) * 2).requires_grad


@pytest.mark.parametrize("route", ROUTES)
def test_a_result_that_is_a_state_is_a_snapshot(route):
    metric = InPlace()
    metric.update(2.0)
    result = ROUTES[route](metric)
    metric.update(1.0)
    assert result == 2
    result.zero_()
    assert metric.compute() == 3


def test_an_async_result_is_of_the_states_when_it_was_started():
    total, products = InPlace(), Products()
    pending = []
    for value in (torch.tensor(2.0), torch.tensor(3.0)):
        total.update(value)
        products.update(value[None], value[None])
        pending += [total.compute_async(), products.compute_async()]
    total.reset()
    products.reset()
    assert [each.result() for each in pending] == [2, 4, 5, 13]
    assert total.last_computed == 5


class Destructive(InPlace):
    """Halves its state in place, and raises if that leaves a negative number."""

    def compute(self):
        self.held /= 2
        if self.held < 0:
            raise ArithmeticError("negative")
        return self.held


def raise_and_go_on(rank, route):
    metric = Destructive()
    metric.update(-4.0)
    with pytest.raises(ArithmeticError, match="negative"):
        ROUTES[route](metric)
    kept = metric.held.item()
    metric.update(10.0)
    return kept, metric.compute(), metric.compute()


@pytest.mark.parametrize("route", [route for route in ROUTES if route != "call"])
def test_a_formula_that_raises_or_writes_leaves_the_states_as_they_were(ranks, route):
    assert ranks(2, raise_and_go_on, route) == [(-4, 6, 6)] * 2


def raise_in_a_call(rank):
    metric = Destructive()
    metric.update(10.0)
    with pytest.raises(ArithmeticError, match="negative"):
        metric(-2.0)
    return metric.compute()


def test_a_call_whose_formula_raises_keeps_the_history_and_still_syncs(ranks):
    # The batch itself may have been counted, for its update went through.
    assert ranks(2, raise_in_a_call) in ([10, 10], [8, 8])
