"""The statistics against NumPy and statsmodels, on any split of the data."""

import pickle
from math import inf, isnan, nan, sqrt

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from ddp_metrics import (
    ConfidenceInterval,
    GroupedMean,
    MetricCollection,
    Quantiles,
    RankSpread,
    StandardDeviation,
    StandardError,
    token_losses,
)
from tests.core.routes import loaded, saved
from tests.support.specimens import floats
from tests.support.watch import collectives

SHARES = (0, 0.001, 0.25, 0.5, 0.9, 0.999, 1)


def doubles(data):
    return torch.tensor(data, dtype=torch.float64)


def result(metric, *args, **kwargs):
    metric.update(*args, **kwargs)
    return floats(metric.compute())


def small_cases(rank):
    values, groups = doubles([[0, 1, 5, 5], [1, 4, 6, 8], []][rank]), torch.tensor([0, 0, 1, 1] * (rank < 2)).long()
    ragged = [(1, 1), (3, 3), (nan, 0)][rank]
    return {
        "spread": result(StandardDeviation(), values),
        "groups": result(StandardDeviation(groups=2), values, group=groups),
        "large mean": result(StandardDeviation(), 1e9 + rank),
        "rows": result(StandardError(), doubles([[[1, 1]], [[3, 3]], []][rank])),
        "ragged": result(StandardError(), *ragged),
        "ragged mean": result(ConfidenceInterval(), *ragged)["mean"],
    }


def test_small_cases_over_ranks(ranks):
    spreads = {"spread": approx(2.8158, abs=5e-5), "groups": approx([sqrt(3), sqrt(2)]), "large mean": 1}
    assert ranks(3, small_cases) == [{**spreads, "rows": 1, "ragged": 0.75, "ragged mean": 2.5}] * 3


def documents(seed, offset):
    """Rows of values about `offset`, their integer weights with NaN under each 0, and a group for each row."""
    random = np.random.default_rng(seed)
    rows, length = random.integers(12, 40), random.integers(1, 9)
    values = offset + random.normal(size=(rows, 1)) + random.normal(size=(rows, length))
    weights = random.integers(0, 4, (rows, length))
    weights[:6, 0], weights[-1] = 1, 0
    return np.where(weights > 0, values, nan), weights, np.arange(rows)[:, None] % 3


def statistics():
    return MetricCollection(
        {
            "spread": StandardDeviation(),
            "grouped": StandardDeviation(0.5, groups=["a", "b", "c"]),
            "error": StandardError(),
            "interval": ConfidenceInterval(0.9),
            "tail": Quantiles(SHARES),
        }
    )


def fed_rows(data, batches, device="cpu"):
    metrics = statistics()
    for rows in batches:
        values, weights, groups = (torch.from_numpy(each[rows]).to(device) for each in data)
        metrics.update(values, weights, group=groups)
    return metrics


def clustered(values, weights, level):
    """The mean, its standard error and its interval, from a regression on a constant with errors clustered by row."""
    from statsmodels.regression.linear_model import WLS

    rows, _ = kept = weights.nonzero()
    fit = WLS(values[kept], np.ones(len(rows)), weights[kept]).fit(cov_type="cluster", cov_kwds={"groups": rows})
    return fit.params.item(), fit.bse.item(), fit.conf_int(1 - level)[0]


def assert_right(found, data, offset):
    # Taking the offset away is exact, and spares the references the cancellation that is under test.
    (values, weights, groups), near_zero = data, data[0] - offset
    mean, error, (low, high) = clustered(near_zero, weights, 0.9)
    moments = {"spread": np.repeat(near_zero, weights.ravel()).std(ddof=1), "error": error}
    for group, name in enumerate("abc"):
        moments[f"grouped/{name}"] = np.repeat(near_zero, (weights * (groups == group)).ravel()).std(ddof=0.5)
    assert {name: found[name] for name in moments} == approx(moments, rel=1e-9)
    ends = [found[f"interval/{name}"] - offset for name in ("low", "mean", "high")]
    assert ends == approx([low, mean, high], abs=1e-9 + 1e-15 * abs(offset))
    quantiles = np.quantile(np.repeat(values, weights.ravel()), SHARES, method="inverted_cdf")
    assert tail_of(found) == approx(quantiles.tolist(), rel=0.01)


