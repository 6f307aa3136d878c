"""Whole pickles from release 0.1.0. They name its private modules and attributes, wherever those have gone since."""

import io
import pickle
from inspect import signature
from math import e, exp, isnan, nan
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.loggers import TensorBoardLogger
from torchmetrics.utilities.exceptions import TorchMetricsUserError

import ddp_metrics as dm
import ddp_metrics.lightning
from ddp_metrics.lightning import MetricCheckpoint
from tests.support.pickled_classes import ScaledLoss, TakesAMetric
from tests.support.specimens import SPECIMENS, floats, kept
from tests.support.trainers import own_batches, trainer
from tests.support.watch import collectives, read_scalars

# Written once by that release, and never again: they stand for users' files.
PICKLES = Path(__file__).parents[1] / "fixtures" / "version_1" / "pickles"

MEANS = ["GroupedMean", "KeyedMean", "LastValue", "MeanLoss", "MovingAverage", "WindowedMean"]
OTHERS = ["BitsPerByte", "LogitsPerplexity", "Maximum", "Minimum", "Perplexity", "Total"]

every_metric = pytest.mark.parametrize("kind", MEANS + OTHERS)


def opened(name):
    if name.endswith(".pt"):
        return torch.load(PICKLES / name, weights_only=False)
    return pickle.loads((PICKLES / f"{name}.pkl").read_bytes())


@pytest.fixture(params=["as saved", "pickled again"])
def old(request):
    return opened if request.param == "as saved" else lambda name: pickle.loads(pickle.dumps(opened(name)))


def right(kind, history, transform=lambda value: value):
    value = SPECIMENS[kind].expected(history)
    value = {key: transform(each) for key, each in value.items()} if isinstance(value, dict) else transform(value)
    return pytest.approx(value, rel=1e-11)


def values_of(result):
    return list(floats(result).values()) if isinstance(result, dict) else [result.item()]


def is_empty(kind, metric):
    return all(each == 0 if kind == "Total" else isnan(each) for each in values_of(metric.compute()))


@every_metric
def test_a_metric_goes_on_counting(old, kind):
    # It was computed after its second batch, and pickled after its third.
    metric, feed = old(kind), SPECIMENS[kind].feed
    assert type(metric) is getattr(dm, kind)
    assert (metric.update_count, metric.update_called, metric.name, metric.state_dict()) == (3, True, None, {})
    assert floats(metric.last_computed) == right(kind, [[1, 2]])
    assert floats(metric.compute()) == floats(metric.last_computed) == right(kind, [[1, 2, 3]])
    args, kwargs = SPECIMENS[kind].inputs(4)
    assert floats(metric(*args, **kwargs)) == right(kind, [[4]])
    assert floats(feed(metric.clone(), [5]).compute()) == right(kind, [[1, 2, 3, 4, 5]])
    assert floats(metric.compute()) == right(kind, [[1, 2, 3, 4]])
    metric.reset()
    assert is_empty(kind, metric)
    assert floats(feed(metric, [6]).compute()) == right(kind, [[6]])


@every_metric
def test_a_metric_gives_its_state_to_a_new_one(kind):
    loaded, merged = SPECIMENS[kind].build(), SPECIMENS[kind].feed(SPECIMENS[kind].build(), [4])
    loaded.load_global_state_dict(opened(kind).global_state_dict())
    merged.merge_state(opened(kind))
    assert floats(loaded.compute()) == right(kind, [[1, 2, 3]])
    assert floats(merged.compute()) == right(kind, [[1, 2, 3], [4]])


def reduce_old(rank, kind):
    metric = SPECIMENS[kind].feed(opened(kind), [4] * rank)
    # In a collection, an old metric must pass the rank check against one that is built today.
    together = dm.MetricCollection({"m": metric if rank else SPECIMENS[kind].build()}).compute()
    return metric.compute(), list(together.values())


@every_metric
def test_a_metric_reduces_over_ranks(ranks, kind):
    for alone, together in ranks(2, reduce_old, kind):
        assert alone == right(kind, [[1, 2, 3], [1, 2, 3, 4]])
        by_name = dict(zip(alone, together, strict=True)) if isinstance(alone, dict) else together[0]
        assert by_name == right(kind, [[1, 2, 3, 4]])


