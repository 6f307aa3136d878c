"""`self.log` of a metric of your own, and of a subclass of a built-in one, under a real Trainer."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger

from ddp_metrics import MeanLoss
from ddp_metrics.lightning import MetricCheckpoint
from tests.core.own_metrics import WordErrorRate
from tests.support.trainers import Idle, own_batches, trainer

# Each rank's errors and words. The counts are ones that bfloat16 cannot hold.
BATCHES = [[(0, 1001), (1001, 1001)], [(3003, 3003), (0, 3003)]]


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        for key in metrics.keys() - {"epoch"}:
            self.values.setdefault(key, []).append(metrics[key])


class Percent(MeanLoss):
    def compute(self):
        return 100 * super().compute()


class Logging(Idle):
    def __init__(self):
        super().__init__()
        self.called, self.synced, self.updated = WordErrorRate(), WordErrorRate(dist_sync_on_step=True), WordErrorRate()
        self.percent, self.synced_percent = Percent(), Percent(dist_sync_on_step=True)

    def observe(self, batch):
        errors, words = batch
        self.called(errors, words)
        self.synced(errors, words)
        self.updated.update(errors, words)
        self.percent.update(errors / words, words)
        self.synced_percent(errors / words, words)
        for name, metric in self.named_children():
            self.log(name, metric, on_step=name != "updated", on_epoch=True)


def fit(rank, precision):
    logger = Recorder()
    fitter = trainer(logger=logger, log_every_n_steps=1, max_epochs=2, precision=precision)
    fitter.fit(Logging(), own_batches(BATCHES[rank]))
    return logger.values


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_on_step_and_on_epoch(ranks, precision):
    one_epoch = {
        "called_step": [0, 1],
        "synced_step": [0.75, 0.25],
        "percent_step": [0, 100],
        "synced_percent_step": [75, 25],
        **{key: [0.5] for key in ("called_epoch", "synced_epoch", "updated")},
        **{key: [50] for key in ("percent_epoch", "synced_percent_epoch")},
    }
    assert ranks(2, fit, precision)[0] == {key: values * 2 for key, values in one_epoch.items()}


class Validating(Idle):
    def __init__(self):
        super().__init__()
        self.rate = WordErrorRate()

    def observe(self, batch):
        self.rate.update(*batch)
        self.log("rate", self.rate, on_step=False, on_epoch=True)

    def validation_step(self, batch, batch_idx):
        self.observe(batch)


def test_a_fit_after_a_validation_starts_afresh():
    module, fitter = Validating(), trainer()
    assert fitter.validate(module, own_batches([(1, 2), (0, 2)]), verbose=False) == [{"rate": 0.25}]
    fitter.fit(module, own_batches([(3, 4)]))
    assert fitter.callback_metrics["rate"] == 0.75


def save_after_a_step(rank, folder):
    callbacks = [MetricCheckpoint(), ModelCheckpoint(folder, "one", every_n_train_steps=1)]
    trainer(callbacks=callbacks, enable_checkpointing=True, max_steps=1).fit(Validating(), own_batches([(rank, 2)] * 2))


def test_an_epoch_resumes_on_fewer_ranks(ranks, tmp_path):
    ranks(2, save_after_a_step, tmp_path)
    fitter = trainer(callbacks=[MetricCheckpoint()])
    fitter.fit(Validating(), own_batches([(4, 4)] * 2), ckpt_path=tmp_path / "one.ckpt")
    assert fitter.callback_metrics["rate"] == 0.625
