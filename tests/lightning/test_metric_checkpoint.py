from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from ddp_metrics import MeanLoss, MetricCollection, Perplexity, Total
from ddp_metrics.lightning import MetricCheckpoint, StepReport
from tests.support.trainers import Idle, our_warnings, own_batches, trainer
from tests.support.watch import read_scalars

BATCHES = 4


class Counting(Idle):
    """Each rank's batch is worth `value`, with weight 1."""

    def __init__(self, value, crash_at=None):
        super().__init__()
        self.value, self.crash_at, self.epochs = value, crash_at, []
        self.logged = MetricCollection({"loss": MeanLoss(), "stock": torchmetrics.MeanMetric()})
        self.by_hand, self.whole_run, self.stepped, self.validated = MeanLoss(), Total(), MeanLoss(), MeanLoss()

    def observe(self, batch):
        if self.global_step == self.crash_at:
            raise KeyError
        for metric in (self.logged, self.by_hand, self.whole_run, self.stepped):
            metric.update(self.value)
        self.log_dict(self.logged, on_step=False, on_epoch=True)

    def validation_step(self, batch, batch_idx):
        self.validated.update(self.value)
        self.log("validated", self.validated)

    def on_train_epoch_end(self):
        seen = self.trainer.callback_metrics
        if "loss" in seen:
            means = [seen["loss"].item(), seen["stock"].item(), self.by_hand.compute().item()]
            self.epochs.append((means, seen.get("validated"), self.whole_run.compute()))
        self.by_hand.reset()


def fit(rank, folder, value, saving, options, resume=None, crash_at=None):
    callbacks = [MetricCheckpoint(), StepReport("stepped", 2)]
    if crash_at is not None:
        callbacks.append(OnExceptionCheckpoint(folder, str(crash_at)))
    elif saving is not None:
        callbacks.append(ModelCheckpoint(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **saving))
    logger = TensorBoardLogger(folder, name="", version="resumed" if resume else "first")
    fitter = trainer(callbacks=callbacks, enable_checkpointing=saving is not None, logger=logger, **options)
    module, batches = Counting(value, crash_at), own_batches([0] * BATCHES)
    with our_warnings() as warnings:
        try:
            fitter.fit(module, batches, batches, ckpt_path=resume and folder / f"{resume}.ckpt")
        except KeyError:
            assert crash_at is not None
    return module.epochs, warnings


def epoch(mean, validated, whole_run):
    return pytest.approx([mean] * 3, rel=1e-6), validated, whole_run


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    ("saving", "options", "name"),
    [
        ({"every_n_train_steps": 1}, {}, 3),
        ({}, {"val_check_interval": 3}, 3),
        ({}, {"max_steps": 3, "enable_progress_bar": True}, 3),
    ],
    ids=["at a step", "after validation", "stopped by max_steps"],
)
def test_a_resumed_epoch_covers_each_batch_that_ran(ranks, tmp_path, size, saving, options, name):
    ranks(2, fit, tmp_path, 1.0, saving, options)
    later = {"max_epochs": -1, "max_steps": 8} if "max_steps" in options else {"max_epochs": 2}
    mean = (6 + 10 * size) / (6 + size)
    expected = [epoch(mean, 10, 6 + 10 * size), epoch(10, 10, 6 + 50 * size)]
    assert ranks(size, fit, tmp_path, 10.0, None, {**later, "num_sanity_val_steps": 1}, name) == [(expected, [])] * size
    interval = pytest.approx((2 + 10 * size) / (2 + size))
    assert read_scalars(tmp_path / "resumed")["MeanLoss"] == [(4, interval), (6, 10), (8, 10)]