@every_metric
def test_every_option_holds(old, kind):
    metric, specimen = old("every_option")[kind], SPECIMENS[kind]
    assert (metric.name, metric.sync_timeout, metric.check_ranks) == (f"my {kind}", 7.5, False)
    assert (metric.sync_on_compute, metric.dist_sync_on_step, metric.compute_with_cache) == (False, True, True)
    # Its third batch was all NaN.
    assert floats(metric.last_computed) == floats(metric.compute()) == right(kind, [[1, 2, 0, 3]], exp)
    assert set(values_of(metric.totals().nonfinite)) == {{"LastValue": 0, "GroupedMean": 3}.get(kind, 6)}
    specimen.feed(specimen.feed_nans(metric), [4])
    assert floats(metric.compute()) == right(kind, [[1, 2, 0, 3, 0, 4]], exp)
    plain = specimen.build()
    plain.load_state_dict(metric.state_dict())
    assert floats(plain.compute()) == right(kind, [[1, 2, 0, 3, 0, 4]])


@every_metric
def test_never_updated(old, kind):
    metric = old("never_updated")[kind]
    assert (metric.last_computed, metric.update_called, metric.update_count) == (None, False, 0)
    assert is_empty(kind, metric)
    assert floats(SPECIMENS[kind].feed(metric, [1, 2, 3]).compute()) == right(kind, [[1, 2, 3]])


@pytest.mark.sweep
@every_metric
def test_pickled_while_synced(old, kind):
    metric = old("synced")[kind]
    assert floats(metric.compute()) == right(kind, [[1, 2, 3], [4]])
    with pytest.raises(TorchMetricsUserError, match="unsync"):
        SPECIMENS[kind].feed(metric, [9])
    metric.unsync()
    assert floats(SPECIMENS[kind].feed(metric, [5]).compute()) == right(kind, [[1, 2, 3, 5]])


@pytest.mark.parametrize("kind", ["MeanLoss", "Maximum", "Minimum"])
def test_a_nan_is_not_forgotten(old, kind):
    metric = SPECIMENS[kind].feed(old("holding_nans")[kind], [2])
    assert metric.compute().isnan()
    assert metric.totals()[1:] == (len(kept([1, 2])) + 6, 6)


def test_keys_from_before_a_reset_stay_forgotten(old):
    terms = old("other_keys")
    assert floats(terms.last_computed) == {"kept": 8, "old": 9}
    assert floats(terms.compute()) == {"kept": 2, "new": 1}
    terms.update({"old": 4.0, "new": 5.0, "newer": 6.0})
    assert floats(terms.compute()) == {"kept": 2, "new": 2, "newer": 6, "old": 4}


def test_numbered_groups(old):
    means = old("numbered_groups")
    assert floats(means.last_computed) == pytest.approx([1, nan, 5], nan_ok=True)
    means.update(torch.tensor([3.0, 7.0]), group=torch.tensor([1, 2]))
    assert floats(means.compute()) == [1, 3, 6]


def test_ignore_index(old):
    # It has seen one token of probability 1/4.
    perplexity = old("ignore_index")
    perplexity.update(torch.zeros(3, 16), torch.tensor([0, 0, 1]))
    assert perplexity.compute().item() == pytest.approx(8)


def test_a_clone_shares_nothing_with_its_original(old):
    original, clone = old("clone")
    clone.update(8.0)
    assert (original.compute(), clone.compute()) == (1, 4)


def test_a_subclass(old):
    metric = old("subclass")
    assert (type(metric), metric.factor, metric.compute()) == (ScaledLoss, 10, 20)
    metric.update(6.0)
    assert metric.compute() == dm.MetricCollection([metric]).compute()["ScaledLoss"] == 30
    metric.reset()
    metric.update(1.0)
    assert metric.compute() == 10


def test_arithmetic_on_a_metric(old):
    doubled = old("arithmetic")
    doubled.update(2.0)
    assert doubled.compute() == 3


def in_the_group_of_the_pickle(rank):
    dist.new_group([0, 2])
    if rank == 1:
        return None
    metric, metrics = pickle.loads(pickle.dumps(opened("process_group")))
    metric.update(rank)
    metrics.update(2 * rank)
    return metric.totals(), metrics.clone().compute()


def without_the_group_of_the_pickle(rank):
    for each in opened("process_group"):
        with pytest.raises(dm.SyncError, match=r"pickled with a process group of ranks \[0, 2\]"):
            each.compute()
    metric, _ = opened("process_group")
    metric.process_group = None
    return metric.compute()


