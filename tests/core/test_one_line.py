"""torchmetrics' own classes, with nothing changed but their base class, are exact on 3 ranks of which one is idle."""

import pytest

from ddp_metrics import ExactMetric
from tests.core.routes import loaded, saved
from tests.core.stock_classes import AFTER, BEFORE, STOCK, UNSAVABLE, numbers
from tests.support.watch import collectives

WITH_SUMS = [
    "BinaryAccuracy",
    "BinaryHingeLoss",
    "BinaryAUROC-binned",
    "MulticlassF1Score",
    "MulticlassCohenKappa",
    "MultilabelConfusionMatrix",
    "MultilabelRankingLoss",
    "MeanSquaredError",
    "MeanAbsolutePercentageError",
    "ExplainedVariance",
    "KLDivergence",
    "WordErrorRate",
    "EditDistance",
    "BLEUScore",
    "CHRFScore",
    "Perplexity",
]
OTHERS = [
    "BinaryAveragePrecision",
    "MulticlassROC",
    "R2Score-growing",
    "SpearmanCorrCoef",
    "PearsonCorrCoef",
    "ExtendedEditDistance",
    "RetrievalMAP",
    "RetrievalMRR",
    "RetrievalNormalizedDCG",
    "MaxMetric",
]


def on_exact_metric(rank, name):
    stock = STOCK[name]

    def build():
        # This puts ExactMetric between the stock class and torchmetrics.Metric.
        return type(stock.name, (stock.kind, ExactMetric), {})(**stock.options)

    metric = build()
    calls = [numbers(metric(*stock.batch(seed))) for seed in BEFORE[rank][:1]]
    stock.feed(metric, BEFORE[rank][1:])
    with collectives() as issued:
        found, count = {"blocking": metric.compute()}, issued()
    found["async"] = metric.compute_async().result()
    if name not in UNSAVABLE:
        found["resumed"] = stock.feed(loaded(build(), saved(metric)), AFTER[rank]).compute()
    metric.reset()
    found["after a reset"] = stock.feed(metric, AFTER[rank]).compute()
    return calls, {route: numbers(result) for route, result in found.items()}, count


@pytest.mark.sweep
@pytest.mark.parametrize("name", WITH_SUMS + OTHERS)
def test_a_stock_class_on_exact_metric_gives_the_value_of_one_process(ranks, name):
    stock = STOCK[name]
    expected = dict.fromkeys(["blocking", "async"], stock.on_one_process(BEFORE))
    expected["after a reset"] = stock.on_one_process(AFTER)
    if name not in UNSAVABLE:
        expected["resumed"] = stock.on_one_process(BEFORE, AFTER)
    for seeds, (calls, found, count) in zip(BEFORE, ranks(3, on_exact_metric, name, deadline=30), strict=True):
        assert found == expected
        assert calls == [stock.on_one_process([[seed]]) for seed in seeds[:1]]
        if name in WITH_SUMS:
            assert count == 1