@pytest.mark.parametrize("limits", [{"max_epochs": 2}, {"max_epochs": -1, "max_steps": 8}], ids=["epochs", "steps"])
@pytest.mark.parametrize(
    "saving",
    [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": BATCHES}],
    ids=["at the epoch's end", "after its validation", "after its last batch"],
)
def test_a_finished_epoch_leaks_nothing(ranks, tmp_path, saving, limits):
    ranks(2, fit, tmp_path, 1.0, saving, {})
    assert ranks(1, fit, tmp_path, 10.0, None, limits, BATCHES) == [([epoch(10, 10, 8 + 40)], [])]
    assert read_scalars(tmp_path / "resumed")["MeanLoss"] == [(6, 10), (8, 10)]


def test_after_an_exception_several_ranks_start_no_collective_and_resume_says_so(ranks, tmp_path):
    ranks(2, fit, tmp_path, 1.0, {}, {}, None, 2)
    ((epochs, (warning,)),) = ranks(1, fit, tmp_path, 10.0, None, {}, 2)
    assert epochs == [epoch(10, 10, 20)]
    assert "holds no metrics" in warning


def test_after_an_exception_one_process_loses_nothing(tmp_path):
    fit(0, tmp_path, 1.0, {}, {}, None, 2)
    assert fit(0, tmp_path, 10.0, None, {}, 2) == ([epoch(5.5, 10, 22)], [])


VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version_1" / "MetricCheckpoint.pt"


def test_a_version_1_entry_opens(tmp_path):
    # The fixture is the entry of two ranks after three batches. The rest of the checkpoint is Lightning's own.
    fit(0, tmp_path, 99.0, {"every_n_train_steps": 3}, {})
    checkpoint = torch.load(tmp_path / "3.ckpt", weights_only=True)
    torch.save({**checkpoint, "ddp_metrics": torch.load(VERSION_1, weights_only=True)}, tmp_path / "3.ckpt")
    assert fit(0, tmp_path, 10.0, None, {}, 3) == ([epoch(16 / 7, 10, 16)], [])


def test_a_changed_module_is_warned_of_by_name(tmp_path):
    fit(0, tmp_path, 1.0, {"every_n_train_steps": 3}, {})
    resume = {"train_dataloaders": own_batches([0] * BATCHES), "ckpt_path": tmp_path / "3.ckpt"}
    module = Counting(1.0)
    module.by_hand = Perplexity()
    with pytest.warns(UserWarning, match=r"'by_hand' starts empty .*saved by MeanLoss"):
        trainer(callbacks=[MetricCheckpoint()]).fit(module, **resume)
    assert module.whole_run.totals().count == BATCHES

    module = Idle()
    module.wrapper = torchmetrics.wrappers.MinMaxMetric(torchmetrics.MeanMetric())
    with our_warnings() as warnings:
        trainer(callbacks=[MetricCheckpoint()]).fit(module, **resume)
    assert "leaves out ['wrapper']" in warnings[0]
    assert "'whole_run'" in warnings[1]


class SavesByHand(Counting):
    def on_train_epoch_end(self):
        self.trainer.save_checkpoint(self.path)


def save_by_hand(rank, path):
    module = SavesByHand(1.0)
    module.path = path
    trainer(callbacks=[MetricCheckpoint()], enable_progress_bar=True).fit(module, own_batches([0]))


def test_saving_by_hand_at_the_epoch_end_under_the_progress_bar(ranks, tmp_path):
    ranks(2, save_by_hand, tmp_path / "own.ckpt")
    assert torch.load(tmp_path / "own.ckpt")["ddp_metrics"]["metrics"]["whole_run"]["states"]["sum"] == 2


def save_beside_local_metrics(rank, path):
    module, fitter = Idle(), trainer(callbacks=[MetricCheckpoint()])
    module.shared, module.local = Total(), Total(sync_on_compute=False)
    module.local_stock = torchmetrics.SumMetric(sync_on_compute=False)
    fitter.fit(module, own_batches([0]))
    fitter.save_checkpoint(path)


@pytest.mark.parametrize(("size", "saved"), [(1, {"shared", "local", "local_stock"}), (2, {"shared"})])
def test_metrics_that_each_of_several_ranks_keeps_to_itself_are_left_out(ranks, tmp_path, size, saved):
    ranks(size, save_beside_local_metrics, tmp_path / "own.ckpt")
    assert torch.load(tmp_path / "own.ckpt")["ddp_metrics"]["metrics"].keys() == saved
