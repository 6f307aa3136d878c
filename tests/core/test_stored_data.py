"""What release 0.2.0 stores beyond 0.1.0: pickles of version 2, a user's own states, and the mixin's sums."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import ddp_metrics as dm
from ddp_metrics.lightning import MetricCheckpoint
from tests.support.pickled_classes import EveryKindOfState, LogsEveryWay
from tests.support.specimens import SPECIMENS, floats
from tests.support.trainers import our_warnings, own_batches, trainer

# Written once by that release, and never again: they stand for users' files.
FIXTURES = Path(__file__).parents[1] / "fixtures"
PICKLES = FIXTURES / "version_2" / "pickles"

MEANS = ["GroupedMean", "KeyedMean", "LastValue", "MeanLoss", "MovingAverage", "WindowedMean"]
STATISTICS = ["ConfidenceInterval", "Quantiles", "RankSpread", "StandardDeviation", "StandardError"]
KINDS = [*MEANS, *STATISTICS, "BitsPerByte", "LogitsPerplexity", "Maximum", "Minimum", "Perplexity", "Total"]
KINDS += ["TokenAccuracy", "TokenEntropy", "TokenLoss"]


def opened(name):
    return pickle.loads((PICKLES / f"{name}.pkl").read_bytes())


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickled_metric_goes_on_counting(kind):
    # It was computed after its second batch, and pickled after its third.
    metric, specimen = opened(kind), SPECIMENS[kind]
    assert floats(metric.last_computed) == pytest.approx(specimen.expected([[1, 2]]), rel=1e-11)
    assert floats(specimen.feed(metric, [4]).compute()) == pytest.approx(specimen.expected([[1, 2, 3, 4]]), rel=1e-11)


def test_a_pickled_model_goes_on_counting():
    network = opened("Network")
    assert network.metrics["loss"] is network.loss
    assert network(torch.tensor([[3.0, 4.0]])).item() == 7
    assert network.metrics.compute()["train/loss"] == (3 + 7) / 2


def saved_by_a_user():
    metric = EveryKindOfState()
    metric.load_global_state_dict(torch.load(FIXTURES / "version_1" / "EveryKindOfState.pt", weights_only=True))
    return metric


@pytest.mark.parametrize("restored", [saved_by_a_user, lambda: opened("EveryKindOfState")], ids=["dict", "pickle"])
def test_a_metric_of_ones_own_goes_on_counting(restored):
    # It was given [1, 9] and [2, 0].
    metric = restored()
    metric.update(torch.tensor([6.0, 3.0]))
    assert floats(metric.compute()) == {"means": [3, 4], "rows": 3, "highest": 9, "firsts": [1, 2, 6]}


@pytest.mark.parametrize("kind", SPECIMENS)
def test_a_pickle_names_public_classes_only(kind):
    collection = dm.MetricCollection({"member": SPECIMENS[kind].feed(SPECIMENS[kind].build(), [1])})
    collection.compute()
    # This protocol writes each module and class as one argument.
    operations = pickletools.genops(pickle.dumps(collection, protocol=3))
    named = [argument.split() for operation, argument, _ in operations if operation.name == "GLOBAL"]
    assert {name for module, name in named if module.startswith("ddp_metrics")} == {"MetricCollection", kind}


def test_a_checkpoint_of_the_mixin_resumes():
    # It is from after two of three batches on two ranks, which had 1 and 3, and 5 and 7.
    module, fitter = LogsEveryWay(), trainer(callbacks=[MetricCheckpoint()])
    with our_warnings() as warnings:
        fitter.fit(module, own_batches([4.0] * 3), ckpt_path=FIXTURES / "version_1" / "ExactLogging.ckpt")
    assert floats(fitter.callback_metrics) == {"mean": 4, "root": 2, "sum": 20, "min": 1, "max": 7, "metric": 4}
    assert (module.unlogged.compute(), module.local.compute(), warnings) == (20, 4, [])
