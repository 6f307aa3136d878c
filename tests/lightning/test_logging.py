"""The metrics under a real Trainer, with no callback of ours."""

from math import exp

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import TensorBoardLogger

from ddp_metrics import LastValue, MeanLoss, MetricCollection, Perplexity, SyncError
from ddp_metrics.kernels import paths
from tests.support.specimens import SPECIMENS
from tests.support.trainers import Idle, own_batches, trainer
from tests.support.watch import Operations, read_scalars


class Attributes(Idle):
    def __init__(self):
        super().__init__()
        self.metrics = MetricCollection({"loss": MeanLoss(), "perplexity": Perplexity(), "last": LastValue()})

    def observe(self, batch):
        self.metrics.update(*batch)

    def on_train_epoch_end(self):
        self.found = self.metrics.compute(), self.metrics["loss"].totals().count


def fit_attributes(rank, precision):
    module = Attributes()
    batches = [(torch.tensor(loss), 1001 + 1002 * rank) for loss in (1.0, 1.0, 3.0 + rank)]
    trainer(precision=precision).fit(module, own_batches(batches))
    return module.found


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_as_attributes(ranks, precision):
    for size, count, mean, last in [(1, 3003, 5 / 3, 3), (2, 9012, (5005 + 12018) / 9012, (3003 + 8012) / 3004)]:
        expected = pytest.approx({"loss": mean, "perplexity": exp(mean), "last": last}, rel=1e-14), count
        assert ranks(size, fit_attributes, precision) == [expected] * size


class SixValues(Idle):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.means = MetricCollection(
            {"loss": MeanLoss(dist_sync_on_step=True), "perplexity": Perplexity(dist_sync_on_step=True)}
        )
        self.lasts = MetricCollection({"last_loss": LastValue(), "last_perplexity": LastValue(transform=torch.exp)})

    def observe(self, batch):
        for metrics, on_step in [(self.means, True), (self.lasts, False)]:
            metrics(*batch) if self.style == "call" else metrics.update(*batch)
            if self.style == "log_dict":
                self.log_dict(metrics, on_step=on_step, on_epoch=True)
            else:
                for name, metric in metrics.items():
                    self.log(name, metric, on_step=on_step, on_epoch=True, prog_bar=True)


def fit_six_values(rank, folder, style):
    batches = [[(1.0, 1), (9.0, 5), (1.0, 10)], [(3.0, 3), (9.0, 5), (6.0, 2)]][rank]
    logger = TensorBoardLogger(folder, name="", version="")
    fitter = trainer(logger=logger, log_every_n_steps=1, max_epochs=2, enable_progress_bar=True)
    fitter.fit(SixValues(style), own_batches(batches))


@pytest.mark.parametrize("style", ["update", "call", "log_dict"])
def test_six_global_values_reach_tensorboard(ranks, tmp_path, style):
    ranks(2, fit_six_values, tmp_path, style)
    found = {tag: [value for _, value in points] for tag, points in read_scalars(tmp_path).items()}
    steps, epoch = [2.5, 9, 22 / 12], 122 / 26
    expected = {
        "loss_step": steps,
        "perplexity_step": [exp(loss) for loss in steps],
        "loss_epoch": [epoch],
        "perplexity_epoch": [exp(epoch)],
        "last_loss": [22 / 12],
        "last_perplexity": [exp(22 / 12)],
    }
    for tag, values in expected.items():
        assert found[tag] == pytest.approx(values * 2, rel=1e-6), tag


class Validated(Idle):
    def __init__(self):
        super().__init__()
        self.train_loss, self.val_losses = MeanLoss(), torch.nn.ModuleList([MeanLoss(), MeanLoss()])

    def observe(self, batch):
        self.train_loss.update(batch)
        self.log("step", self.train_loss, logger=False)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.val_losses[dataloader_idx].update(batch)
        self.log("val", self.val_losses[dataloader_idx])


def test_validate_then_fit_with_one_metric_for_each_loader():
    module, fitter, loaders = Validated(), trainer(), [own_batches([1.0, 3.0]), own_batches([10.0])]
    assert fitter.validate(module, loaders, verbose=False) == [
        {"val/dataloader_idx_0": 2},
        {"val/dataloader_idx_1": 10},
    ]
    fitter.fit(module, own_batches([5.0, 7.0]), loaders)
    assert fitter.callback_metrics == {"step": 7, "val/dataloader_idx_0": 2, "val/dataloader_idx_1": 10}


class ComputesByHand(Idle):
    def __init__(self):
        super().__init__()
        self.a = MeanLoss()
        self.b = MeanLoss()

    def observe(self, batch):
        self.a.update(batch)
        self.b.update(batch + 100)
        self.log("a", self.a, on_step=False, on_epoch=True)

    def on_train_epoch_end(self):
        self.log("b", self.b.compute())
        self.b.reset()


def fall_into_the_progress_bar_trap(rank):
    with pytest.raises(SyncError) as caught:
        trainer(enable_progress_bar=True).fit(ComputesByHand(), own_batches([1.0 + 2 * rank]))
    dist.barrier()
    return str(caught.value)


def test_the_progress_bar_trap_is_an_error_that_names_the_cure(ranks):
    for message in ranks(2, fall_into_the_progress_bar_trap):
        assert "different metrics" in message
        assert "EpochReport" in message


class Compiled(Idle):
    def __init__(self):
        super().__init__()
        self.loss = MeanLoss()

    def observe(self, batch):
        self.loss.update(batch)

    def on_train_batch_end(self, *_):
        self.log("loss", self.loss, on_step=False, on_epoch=True)


@pytest.mark.sweep
def test_a_compiled_module_logs_from_the_batch_end():
    fitter = trainer()
    fitter.fit(torch.compile(Compiled(), backend="aot_eager"), own_batches(list(torch.arange(4.0))))
    assert fitter.callback_metrics["loss"] == 1.5


class CountsOperators(Idle):
    def __init__(self, kind, on_step):
        super().__init__()
        self.kind, self.on_step, self.metric, self.counts = kind, on_step, SPECIMENS[kind].build(), []

    def observe(self, batch):
        SPECIMENS[self.kind].feed(self.metric, [batch])
        with Operations() as operations:
            self.log("metric", self.metric, on_step=self.on_step, on_epoch=True)
        self.counts.append([name for name in operations.names if name != "empty"])


@pytest.mark.parametrize(
    ("kind", "on_step", "operators"),
    [*[(kind, False, []) for kind in ("Perplexity", "BitsPerByte", "Maximum")], ("MeanLoss", True, ["div"])],
)
def test_the_step_value_is_worked_out_only_if_it_is_logged(monkeypatch, kind, on_step, operators):
    monkeypatch.setattr(paths, "has_cpu_path", False)
    module = CountsOperators(kind, on_step)
    trainer().fit(module, own_batches([1, 2]))
    assert module.counts[1] == operators
