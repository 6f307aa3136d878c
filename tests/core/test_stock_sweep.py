"""torchmetrics' classes as members of our collection on 3 ranks, against the same class on one process."""

import pytest

from ddp_metrics import MetricCollection, Total
from tests.core.routes import loaded, saved
from tests.core.stock_classes import AFTER, BEFORE, STOCK, UNSAVABLE, numbers

# Between them, they have every kind of state and of result.
QUICK = {
    "BinaryAUROC",
    "BinaryROC-binned",
    "BinaryAccuracy-samplewise",
    "MulticlassF1Score",
    "MulticlassPrecisionRecallCurve",
    "MultilabelConfusionMatrix",
    "MeanSquaredError",
    "R2Score-growing",
    "PearsonCorrCoef",
    "BLEUScore",
    "RetrievalMAP",
    "MaxMetric",
    "MinMetric",
    "CatMetric",
    "PeakSignalNoiseRatio",
    "TotalVariation",
}


def as_a_member(rank, name):
    stock = STOCK[name]

    def build():
        return MetricCollection({"stock": stock.kind(**stock.options), "ranks": Total()})

    def feed(metrics, seeds):
        metrics["ranks"].update(1)
        stock.feed(metrics["stock"], seeds)
        return metrics

    def split(results):
        return results.pop("ranks"), numbers(results)

    metrics = feed(build(), BEFORE[rank])
    found = {"blocking": split(metrics.compute())}
    if name in UNSAVABLE:
        with pytest.raises(ValueError, match=stock.name):
            saved(metrics)
    else:
        found["resumed"] = split(feed(loaded(build(), saved(metrics)), AFTER[rank]).compute())
    pending = metrics.compute_async()
    metrics.reset()
    found["after a reset"] = split(feed(metrics, AFTER[rank]).compute())
    return found | {"async": split(pending.result())}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.sweep) for name in STOCK]
)
def test_a_stock_member_gives_the_value_of_one_process(ranks, name):
    stock = STOCK[name]
    expected = dict.fromkeys(["blocking", "async"], (3, stock.on_one_process(BEFORE)))
    expected["after a reset"] = 3, stock.on_one_process(AFTER)
    if name not in UNSAVABLE:
        expected["resumed"] = 6, stock.on_one_process(BEFORE, AFTER)
    assert ranks(3, as_a_member, name, deadline=30) == [expected] * 3