def tail_of(found):
    return [value for name, value in found.items() if name.startswith("tail/")]


CASES = [(seed, offset) for seed in range(5) for offset in (0, -50, 1e9)]


def split_at_random(rank):
    results = []
    for seed, offset in CASES:
        data, random = documents(seed, offset), np.random.default_rng(seed)
        rows = len(data[0])
        owners = random.choice(3, rows, p=np.roll([0.8, 0.2, 0] if seed % 2 else [0.6, 0.3, 0.1], seed))
        own = random.permutation(np.flatnonzero(owners == rank))
        metrics = fed_rows(data, np.array_split(own, random.integers(1, 6)) if len(own) else [])
        with collectives() as issued:
            results.append((metrics.compute(), issued()))
    return results


def test_uneven_and_idle_ranks_give_what_numpy_and_statsmodels_do(ranks):
    first, *others = ranks(3, split_at_random)
    assert others == [first, first]
    for (seed, offset), (found, issued) in zip(CASES, first, strict=True):
        data = documents(seed, offset)
        assert_right(found, data, offset)
        assert (tail_of(found), issued) == (tail_of(floats(fed_rows(data, [slice(None)]).compute())), 1)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_every_backend(backend, offset):
    data = documents(7, offset)
    metrics = fed_rows(data, [slice(5), slice(5, 5), slice(5, 6), slice(6, None)], backend.device)
    assert_right(floats(metrics.compute()), data, offset)


@pytest.mark.sweep
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1000), st.sampled_from([0, 3, -1e6, 1e12]), st.data())
def test_no_split_into_ranks_and_batches_changes_a_result(seed, offset, draw):
    data = documents(seed, offset)
    place = st.tuples(st.integers(0, 3), st.integers(0, 2))
    places = np.array(draw.draw(st.lists(place, min_size=len(data[0]), max_size=len(data[0]))))
    first, *others = (fed_rows(data, [(places == (rank, at)).all(1) for at in range(3)]) for rank in range(4))
    for other in others:
        for name, member in first.items():
            member.merge_state(other[name])
    split, whole = floats(first.compute()), floats(fed_rows(data, [slice(None)]).compute())
    assert split == approx(whole, rel=1e-9)
    assert tail_of(split) == tail_of(whole)


def test_a_large_mean_survives_saving_and_many_updates():
    values, spread = 1e12 + np.random.default_rng(0).normal(size=2000), StandardDeviation()
    for index, value in enumerate(values.tolist()):
        spread = loaded(StandardDeviation(), saved(spread)) if index == 1000 else spread
        spread.update(value)
    assert spread.compute().item() == approx((values - 1e12).std(ddof=1), rel=1e-9)


