"""Checkpoints, early stopping, schedulers, the progress bar and callbacks read global values."""

from importlib import import_module

import pytest
import torch

from ddp_metrics import MeanLoss
from ddp_metrics.lightning import EpochReport, GlobalMeanGradients, IsolateValidation, MetricCheckpoint, StepReport
from tests.lightning.test_exact_against_stock import both_packages, fitted, recording_trainer, scripted
from tests.support.trainers import our_warnings, own_batches
from tests.support.watch import collectives


def log_x(module, batch, **options):
    """Two ranks together give `batch`."""
    module.log("x", batch + (1.0, -3.0)[module.global_rank], weight=(3, 1)[module.global_rank], **options)


def fit_with_checkpoints(rank, folder, package):
    saver = import_module(package).callbacks.ModelCheckpoint(
        folder, "{step}", "x", save_top_k=-1, every_n_train_steps=1
    )
    options = {"enable_checkpointing": True, "log_every_n_steps": 50, "accumulate_grad_batches": 2}
    fitted(log_x, [1, 3, 5, 7, 9, 11], package, callbacks=[saver], **options)
    return list(saver.best_k_models.values())


@both_packages
def test_a_checkpoint_monitors_whole_steps_between_logging_steps(ranks, tmp_path, package):
    assert ranks(2, fit_with_checkpoints, tmp_path, package) == [[2, 6, 10]] * 2


def fit_with_early_stopping(rank, package, when):
    stopper = import_module(package).callbacks.EarlyStopping("x", patience=1, check_on_train_epoch_end=when != "val")
    if when == "epoch hook":
        module = scripted(
            package=package, on_train_epoch_end=lambda self: log_x(self, (5, 4, 6, 1)[self.current_epoch])
        )
    else:
        module = scripted(lambda self, x: log_x(self, x + (5, 4, 6, 1)[self.current_epoch]), lambda *_: None, package)
    fitter = recording_trainer(package, callbacks=[stopper], max_epochs=4, log_every_n_steps=50)
    fitter.fit(module, own_batches([9, 0]), own_batches([0]) if when == "val" else None)
    return stopper.best_score, stopper.stopped_epoch


@both_packages
@pytest.mark.parametrize("when", ["epoch", "val", "epoch hook"])
def test_early_stopping(ranks, package, when):
    assert ranks(2, fit_with_early_stopping, package, when) == [(4, 2)] * 2


def fit_with_plateau(rank, package, interval):
    seen = []

    class Plateau(torch.optim.lr_scheduler.ReduceLROnPlateau):
        def step(self, metrics):
            seen.append(float(metrics))

    def configure_optimizers(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        return [optimizer], [{"scheduler": Plateau(optimizer), "monitor": "x", "interval": interval}]

    def train(module, batch):
        log_x(module, batch, on_step=interval == "step", on_epoch=interval == "epoch")

    fitted(train, [1, 2, 6], package, {"configure_optimizers": configure_optimizers}, log_every_n_steps=50)
    return seen


@both_packages
@pytest.mark.parametrize(("interval", "values"), [("step", [1, 2, 6]), ("epoch", [3])])
def test_a_plateau_scheduler(ranks, package, interval, values):
    assert ranks(2, fit_with_plateau, package, interval) == [values] * 2


def read_at_each_batch(rank, options):
    seen = []

    def on_train_batch_start(module, batch, batch_idx):
        if batch_idx:
            with collectives() as issued:
                seen.append((module.trainer.callback_metrics["x"].item(), module.trainer.progress_bar_metrics["x"]))
                assert issued() == 0

    def train(module, batch):
        log_x(module, batch, prog_bar=True)

    fitted(
        train, list(range(7)), members={"on_train_batch_start": on_train_batch_start}, log_every_n_steps=3, **options
    )
    return seen


@pytest.mark.parametrize("options", [{}, {"logger": False}], ids=["a logger", "no logger"])
def test_several_ranks_read_the_latest_reduction(ranks, options):
    assert ranks(2, read_at_each_batch, options) == [[(value, value) for value in (0, 0, 2, 2, 2, 5)]] * 2


def test_on_one_process_callback_metrics_is_always_current():
    seen = []

    def train(module, batch):
        module.log("x", batch)
        seen.append(module.trainer.callback_metrics["x"].item())

    assert fitted(train, [1.0, 2.0, 3.0], log_every_n_steps=3) == {"x": [(2, 3)]}
    assert seen == [1, 2, 3]


def fit_cut_short(rank, how):
    def on_train_batch_start(module, batch, batch_idx):
        return -1 if how == "hook" and batch_idx == 2 else None

    def train(module, batch):
        log_x(module, batch, on_step=False, on_epoch=True)
        module.trainer.should_stop = how == "should_stop" and batch == 3

    options = {"log_every_n_steps": 50, "max_steps": 2 if how == "max_steps" else -1}
    found = fitted(train, [1, 3, 50, 50], members={"on_train_batch_start": on_train_batch_start}, **options)
    return [value for _, value in found.get("x", [])]


@pytest.mark.parametrize("how", ["max_steps", "should_stop", "hook"])
def test_an_epoch_that_is_cut_short(ranks, how):
    assert ranks(2, fit_cut_short, how)[0] == [2]


def fit_with_all_callbacks(rank, folder, package):
    def train(module, batch):
        log_x(module, batch, on_step=False, on_epoch=True)
        module.stepped.update(batch + 2.0 * rank)

    def evaluate(module, batch):
        module.log("val", batch + 2.0 * rank, batch_size=1)

    reports = []
    callbacks = [EpochReport(reports.append), GlobalMeanGradients(lambda batch: 1), IsolateValidation()]
    callbacks += [MetricCheckpoint(), StepReport("stepped", 2)]
    hooks = {
        "on_train_epoch_end": lambda self: self.log("end", 2.0 * rank, weight=1),
        "configure_callbacks": lambda self: [],
    }
    options = {"enable_checkpointing": True, "enable_progress_bar": True, "default_root_dir": folder}
    fitter = recording_trainer(package, callbacks=callbacks, **options)
    with our_warnings() as warnings:
        module = scripted(train, evaluate, package, stepped=MeanLoss(), **hooks)
        fitter.fit(module, own_batches([1, 3]), own_batches([7]))
    return [report.values for report in reports], warnings, fitter.logger.series


@both_packages
def test_the_five_callbacks_work_beside_it(ranks, tmp_path, package):
    first, second = ranks(2, fit_with_all_callbacks, tmp_path, package)
    assert first[:2] == second[:2] == ([{"x": 2, "val": 8, "end": 1}], [])
    assert first[2] == {"x": [(1, 2)], "val": [(1, 8)], "end": [(1, 1)], "MeanLoss": [(2, 3)]}
