"""A metric that was built on the meta device loses nothing that it is given."""

import pytest
import torch

import ddp_metrics as dm
from tests.core.routes import every_metric, fed, loaded, right, saved
from tests.support.specimens import SPECIMENS, floats


@pytest.mark.parametrize("in_a_collection", [False, True])
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (dm.Total, 513),
        (dm.MeanLoss, 256.5),
        (dm.Maximum, 512),
        (lambda: dm.WindowedMean(2), 256.5),
        (lambda: dm.MovingAverage(0.5), 257 / 1.5),
    ],
)
def test_a_number_and_then_a_tensor(build, expected, in_a_collection):
    with torch.device("meta"):
        metric = build()
        updated = dm.MetricCollection([metric]) if in_a_collection else metric
    updated.update(512)
    updated.update(torch.tensor(1.0))
    assert metric.compute().item() == pytest.approx(expected, rel=1e-12)


def test_numbers_and_then_tensors_with_keys_groups_and_bytes():
    with torch.device("meta"):
        keyed, grouped, bits = dm.KeyedMean(), dm.GroupedMean(["a"]), dm.BitsPerByte()
    for value in (5.0, torch.tensor(1.0)):
        keyed.update({"a": value})
        grouped.update(value, group="a")
        bits.update(value, num_bytes=1)
    assert [floats(keyed.compute()), floats(grouped.compute()), bits.totals().sum] == [{"a": 3}, {"a": 3}, 6]


@every_metric
def test_a_loaded_state(kind):
    with torch.device("meta"):
        metric = SPECIMENS[kind].build()
    loaded(metric, saved(fed(kind, [1])))
    assert floats(SPECIMENS[kind].feed(metric, [2]).compute()) == right(
        kind, [[*SPECIMENS[kind].kept_by_saving([1]), 2]]
    )
