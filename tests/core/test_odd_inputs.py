"""Inputs that are easy to misread: they give the right number, or an error that says what to do."""

from math import log

import numpy as np
import pytest
import torch
import torchmetrics

import ddp_metrics as dm
from tests.core.routes import fed, right
from tests.support.specimens import SPECIMENS, TAKE_LOGITS, floats

MASKED = np.ma.array([1.0, 100.0], mask=[0, 1])

every_metric_of_losses = pytest.mark.parametrize("kind", [kind for kind in SPECIMENS if kind not in TAKE_LOGITS])


def give(metric, kind, value, weight=None):
    keywords = {"BitsPerByte": {"num_bytes": 4}, "GroupedMean": {"group": 0}}.get(kind, {})
    metric(({"once": value} if kind == "KeyedMean" else value), weight, **keywords)


@every_metric_of_losses
@pytest.mark.parametrize(
    "arguments", [(MASKED,), (np.ones(2), MASKED), (np.ma.masked,)], ids=["value", "weight", "0-d"]
)
def test_a_masked_array_is_refused(kind, arguments):
    metric = fed(kind, [1, 2])
    with pytest.raises(TypeError, match=r"(?i)mask"):
        give(metric, kind, *arguments)
    assert floats(metric.compute()) == right(kind, [[1, 2]])


@pytest.mark.parametrize(
    "call",
    [
        lambda: dm.BitsPerByte().update(np.ones(2), num_bytes=MASKED),
        lambda: dm.GroupedMean(2).update(np.ones(2), group=np.ma.array([0, 1], mask=[0, 1])),
        lambda: dm.MetricCollection([dm.MeanLoss(), dm.Total()]).update(MASKED),
        lambda: dm.global_mean(torch.ones(2), MASKED),
    ],
    ids=["num_bytes", "group", "collection", "global_mean"],
)
def test_a_masked_array_is_refused_elsewhere_too(call):
    with pytest.raises(TypeError, match=r"(?i)mask"):
        call()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@every_metric_of_losses
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_a_nested_tensor_is_refused_and_changes_nothing(kind, layout):
    metric, nested = fed(kind, [1, 2]), torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=layout)
    for arguments in [(nested,), (1.0, nested)]:
        with pytest.raises((TypeError, ValueError), match=r"nested|dense"):
            give(metric, kind, *arguments)
    assert floats(metric.compute()) == right(kind, [[1, 2]])


@pytest.mark.parametrize(
    ("loss_shape", "count", "num_bytes"),
    [
        ((), [4], [8]),
        ((1,), [4], [8]),
        ((1, 1), [[4]], [[8]]),
        ((), 4, [8]),
        ((), [4], 8),
        ((), [1, 3], [2, 6]),
        ((), [True, True, False], [1, 3, 50]),
        # With a loss for each element, the bytes are weighted like it.
        ((2,), [1, 3], [2, 2]),
    ],
)
def test_a_bit_for_each_token_of_two_bytes(backend, loss_shape, count, num_bytes):
    bits, loss = dm.BitsPerByte(), torch.full(loss_shape, log(2), dtype=torch.float64, device=backend.device)
    step = bits(loss, backend.tensor(count), num_bytes=backend.tensor(num_bytes))
    assert [step.item(), bits.compute().item()] == pytest.approx([0.5] * 2)


def test_one_document_with_its_loss_as_a_number():
    assert dm.BitsPerByte()(log(2), torch.tensor([4]), num_bytes=torch.tensor([8])).item() == pytest.approx(0.5)


@pytest.mark.parametrize("labels", [(2, 3), (6,)])
@pytest.mark.parametrize("build", [dm.Perplexity, lambda: dm.MetricCollection([dm.MeanLoss(), dm.Perplexity()])])
def test_logits_given_to_perplexity(build, labels):
    with pytest.raises(ValueError, match="LogitsPerplexity"):
        build().update(torch.zeros(*labels, 50), torch.ones(labels, dtype=torch.int64))


@pytest.mark.parametrize("score", [dm.token_losses, lambda *batch: dm.LogitsPerplexity().update(*batch)])
def test_logits_with_the_vocabulary_in_the_middle(score):
    labels = torch.ones(2, 3, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"(?i)transpose"):
        score(torch.zeros(2, 50, 3), labels)
    with pytest.raises(ValueError, match="shift") as refusal:
        score(torch.zeros(2, 4, 50), labels)
    assert "transpose" not in str(refusal.value)


def test_the_stock_collection_given_to_a_reporter():
    with pytest.raises(TypeError, match="torchmetrics"):
        dm.Reporter(torchmetrics.MetricCollection([dm.MeanLoss()]), every=1)


@pytest.mark.parametrize("transform", [torch.sum, lambda means: means[:1]], ids=["to a scalar", "to fewer"])
@pytest.mark.parametrize("route", ["compute", "compute_local"])
@pytest.mark.parametrize("kind", ["KeyedMean", "GroupedMean"])
def test_a_transform_that_loses_the_names(kind, route, transform):
    with pytest.raises(ValueError, match=r"transform.*shape"):
        getattr(fed(kind, [1], transform=transform), route)()