def test_a_process_group_is_found_again_or_named(ranks):
    # Each has seen a loss of 2 with weight 3.
    expected = (14, 8, 0), {"sum": 16, "worst": 4}
    assert ranks(3, in_the_group_of_the_pickle) == [expected, None, expected]
    assert ranks(1, without_the_group_of_the_pickle) == [2]


def scores(a, b, loss, seen, total, worst):
    values = {"by/a": a, "by/b": b, "loss": loss, "seen": seen, "sum": total, "worst": worst}
    return {f"val/{key}!": value for key, value in values.items()}


def test_a_collection(old):
    metrics = old("collection")
    assert type(metrics) is dm.MetricCollection
    assert floats(metrics.last_computed) == scores(1, 3, 2, [1, 3], 4, 3)
    assert floats(metrics.compute()) == floats(metrics.last_computed) == scores(3, 3, 3, [1, 3, 5], 9, 5)
    metrics.update(7.0, group="b")
    assert floats(metrics.clone().compute()) == scores(3, 5, 4, [1, 3, 5, 7], 16, 7)
    metrics.reset()
    metrics.update(2.0, group="a")
    metrics.update(4.0, group="b")
    assert floats(metrics.compute_async().result()) == scores(2, 4, 3, [2, 4], 6, 4)
    metrics.add_metrics({"later": dm.Total()})
    assert [(metrics[key].sync_timeout, metrics[key].check_ranks) for key in ("loss", "later")] == [(7.5, False)] * 2


def reduce_the_collection(rank):
    metrics = opened("collection")
    together = metrics.compute()
    metrics.pop("seen")
    with collectives() as issued:
        metrics.compute()
        count = issued()
    # Only a message shows the collection's name.
    metrics.prefix = f"rank {rank}/"
    with pytest.raises(dm.SyncError, match="'scores'"):
        metrics.compute()
    return together, count


def test_a_collection_reduces_over_ranks_and_keeps_its_name(ranks):
    assert ranks(2, reduce_the_collection) == [(scores(3, 3, 3, [1, 3, 5] * 2, 18, 5), 2)] * 2


def test_a_stock_collection_that_holds_ours(old):
    # After its one update, the last value and the mean look alike.
    metrics = old("stock_collection")
    assert (type(metrics), metrics["loss"].last_computed) == (torchmetrics.MetricCollection, 2)
    metrics.update(6.0)
    assert floats(metrics.compute()) == {"val/last": 6, "val/loss": 4, "val/sum": 8}
    metrics.reset()
    metrics.update(1.0)
    metrics.update(2.0)
    assert floats(metrics.compute()) == {"val/last": 2, "val/loss": 1.5, "val/sum": 3}


def test_a_whole_model(old):
    model = old("model.pt")
    assert floats(model.state_dict()) == {"linear.weight": [[1, 2]], "linear.bias": [0.5]}
    assert floats(model.metrics.last_computed) == pytest.approx({"train/loss": 1.5, "train/perplexity": e**1.5})
    assert model.loss is model.metrics["loss"]
    assert model.double()(torch.tensor([0.0, 1.0], dtype=torch.float64)) == 2.5
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for each in (model, torch.load(file, weights_only=False)):
        assert floats(each.metrics.compute()) == pytest.approx({"train/loss": 2, "train/perplexity": e**2})


@every_metric
def test_a_persistent_state_dict(kind):
    saved = torch.load(PICKLES / "state_dict.pt", weights_only=True)
    own = {key: value for key, value in saved.items() if key.startswith(f"{kind}.")}
    model = torch.nn.ModuleDict({kind: SPECIMENS[kind].feed(SPECIMENS[kind].build(), [9])})
    model[kind].persistent(True)
    model.load_state_dict(own)
    assert model.state_dict().keys() == own.keys()
    assert floats(SPECIMENS[kind].feed(model[kind], [4]).compute()) == right(kind, [[1, 2, 3, 4]])


def unpickling(function):
    """Lightning opens only plain tensors by default, from the version on that has this option."""
    return {"weights_only": False} if "weights_only" in signature(function).parameters else {}


def from_checkpoint(name):
    return TakesAMetric.load_from_checkpoint(PICKLES / name, **unpickling(TakesAMetric.load_from_checkpoint))


