"""StepReport and MetricCheckpoint in unusual runs, without the mixin."""

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner

from ddp_metrics import MeanLoss, Total
from ddp_metrics.lightning import MetricCheckpoint, StepReport
from tests.support.trainers import Idle, own_batches, trainer
from tests.support.watch import read_scalars


class TwoOptimizers(Idle):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.loss = False, MeanLoss()

    def training_step(self, batch, batch_idx):
        self.loss.update(batch)
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.parameters(), 0.1) for _ in range(2)]


def test_with_two_optimizers_reports_count_batches(tmp_path):
    logger = TensorBoardLogger(tmp_path, name="", version="")
    trainer(callbacks=[StepReport("loss", every=4)], logger=logger).fit(TwoOptimizers(), own_batches(range(8)))
    assert read_scalars(tmp_path)["MeanLoss"] == [(4, 1.5), (8, 5.5)]


class LogsAfterValidation(Idle):
    def __init__(self):
        super().__init__()
        self.steps = MeanLoss()

    def observe(self, batch):
        self.steps.update(self.global_step)

    def validation_step(self, batch, batch_idx):
        pass

    def on_validation_epoch_end(self):
        self.log("steps", self.steps)


def test_a_metric_that_is_logged_in_another_stage_resumes(tmp_path):
    loaders, options = (own_batches([0] * 12), own_batches([0])), {"val_check_interval": 4, "max_steps": 8}
    saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=7)
    first = trainer(callbacks=[MetricCheckpoint(), saver], enable_checkpointing=True, **options)
    first.fit(LogsAfterValidation(), *loaders)
    resumed = trainer(callbacks=[MetricCheckpoint()], **options)
    resumed.fit(LogsAfterValidation(), *loaders, ckpt_path=tmp_path / "saved.ckpt")
    assert first.callback_metrics["steps"] == resumed.callback_metrics["steps"] == 5.5


class CountsTokens(Idle):
    def __init__(self):
        super().__init__()
        self.tokens, self.lr = Total(), 0.1

    def observe(self, batch):
        self.tokens.update(batch)


def test_resuming_a_finished_run_keeps_its_total(tmp_path):
    batches, module = own_batches([100] * 12), CountsTokens()
    callbacks = [MetricCheckpoint(), ModelCheckpoint(tmp_path, "saved")]
    trainer(callbacks=callbacks, enable_checkpointing=True).fit(CountsTokens(), batches)
    trainer(callbacks=[MetricCheckpoint()]).fit(module, batches, ckpt_path=tmp_path / "saved.ckpt")
    assert module.tokens.compute() == 1200


def test_a_trial_run_adds_nothing(tmp_path):
    batches, module = own_batches([100] * 12), CountsTokens()
    fitter = trainer(callbacks=[MetricCheckpoint()], default_root_dir=tmp_path)
    Tuner(fitter).lr_find(module, batches, num_training=2, update_attr=False)
    fitter.fit(module, batches)
    assert module.tokens.compute() == 1200