@pytest.mark.parametrize("shape", [(5, 3, 2), (5, 1, 1), (1, 3, 2), (1, 1, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_fractional_weights_that_broadcast(backend, shape, dtype):
    random = np.random.default_rng(0)
    values, weights = torch.tensor(20 * random.normal(size=(2, 3, 5))).to(dtype).permute(2, 1, 0), random.random(shape)
    flat, full = values.double().numpy().reshape(5, 6), np.broadcast_to(weights, (5, 3, 2)).reshape(5, 6)
    inputs = values.to(backend.device), backend.tensor(weights)
    variance = np.cov(flat.ravel(), aweights=full.ravel(), ddof=0)
    assert result(StandardDeviation(0), *inputs) == approx(sqrt(variance), rel=1e-12)
    assert result(StandardError(), *inputs) == approx(clustered(flat, full, 0.95)[1], rel=1e-12)
    median = np.quantile(flat, 0.51, weights=full, method="inverted_cdf")
    assert result(Quantiles(0.51), *inputs) == {"p51": approx(median, rel=0.01)}


def test_what_a_row_is(backend):
    values = backend.tensor([1.0, 1.0, 3.0, 3.0])
    assert result(StandardError(), values.view(2, 2)) == 1
    assert result(StandardError(), values) == approx(sqrt(1 / 3))
    assert isnan(result(StandardError(), values[None]))
    # A mean loss with its mask is one row, whatever the mask's shape.
    error = StandardError()
    error.update(values[0], backend.tensor([[1, 0], [0, 0]]))
    assert result(error, values[2], backend.tensor([[1, 1], [1, 0]])) == 0.75


def test_too_little_data():
    assert isnan(result(StandardDeviation(), 2.0))
    assert isnan(result(StandardDeviation(2), doubles([1, 3])))
    assert result(StandardDeviation(0), 2.0) == result(StandardDeviation(), 2.0, 3) == 0
    assert result(ConfidenceInterval(), 2.0, 9) == approx({"low": nan, "mean": 2, "high": nan}, nan_ok=True)
    by_group = result(StandardDeviation(groups=3), doubles([1, 3, 5]), group=torch.tensor([0, 0, 1]))
    assert by_group == approx([sqrt(2), nan, nan], nan_ok=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_shares_that_round_to_more_than_1_leave_no_weight_either(dtype):
    shares = torch.tensor([0.5, 0.5 + torch.finfo(dtype).eps], dtype=dtype)
    assert isnan(result(StandardDeviation(), doubles([1, 3]), shares))
    assert result(StandardDeviation(0), doubles([1, 3]), shares * 1e-9) == approx(1)
    assert result(StandardDeviation(), doubles([1, 3]), doubles([0.5005, 0.5005])) == approx(sqrt(1001))


def test_a_falling_transform_keeps_the_ends_in_order():
    values, margin = doubles([1, 3]), 1.959963984540054
    found = result(ConfidenceInterval(transform=torch.reciprocal), values)
    assert found == approx({"low": 1 / (2 + margin), "mean": 1 / 2, "high": 1 / (2 - margin)})
    # An end that the transform cannot take does not spoil the other.
    found = result(ConfidenceInterval(transform=torch.sqrt), values - 1)
    assert found == approx({"low": nan, "mean": 1, "high": sqrt(1 + margin)}, nan_ok=True)


def test_weights_too_small_to_square_do_not_give_an_error_of_0():
    assert isnan(result(StandardError(), doubles([1, 3]), doubles([1e-170, 1e-170])))
    assert result(StandardError(), doubles([1, 3]), doubles([1e-100, 1e-100])) == approx(1)


def coverage(rows, *, tokens_as_rows=False, trials=2000):
    """The share of 95% intervals that hold the true mean of 3. Half of the variance is shared within a document."""
    random, interval, covered = np.random.default_rng(0), ConfidenceInterval(), 0
    for _ in range(trials):
        losses = random.gamma(4, 0.5, (rows, 1)) + random.exponential(1, (rows, 32))
        mask = np.arange(32) < random.integers(1, 33, (rows, 1))
        found = interval(losses[mask]) if tokens_as_rows else interval(losses, mask)
        covered += bool(found["low"] <= 3 <= found["high"])
    return covered / trials


def test_the_interval_covers_the_true_mean_as_often_as_it_says():
    assert 0.93 <= coverage(200) <= 0.97


def test_it_is_too_narrow_where_the_manual_says():
    assert coverage(5, trials=300) < 0.9
    assert coverage(200, tokens_as_rows=True, trials=300) < 0.6


def median_of_each(values, device="cpu"):
    tail = Quantiles(0.5)
    return [tail(torch.tensor(each, dtype=torch.float64, device=device))["p50"].item() for each in values]


def test_quantiles_are_within_one_percent_over_their_whole_range():
    # Both sides of every 128th in one power of two, which is where buckets meet, and then all magnitudes.
    edges = np.arange(128, 257) / 128
    magnitudes = np.concatenate([edges, np.nextafter(edges, 0), np.geomspace(1e-12, 1e12, 500)])
    values = np.sort(np.concatenate([-magnitudes, [0], magnitudes]))
    found = result(Quantiles((np.arange(len(values)) + 0.5) / len(values)), values)
    assert list(found.values()) == approx(values.tolist(), rel=0.01, abs=0)


def test_whole_numbers_up_to_100_are_exact():
    assert list(result(Quantiles(np.arange(1, 101) / 100), torch.arange(1, 101)).values()) == list(range(1, 101))


@pytest.mark.parametrize("weight", [0.1, 1 / 3, 0.7])
def test_rounding_in_the_weights_does_not_break_a_tie(weight):
    values, shares = doubles(range(1, 11)).repeat_interleave(30), [each / 10 for each in range(1, 11)]
    for batch_size in (7, 50, 300):
        tail = Quantiles(shares)
        for batch in values.split(batch_size):
            tail.update(batch, torch.full_like(batch, weight))
        assert list(floats(tail.compute()).values()) == list(range(1, 11))


def test_rounding_in_a_share_does_not_break_a_tie():
    # The third is 0.30000000000000004.
    assert list(result(Quantiles(np.linspace(0, 1, 11)[1:]), torch.arange(1, 11)).values()) == list(range(1, 11))
    assert list(result(Quantiles([1 / 3, 2 / 3]), torch.arange(1, 4)).values()) == [1, 2]


def test_one_token_in_trillions_breaks_a_tie():
    assert result(Quantiles(0.5), doubles([1, 2]), doubles([1e12, 1e12 + 1])) == {"p50": 2}


def test_the_ends_are_the_extremes_however_little_they_weigh():
    assert result(Quantiles([0, 1]), doubles([-50, 1, 50]), doubles([1e-20, 1, 1e-20])) == {"p0": -50, "p100": 50}


def test_quantiles_outside_their_range(backend):
    values = [9e-13, -9e-13, 5e-324, -0.0, 1.2e12, -1.2e12, 1e308, inf, -inf]
    assert median_of_each(values, backend.device) == [0, 0, 0, 0, inf, -inf, inf, inf, -inf]
    assert result(Quantiles([0, 0.5, 1]), backend.tensor([inf, 2, -inf])) == {"p0": -inf, "p50": 2, "p100": inf}


def all_nan(found):
    return all(map(isnan, found.values()))


def of_three(backend, values, weights, **options):
    kinds = StandardDeviation, StandardError, Quantiles
    metrics = MetricCollection([kind(**options) for kind in kinds])
    found = result(metrics, backend.tensor(values), backend.tensor(weights))
    return found, {name: floats(each.totals().nonfinite) for name, each in metrics.items()}


@pytest.mark.parametrize("bad", [nan, inf, -inf])
def test_values_that_are_not_finite(backend, bad):
    right = {"StandardDeviation": sqrt(2), "StandardError": 1, "Quantiles/p50": 1, "Quantiles/p90": 3}
    for weights, options, counted in [([1, 0, 1], {}, 0), ([1, 1, 1], {"nonfinite": "skip"}, 1)]:
        found, nonfinite = of_three(backend, [1, bad, 3], weights, **options)
        assert (found, set(nonfinite.values())) == (approx({**right, "Quantiles/p99": 3}), {counted})
    found, nonfinite = of_three(backend, [1, bad, 3], [1, 1, 1])
    assert all_nan({name: each for name, each in found.items() if isnan(bad) or "/" not in name})
    assert set(nonfinite.values()) == {1}


@pytest.mark.parametrize("nonfinite", ["propagate", "skip"])
@pytest.mark.parametrize("bad", [-1.0, nan, inf])
def test_a_bad_weight_is_never_hidden(backend, bad, nonfinite):
    assert all_nan(of_three(backend, [1.0, 2.0, 3.0], [5, bad, 5], nonfinite=nonfinite)[0])


@pytest.mark.gpu
def test_a_bad_label_or_group_is_never_hidden():
    losses, mask = token_losses(torch.zeros(3, 2, device="cuda"), torch.tensor([0, 1, 7], device="cuda"))
    kinds = StandardDeviation, StandardError, ConfidenceInterval, Quantiles
    assert all_nan(result(MetricCollection([kind(nonfinite="skip") for kind in kinds]), losses, mask))
    groups = torch.tensor([0, 0, 7], device="cuda")
    assert all_nan(result(StandardDeviation(groups=["a"]), torch.ones(3, device="cuda"), group=groups))


def test_a_nan_stays_in_its_group():
    spread = StandardDeviation(groups=["a", "b"])
    spread.update(doubles([[1, 3], [nan, 2]]), group=["a", "b"])
    assert result(spread, 5.0, group="a") == approx({"a": 2, "b": nan}, nan_ok=True)


def test_the_names_of_quantiles():
    names = ["p99.9", "p7", "p0.01", "p100", "p0"]
    assert list(result(Quantiles([0.999, 0.07, 0.0001, 1, -0.0]), 1.0)) == names
    assert list(result(Quantiles(np.array([0.999, 0.07, 0.0001, 1, 0], dtype=np.float32)), 1.0)) == names


def test_a_share_in_float32_means_what_it_prints_as():
    # In float32, 0.1 is a little more, and would reach into the second of ten values.
    for q in (np.float32(0.1), np.array([0.1], dtype=np.float32), torch.tensor([0.1]), torch.tensor(0.1)):
        assert result(Quantiles(q), torch.arange(1, 11)) == {"p10": 1}


@pytest.mark.parametrize(
    ("kind", "arguments", "error", "message"),
    [
        (Quantiles, {"q": 90}, ValueError, "`q` must be between 0 and 1.*got 90"),
        (Quantiles, {"q": [0.5, -0.1]}, ValueError, "got -0.1"),
        (Quantiles, {"q": nan}, ValueError, "got nan"),
        (Quantiles, {"q": []}, ValueError, "`q` is empty"),
        (Quantiles, {"q": [0.5, 0.5]}, ValueError, "`q` has p50 twice"),
        (Quantiles, {"q": "p50"}, TypeError, "`q` must be a number, got str 'p50'"),
        (Quantiles, {"q": [[0.5]]}, TypeError, "`q` must be a number, got list"),
        (ConfidenceInterval, {"level": 95}, ValueError, "`level` must be above 0 and below 1.*got 95"),
        (ConfidenceInterval, {"level": 1}, ValueError, "got 1"),
        (ConfidenceInterval, {"level": nan}, ValueError, "got nan"),
        (ConfidenceInterval, {"level": None}, TypeError, "`level` must be a number, got None"),
        (StandardDeviation, {"correction": -1}, ValueError, "`correction` must be finite and not negative, got -1"),
        (StandardDeviation, {"correction": inf}, ValueError, "got inf"),
        (StandardDeviation, {"correction": True}, TypeError, "`correction` must be a number, got bool"),
        (StandardDeviation, {"groups": 0}, ValueError, "`groups` must be between 1 and"),
        (StandardDeviation, {"groups": ["a", "a"]}, ValueError, "`groups` has the name 'a' twice"),
        (StandardDeviation, {"groups": "ab"}, TypeError, "`groups` must be a number of groups or a list"),
    ],
)
def test_bad_arguments_are_refused_when_it_is_built(kind, arguments, error, message):
    with pytest.raises(error, match=message):
        kind(**arguments)


def test_a_group_is_needed_with_groups_and_refused_without():
    with pytest.raises(TypeError, match="needs `group=`"):
        StandardDeviation(groups=2).update(1.0)
    with pytest.raises(TypeError, match="has no groups"):
        StandardDeviation().update(1.0, group=0)
    metrics = MetricCollection({"all": StandardDeviation(0), "each": GroupedMean(2), "tail": Quantiles(1)})
    with pytest.raises(ValueError, match="the id 2"):
        metrics.update(doubles([7, 9]), group=torch.tensor([0, 2]))
    assert result(metrics, doubles([1, 3]), group=torch.arange(2)) == {"all": 1, "each": [1, 3], "tail/p100": 3}


def test_a_saved_state_serves_other_arguments():
    tail, spread = Quantiles(), StandardDeviation(groups=["a", "b"])
    tail.update(torch.arange(1, 101))
    spread.update(doubles([[1, 3], [0, 8]]), group=["a", "b"])
    assert floats(loaded(Quantiles(0.25), saved(tail)).compute()) == {"p25": 25}
    with pytest.warns(UserWarning, match=r"the groups \['c'\] start empty"):
        resumed = loaded(StandardDeviation(0, groups=["c", "b"]), saved(spread), strict=False)
    assert floats(resumed.compute()) == approx({"c": nan, "b": 4}, nan_ok=True)


def test_pickles_keep_the_arguments():
    data = documents(0, 1e9)
    twin = pickle.loads(pickle.dumps(fed_rows(data, [slice(7)])))
    twin.update(data[0][7:], data[1][7:], group=data[2][7:])
    assert_right(floats(twin.compute()), data, 1e9)


def spreads_of(rank, cases):
    spreads = [RankSpread(transform=lambda means: 10 * means) for _ in cases]
    for spread, case in zip(spreads, cases, strict=True):
        for update in case[rank]:
            spread.update(*update)
    return [list(each.compute().values()) for each in spreads]


def test_the_odd_rank_out(ranks):
    cases = {
        "weighted": ([[(5, 1)], [(1, 3), (9, 1)], [(7, 2)]], [30, 70, 1, 2]),
        "idle": ([[], [(-2, 1)], [(-1, 1)]], [-20, -10, 1, 2]),
        "weight 0": ([[(3, 1)], [(nan, 0)], [(2, 1)]], [20, 30, 2, 0]),
        "NaN is highest": ([[(inf, 1)], [(nan, 1)], [(2, 1)]], [20, nan, 2, 1]),
        "inf is lowest": ([[(nan, 1)], [], [(inf, 1)]], [inf, nan, 2, 0]),
        "only NaN": ([[], [(nan, 1)], []], [nan, nan, 1, 1]),
        "only -inf": ([[], [], [(-inf, 1)]], [-inf, -inf, 2, 2]),
        "a tie": ([[], [(4, 1)], [(4, 2)]], [40, 40, 1, 1]),
        "no data": ([[], [], []], [nan] * 4),
    }
    expected = {name: approx(right, nan_ok=True) for name, (_, right) in cases.items()}
    for found in ranks(3, spreads_of, [updates for updates, _ in cases.values()]):
        assert dict(zip(cases, found, strict=True)) == expected


def spread_in_a_subgroup(rank):
    group = [dist.new_group(members) for members in ([0], [1, 2])][rank > 0]
    return list(result(RankSpread(process_group=group), 10.0 - rank).values())


def test_the_ranks_of_a_subgroup_go_by_their_global_numbers(ranks):
    assert ranks(3, spread_in_a_subgroup) == [[10, 10, 0, 0], [8, 9, 2, 1], [8, 9, 2, 1]]


def save_and_resume_a_spread(rank):
    spread = RankSpread()
    before = result(spread, 100.0 * rank)
    resumed = loaded(RankSpread(), saved(spread))
    return floats(spread.compute()) == before, all_nan(resumed.compute()), result(resumed, 5.0 - rank)


def test_a_rank_spread_is_saved_as_empty_and_keeps_its_own_data(ranks):
    assert (
        ranks(2, save_and_resume_a_spread) == [(True, True, {"low": 4, "high": 5, "low_rank": 1, "high_rank": 0})] * 2
    )


def test_a_reset_forgets_what_was_written_for_other_ranks():
    spread = RankSpread()
    spread.sum, spread.count = torch.tensor([1.0, 9.0]), torch.tensor([1.0, 1.0])
    assert spread.compute()["high"] == 9
    spread.reset()
    spread.update(2.0)
    assert [each.item() for each in spread.compute().values()] == [2, 2, 0, 0]