def test_a_checkpoint_whose_hyperparameters_hold_a_metric():
    # It has taken two steps, with the losses 1 and 3.
    module = from_checkpoint("hyperparameters.ckpt")
    assert (type(module.metric), module.metric.name) == (dm.Perplexity, "ppl")
    assert (module.weight.item(), module.metric.compute().item()) == pytest.approx((-0.2, e**2))
    trainer().fit(module, own_batches([5.0]))
    assert (module.weight.item(), module.metric.compute().item()) == pytest.approx((-0.3, e**3))


def resume(rank):
    module, fitter = from_checkpoint("mid_epoch.ckpt"), trainer(callbacks=[MetricCheckpoint()])
    fitter.fit(module, own_batches([10.0] * 4), ckpt_path=PICKLES / "mid_epoch.ckpt", **unpickling(fitter.fit))
    return module.weight.item(), module.metric.totals(), module.whole_run.compute()


@pytest.mark.parametrize("size", [1, 2])
def test_a_whole_checkpoint_resumes_mid_epoch(ranks, size):
    # Two ranks, with the losses 1 and 3, had run two of their four batches.
    total = 8 + 20 * size
    assert ranks(size, resume) == [(pytest.approx(-0.4), (total, 4 + 2 * size, 0), total)] * size


class DrawsAndLogs(TakesAMetric):
    def training_step(self, batch, batch_idx):
        self.log_dict({"kept": batch, "dropped": batch})
        return super().training_step(batch, batch_idx) * batch

    def validation_step(self, batch):
        torch.rand(())

    def on_train_batch_end(self, *_):
        self.state_after_training = torch.get_rng_state()


def test_the_callbacks_work_in_another_fit(old, tmp_path):
    callbacks, reports = old("callbacks")
    module, logger = DrawsAndLogs(dm.MeanLoss()), TensorBoardLogger(tmp_path, name="", version="")
    fitter = trainer(callbacks=callbacks, logger=logger, accumulate_grad_batches=2)
    fitter.fit(module, own_batches([1.0, 3.0] * 3), own_batches([0.0]))
    assert torch.equal(torch.get_rng_state(), module.state_after_training)
    assert [report.values for report in reports] == [{"kept": 3}]
    # A batch's gradient and its count are both its value: (1 * 1 + 3 * 3) / 4 in each of three steps.
    assert module.weight.item() == pytest.approx(-0.1 * 2.5 * 3)
    assert read_scalars(tmp_path)["MeanLoss"] == [(2, 2), (3, 2)]
    fitter.save_checkpoint(tmp_path / "new.ckpt")
    saved = torch.load(tmp_path / "new.ckpt", weights_only=False)["ddp_metrics"]
    assert saved["metrics"]["whole_run"]["states"]["sum"] == 12


def test_a_reporter_goes_on_from_its_step(old):
    reporter, loss, reports = old("Reporter")
    with reporter:
        for value in (2.0, 3.0, 5.0):
            loss.update(value, 4)
            reporter.step()
    assert [(report.step, report.values["loss"]) for report in reports] == [(1, 1), (2, 2), (4, 4)]
    assert [report.tokens_per_second / report.steps_per_second for report in reports] == pytest.approx([4] * 3)


def test_results_and_errors(old):
    totals, micro_batch, error = old("Totals"), old("MicroBatch"), old("SyncError")
    assert (type(totals), totals.sum, totals.count, totals.nonfinite) == (dm.Totals, 6, 3, 1)
    assert (type(micro_batch), micro_batch) == (dm.MicroBatch, ("a", 0.25, False))
    assert (type(error), str(error)) == (dm.SyncError, "rank 1 is absent")
    rates = {"steps_per_second": 2, "tokens_per_second": 8}
    assert old("Report") == dm.Report(step=50, epoch=1, values={"loss": 2.5}, is_main=True, **rates)


def samples_of_old_samplers(rank):
    return [list(sampler) for sampler in opened("EvalSampler")]


def test_samplers_keep_their_ranks_or_take_those_of_the_group(ranks):
    assert ranks(2, samples_of_old_samplers) == [[[1, 3], [0, 2]], [[1, 3], [1]]]


def test_every_class_and_function_is_found():
    exports = opened("exports")
    assert len(exports) == 30
    for name, each in exports.items():
        assert each is getattr(dm if name in dm.__all__ else ddp_metrics.lightning, name)
