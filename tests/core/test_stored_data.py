"""What release 0.2.0 stores beyond 0.1.0: pickles of version 2, a user's own states, and the mixin's sums."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger

import ddp_metrics as dm
from ddp_metrics.lightning import MetricCheckpoint
from tests.core.test_old_pickles import DrawsAndLogs
from tests.support.pickled_classes import EveryKindOfState, LogsEveryWay
from tests.support.specimens import SPECIMENS, floats
from tests.support.trainers import our_warnings, own_batches, trainer
from tests.support.watch import log_lines, read_scalars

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


def test_a_pickled_reporter_goes_on_with_its_metrics_options_and_step():
    # It had reported three steps, and its metrics hold a fourth with the loss 7.
    reporter, metrics, reports = opened("Reporter")
    with log_lines() as lines, reporter:
        reporter.step()
        metrics.update_each({"loss": (9.0, 4), "seen": 4})
        reporter.step()
    assert [(report.step, report.values["train/loss"]) for report in reports] == [(2, 2), (3, 5), (4, 7), (5, 9)]
    assert reports[2].values == {"train/loss": 7, "train/seen": 16, "train/stock": 7, "train/terms/ce": 7}
    assert reports[3].tokens_per_second / reports[3].steps_per_second == pytest.approx(4)
    assert lines[0].split(" | ")[:2] == ["step 4/9", "train/loss 7"]
    assert "seen" not in lines[0]


def test_the_pickled_callbacks_work_in_another_fit(tmp_path):
    callbacks, reports = opened("callbacks")
    module, logger = DrawsAndLogs(dm.MeanLoss()), TensorBoardLogger(tmp_path, name="", version="")
    fitter = trainer(callbacks=callbacks, logger=logger, accumulate_grad_batches=2)
    fitter.fit(module, own_batches([1.0, 3.0] * 3), own_batches([0.0]))
    assert torch.equal(torch.get_rng_state(), module.state_after_training)
    assert [report.values for report in reports] == [{"kept": 3}]
    assert module.weight.item() == pytest.approx(-0.1 * 2.5 * 3)
    assert read_scalars(tmp_path)["MeanLoss"] == [(2, 2), (3, 2)]


def test_a_pickled_module_with_the_mixin_trains_again():
    module, fitter = opened("LogsEveryWay"), trainer()
    fitter.fit(module, own_batches([9.0]))
    assert (fitter.callback_metrics["root"], module.unlogged.compute()) == (3, 1 + 3 + 9)


def test_pickled_results():
    speeds = {"steps_per_second": 2, "tokens_per_second": 8}
    assert opened("Report") == dm.Report(step=3, epoch=1, values={"loss": 2.5}, is_main=True, **speeds)
    totals, micro_batch, error, sampler, statistics = opened("results")
    assert (totals.count, micro_batch.scale, str(error), list(sampler)) == (3, 0.25, "late", [1, 3])
    assert statistics.losses.exp().item() == pytest.approx(2)


def test_a_pickled_tracker_is_a_copy():
    pytest.importorskip("transformers")
    with pytest.warns(UserWarning, match="a copy with no Trainer"):
        opened("Tracker").log("aux", 1.0)


def test_persistent_states_load():
    metrics = dm.MetricCollection({kind: SPECIMENS[kind].build() for kind in KINDS})
    metrics.load_state_dict(torch.load(PICKLES / "state_dict.pt", weights_only=True))
    for kind in KINDS:
        assert floats(metrics[kind].compute()) == pytest.approx(SPECIMENS[kind].expected([[1, 2]]), rel=1e-11)
