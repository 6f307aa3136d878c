"""What is particular to the metrics beyond the plain means."""

from math import inf, log, nan

import numpy as np
import pytest
import torch

from ddp_metrics import (
    BitsPerByte,
    GroupedMean,
    KeyedMean,
    Maximum,
    MetricCollection,
    Minimum,
    MovingAverage,
    Total,
    WindowedMean,
)
from tests.support.specimens import floats
from tests.support.watch import collectives

tensor = torch.tensor


@pytest.mark.parametrize(
    ("kind", "argument", "error", "message"),
    [
        *[(WindowedMean, bad, ValueError, "`window` must be between 1 and 100,000") for bad in (0, -1, 10**12)],
        *[(WindowedMean, bad, TypeError, "`window` must be an integer") for bad in (2.5, "3", None, True)],
        *[(MovingAverage, bad, ValueError, "`decay` must lie strictly between") for bad in (0, 1, -0.5, 1.5, nan)],
        *[(MovingAverage, bad, TypeError, "`decay` must be a number") for bad in ("0.9", None)],
        *[(GroupedMean, bad, ValueError, "`groups` must .* 1,048,576") for bad in (0, 10**12, [], range(10**12))],
        *[(GroupedMean, bad, TypeError, "`groups`") for bad in ("web", 2.0, None, True, {"a"}, ["a", 1])],
        (GroupedMean, ["a", "b", "a"], ValueError, "'a' twice"),
    ],
)
def test_bad_sizes(kind, argument, error, message):
    with pytest.raises(error, match=message):
        kind(argument)


def test_a_nan_that_left_the_window_leaves_no_trace(backend):
    metric = WindowedMean(2)
    for value, weight in [(nan, 1), (1e300, -1), (1, 1)]:
        metric.update(backend.tensor(value, torch.float64), backend.tensor(weight))
        assert metric.compute().isnan()
    metric.update(3, 3)
    assert metric.totals() == (10, 4, 0)
    metric.update(nan, 0)
    assert metric.compute() == 3


def test_moving_average_has_no_start_up_bias_and_counts_whole_nans(backend):
    metric = MovingAverage(0.75, nonfinite="skip").to(backend.device)
    metric.update(8, 4)
    assert metric.compute() == 8
    metric.update(nan)
    metric.update(0, 0)
    assert metric.totals() == (18, 2.25, 1)


def test_total_is_weighted():
    metric = Total()
    metric.update(tensor([1, 2, 3]), tensor([2, 0, 1]))
    assert metric.compute() == 5


@pytest.mark.parametrize(
    ("value", "weight", "num_bytes", "nats_per_byte"),
    [
        (2.0, 6, 24, 0.5),
        (tensor([2.0]), 6, tensor([24]), 0.5),
        (tensor([1.0, 3.0, nan]), tensor([1, 1, 0]), tensor(8), 0.5),
        (tensor([1.0, 3.0, nan]), tensor([2, 1, 0]), tensor([1, 8, -1]), 0.5),
        (tensor(2.0), tensor([1, 1, 0]), tensor([3, 5, 9]), 0.5),
        (tensor([1.0, nan]), None, tensor([2, 7]), 0.5),
        (tensor([1.0, nan]), None, tensor([2, -7]), nan),
        (1.0, 1, tensor(-2), nan),
        (1.0, tensor(-1), 2, nan),
    ],
)
def test_bits_per_byte(value, weight, num_bytes, nats_per_byte):
    metric = BitsPerByte(nonfinite="skip")
    metric.update(nan, 0, num_bytes=5)
    metric.update(nan, 3, num_bytes=5)
    metric.update(value, weight, num_bytes=num_bytes)
    assert metric.compute().item() == pytest.approx(nats_per_byte / log(2), nan_ok=True)


@pytest.mark.parametrize("num_bytes", [-1, None, torch.ones(2), torch.ones(2, 1)])
def test_bad_byte_counts(num_bytes):
    metric = BitsPerByte()
    with pytest.raises((TypeError, ValueError), match="`num_bytes`"):
        metric.update(torch.ones(2, 2), num_bytes=num_bytes)
    assert metric.totals() == (0, 0, 0)


@pytest.mark.parametrize(
    ("value", "weight", "propagated", "skipped"),
    [
        ([-3, -1, nan, 9], [1, 2, 0, 0], (-1, -3), (-1, -3)),
        ([1, nan, 2], [1, 1, 1], (nan, nan), (2, 1)),
        ([inf, -inf, 2], [1, 1, 1], (inf, -inf), (2, 2)),
        ([-inf], [1], (-inf, -inf), (nan, nan)),
        ([1, 2], [1, -1], (nan, nan), (nan, nan)),
        ([], [], (nan, nan), (nan, nan)),
    ],
)
def test_extremes(value, weight, propagated, skipped):
    for policy, expected in [("propagate", propagated), ("skip", skipped)]:
        found = [kind(nonfinite=policy)(tensor(value), tensor(weight)).item() for kind in (Maximum, Minimum)]
        assert found == pytest.approx(expected, nan_ok=True)


def extremes_with_a_nan(rank, poisoned):
    metrics = Maximum(), Minimum()
    for metric in metrics:
        metric.update(nan if rank == poisoned else rank)
    return [metric.compute().isnan() for metric in metrics]


