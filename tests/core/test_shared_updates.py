"""Stock members share an update only where it is the same work. The reference is each member on its own."""

from copy import deepcopy

import pytest
import torch
from torchmetrics import MeanSquaredError, classification
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryPrecision, BinaryRecall

from ddp_metrics import MetricCollection
from tests.support.specimens import floats
from tests.support.watch import Operations

# Every threshold judges these alike, so that all members' states are equal after them.
CLEAR_CUT = torch.tensor([0.0, 1.0, 1.0]), torch.tensor([0, 1, 0])


def binary(seed):
    generator = torch.Generator().manual_seed(seed)
    preds = torch.rand(50, generator=generator)
    return preds, (torch.rand(50, generator=generator) < preds).long()


def scores(*names):
    return {name: getattr(classification, f"Multiclass{name}")(4) for name in names}


def counting_passes(members):
    metrics, batch = MetricCollection(members), (torch.tensor([0, 1, 2, 2]), torch.tensor([0, 1, 3, 2]))
    metrics.update(*batch)
    with Operations() as operations:
        metrics.update(*batch)
    return operations.names.count("bincount"), floats(metrics.compute())


def test_four_scores_count_the_batch_once():
    alone, _ = counting_passes(scores("Recall"))
    together, results = counting_passes(scores("Accuracy", "F1Score", "Precision", "Recall"))
    assert together == alone > 0
    assert results == pytest.approx({"Accuracy": 0.75, "F1Score": 2 / 3, "Precision": 0.625, "Recall": 0.75})


class Inverted(BinaryAccuracy):
    def update(self, preds, target):
        super().update(1 - preds, target)


class Padded(BinaryAccuracy):
    def _update_state(self, tp, fp, tn, fn):
        super()._update_state(tp, fp + 5, tn, fn)


def nothing(metric):
    pass


def roc(*thresholds):
    return BinaryAUROC(thresholds=torch.tensor([0, *thresholds, 1.0]))


PAIRS = {
    "alike": lambda: (BinaryPrecision(), BinaryRecall(), nothing),
    "another threshold": lambda: (BinaryAccuracy(0.3), BinaryAccuracy(0.7), nothing),
    "other thresholds in a buffer": lambda: (roc(0.1, 0.2), roc(0.4, 0.6), nothing),
    "another ignore_index": lambda: (BinaryAccuracy(), BinaryAccuracy(ignore_index=0), nothing),
    "an update of its own": lambda: (BinaryAccuracy(), Inverted(), nothing),
    "a helper of its own": lambda: (BinaryAccuracy(), Padded(), nothing),
    "another formula": lambda: (MeanSquaredError(), MeanSquaredError(squared=False), nothing),
    "an attribute changes": lambda: (BinaryAccuracy(), BinaryAccuracy(), lambda each: setattr(each, "threshold", 0.9)),
    "a buffer changes in place": lambda: (roc(0.4, 0.6), roc(0.4, 0.6), lambda each: each.thresholds[1:3].mul_(0.2)),
    "one is reset": lambda: (BinaryPrecision(), BinaryRecall(), lambda each: each.reset()),
    "one is fed alone": lambda: (BinaryPrecision(), BinaryRecall(), lambda each: each.update(*binary(9))),
}


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("changed", ["a", "b"])
@pytest.mark.parametrize("name", PAIRS)
def test_each_member_is_as_it_would_be_alone(name, changed, method):
    *pair, change = PAIRS[name]()
    members = dict(zip("ab", pair, strict=True))
    alone, metrics = deepcopy(members), MetricCollection(members)
    for step, batch in enumerate([CLEAR_CUT, CLEAR_CUT, binary(1), binary(2), binary(3)]):
        if step == 3:
            change(metrics[changed])
            change(alone[changed])
        values = getattr(metrics, method)(*batch)
        expected = {key: getattr(each, method)(*batch) for key, each in alone.items()}
        # The states too, since a ratio hides a batch that has been counted twice.
        assert [floats(each.metric_state) for each in members.values()] == [
            floats(each.metric_state) for each in alone.values()
        ]
        if method == "forward":
            assert floats(values) == pytest.approx(floats(expected))
        # Also on the member itself, which must not answer from its cache.
        for results in (metrics.compute(), {key: each.compute() for key, each in members.items()}):
            assert floats(results) == pytest.approx({key: each.compute().item() for key, each in alone.items()})
    assert [each.update_count for each in members.values()] == [each.update_count for each in alone.values()]


def test_a_member_that_is_added_later_has_only_what_follows():
    metrics = MetricCollection({"a": BinaryAccuracy(), "b": BinaryAccuracy()})
    metrics.update(torch.tensor([1, 1, 1]), torch.tensor([0, 0, 0]))
    metrics.add_metrics({"c": BinaryAccuracy()})
    metrics.update(torch.tensor([1]), torch.tensor([1]))
    assert floats(metrics.compute()) == {"a": 0.25, "b": 0.25, "c": 1}
