import pytest
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger

from ddp_metrics import GroupedMean, MeanLoss, MetricCollection, Total
from ddp_metrics.lightning import StepReport
from tests.support.trainers import Idle, own_batches, trainer
from tests.support.watch import read_scalars


class Stepped(Idle):
    def __init__(self, hook="observe"):
        super().__init__()
        self.hook = hook
        self.metrics = MetricCollection({"loss": MeanLoss(), "sum": Total(), "by": GroupedMean(1)}, prefix="train/")
        self.epoch_loss = MeanLoss()

    def observe(self, batch):
        if self.hook == "observe":
            self.metrics.update(*batch, group=0)
        self.epoch_loss.update(*batch)
        self.log("epoch_loss", self.epoch_loss, on_step=False, on_epoch=True, prog_bar=True)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.hook == "batch end":
            self.metrics.update(*batch, group=0)


def fit(rank, folder, every, hook):
    # The two ranks' batches together have the means 1, 3, 5, 7 and 9, and the weight 4.
    batches = [(loss - 3, 1) if rank else (loss + 1, 3) for loss in (1.0, 3.0, 5.0, 7.0, 9.0)]
    options = {"logger": TensorBoardLogger(folder, name="", version=""), "enable_progress_bar": True}
    fitter = trainer(callbacks=[StepReport("metrics", every)], accumulate_grad_batches=2, max_epochs=2, **options)
    fitter.fit(Stepped(hook), own_batches(batches))


@pytest.mark.parametrize("hook", ["observe", "batch end"])
@pytest.mark.parametrize(
    ("every", "losses", "sums"),
    [
        (1, [(1, 2), (2, 6), (3, 9), (4, 2), (5, 6), (6, 9)], [16, 64, 100, 116, 164, 200]),
        (4, [(4, pytest.approx(29 / 7)), (6, 7)], [116, 200]),
    ],
)
def test_global_values_reach_the_event_file(ranks, tmp_path, hook, every, losses, sums):
    ranks(2, fit, tmp_path, every, hook)
    found = read_scalars(tmp_path)
    assert found["train/loss"] == losses
    assert found["train/by/0"] == losses
    assert [value for _, value in found["train/sum"]] == sums
    assert [value for _, value in found["epoch_loss"]] == [5, 5]


class SameSizes(Stepped):
    """Reductions of one size that are out of order raise. Those of two sizes could abort the process."""

    def __init__(self):
        super().__init__(hook=None)
        self.metrics = MeanLoss(name="stepped")

    def observe(self, batch):
        super().observe(batch)
        self.metrics.update(batch[0] + 100)


def fit_behind_the_progress_bar(rank, folder):
    callbacks, logger = [TQDMProgressBar(), StepReport("metrics", 1)], TensorBoardLogger(folder, name="", version="")
    fitter = trainer(callbacks=callbacks, logger=logger, enable_progress_bar=True)
    fitter.fit(SameSizes(), own_batches([(1.0 + 2 * rank, 1)]))


def test_a_report_at_the_epoch_end_after_the_progress_bar_has_computed_on_rank_0(ranks, tmp_path):
    ranks(2, fit_behind_the_progress_bar, tmp_path)
    found = read_scalars(tmp_path)
    assert (found["stepped"], found["epoch_loss"]) == ([(1, 102)], [(0, 2)])


@pytest.mark.parametrize(
    ("attribute", "message"),
    [("epoch_loss", r"both StepReport and `self\.log`.*clone\(\)"), ("absent", "no attribute"), ("hook", "a metric")],
)
def test_what_it_refuses(attribute, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer(callbacks=[StepReport(attribute, 5)]).fit(Stepped(), own_batches([(1.0, 1)]))


def test_it_says_when_there_is_no_logger():
    with pytest.warns(UserWarning, match="no logger"):
        trainer(callbacks=[StepReport("metrics", 5)]).fit(Stepped(), own_batches([(1.0, 1)]))


@pytest.mark.parametrize(("arguments", "message"), [((MeanLoss(), 1), "name of the"), (("metrics", 0), "`every`")])
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        StepReport(*arguments)


def test_what_came_before_the_fit_is_not_in_the_first_interval(tmp_path):
    module, logger = Stepped(), TensorBoardLogger(tmp_path, name="", version="")
    module.metrics.update(100.0, group=0)
    trainer(callbacks=[StepReport("metrics", 1)], logger=logger).fit(module, own_batches([(1.0, 1)]))
    assert read_scalars(tmp_path)["train/loss"] == [(1, 1)]


def test_the_communicator_is_made_when_training_starts(monkeypatch):
    warmed = []
    monkeypatch.setattr(
        "ddp_metrics.reporting.intervals.Intervals.warm_up", lambda _: warmed.append(fitter.global_step)
    )
    module, fitter = Idle(), trainer(callbacks=[StepReport("loss", every=1)])
    module.loss = MeanLoss()
    fitter.fit(module, own_batches([0, 0]))
    assert warmed == [0]