@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_reaches_the_extremes_of_every_rank(ranks, poisoned):
    assert ranks(3, extremes_with_a_nan, poisoned) == [[True, True]] * 3


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        (1, [nan, 3, nan]),
        (np.int64(1), [nan, 3, nan]),
        (tensor(2), [nan, nan, 3]),
        (tensor([[0], [2]]), [2, nan, 5]),
        (np.array([[0, 1]]), [3, 3, nan]),
        (tensor([[2, 0], [0, -100]], dtype=torch.int8), [4, nan, 1]),
    ],
)
def test_group_ids(group, expected):
    metric = GroupedMean(3)
    step = metric(tensor([[1.0, 3.0], [5.0, nan]]), tensor([[1, 1], [1, 0]]), group=group)
    assert step.tolist() == pytest.approx(expected, nan_ok=True)
    assert metric.compute().tolist() == pytest.approx(expected, nan_ok=True)


def test_a_nan_stays_in_its_group_and_totals_have_the_shape_of_the_result():
    metric = GroupedMean(["code", "web"])
    metric.update(2.0, 3, group="web")
    metric.update(tensor(nan), group=tensor([0]))
    assert [floats(each) for each in metric.totals()] == [
        pytest.approx({"code": nan, "web": 6}, nan_ok=True),
        {"code": 1, "web": 3},
        {"code": 1, "web": 0},
    ]


@pytest.mark.parametrize(
    "group",
    [2, -1, "news", tensor([[0], [2]]), tensor([[-1, 0]]), tensor([0, 1, 1]), tensor([[0.0], [1.0]]), None, True],
)
def test_bad_groups(group):
    metric = GroupedMean(["code", "web"], nonfinite="skip")
    with pytest.raises((TypeError, ValueError), match="`group`"):
        metric.update(torch.ones(2, 2), group=group)
    assert floats(metric.totals().count) == {"code": 0, "web": 0}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("stray", "loss"), [(2, 1.0), (-1, nan)])
def test_a_stray_id_that_cannot_be_read_makes_every_group_nan(device, stray, loss):
    torch._dynamo.reset()
    metric = GroupedMean(2, nonfinite="skip")
    update = torch.compile(metric.update, backend="eager", fullgraph=True) if device == "cpu" else metric.update
    update(tensor([1.0, 1.0, loss], device=device), group=tensor([0, 1, stray], device=device))
    assert metric.compute().isnan().all()


def test_plots_keep_names_as_text():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    named, numbered = GroupedMean([r"$\bad{$", "_web"]), GroupedMean(3)
    named.update(tensor([1.0, 2.0]), group=tensor([0, 1]))
    numbered.update(tensor([3.0, 2.0, 1.0]), group=torch.arange(3))
    figure, ax = named.plot()
    figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"$\bad{$", "_web"]
    assert numbered.plot()[1].lines[0].get_xydata().tolist() == [[0, 3], [1, 2], [2, 1]]
    pyplot.close("all")


def keys_differ(rank):
    metric = KeyedMean(check_ranks=False)
    metric.update([{"a": 1, "b": 10}, {"c": 7, "a": 3}][rank])
    first, local = metric.compute(), metric.compute_local()
    if rank == 1:
        metric.update({"new": 4}, 2)
    with collectives() as issued:
        pending = metric.compute_async()
        metric.reset()
        metric.update({"b": rank})
        return first, pending.result(), metric.compute(), issued(), local


def test_keys_are_matched_by_name(ranks):
    known = {"a": 2, "b": 10, "c": 7}
    shared = known, {**known, "new": 4}, {"b": 0.5}, 2
    assert ranks(2, keys_differ) == [(*shared, {"a": 1, "b": 10}), (*shared, {"a": 3, "c": 7})]


def test_the_call_gives_the_keys_of_that_batch():
    metric = KeyedMean()
    metric.update({"a": 1})
    assert floats(metric({"b": 2})) == {"b": 2}
    assert metric({}) == {}


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ({"a": 1, "b": None}, TypeError, "For the key 'b': `value` .* None"),
        ({"a": 1, 2: 1}, TypeError, "keys .* must be strings"),
        (1.0, TypeError, "must be a dict"),
        ({str(index): 1 for index in range(10_001)}, ValueError, "at most 10,000 keys"),
    ],
)
def test_bad_dicts_add_nothing(value, error, message):
    metric = KeyedMean()
    with pytest.raises(error, match=message):
        metric.update(value)
    assert metric.compute() == {}


@pytest.mark.parametrize("in_collection", [False, True])
def test_a_plotted_history_may_gain_keys_and_their_names_stay_text(in_collection):
    terms, name = KeyedMean(), r"$\no_such_symbol$"
    history = [{"ce": 1.0}, {"ce": 2.0, name: 5.0}]
    if in_collection:
        terms = MetricCollection({"terms": terms})
    figure, ax = terms.plot([terms(each) for each in history], **({"together": True} if in_collection else {}))
    figure.canvas.draw()
    assert ax.get_legend().get_texts()[1].get_text().endswith(name)
    assert ax.lines[1].get_ydata().tolist() == pytest.approx([nan, 5], nan_ok=True)
