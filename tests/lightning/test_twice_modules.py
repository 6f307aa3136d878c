"""Modules as people write them, and Lightning's own tools, without the mixin and with it."""

from importlib import import_module

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize
from torch.utils.data import DataLoader

from tests.core.stock_classes import translations
from tests.lightning.stock_catalogue import boxes
from tests.lightning.test_exact_against_stock import PACKAGES, both_packages
from tests.lightning.twice import close_to, fit, with_and_without

SAMPLES = 11


def inputs():
    return torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(1))


def base(package):
    class Regressor(import_module(package).LightningModule):
        """A batch is the indices of its samples."""

        def __init__(self):
            super().__init__()
            self.network, self.inputs, self.outputs = nn.Linear(4, 4), inputs(), []
            self.error, self.learning_rate = torchmetrics.MeanSquaredError(), 0.1

        def forward(self, batch):
            return self.network(self.inputs[batch])

        def training_step(self, batch):
            loss = mse_loss(self(batch), self.inputs[batch])
            self.error(self(batch), self.inputs[batch])
            self.log_dict({"train/loss": loss, "train/error": self.error}, on_epoch=True, prog_bar=True)
            return loss

        def validation_step(self, batch):
            self.log("val/loss", mse_loss(self(batch), self.inputs[batch]), sync_dist=True, prog_bar=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.learning_rate)

    return Regressor


class Regressor(base(PACKAGES[0])):
    pass


class Regression(Regressor):
    def __init__(self):
        super().__init__()
        self.scores = torchmetrics.MetricCollection(
            {"r2": torchmetrics.R2Score(), "rho": torchmetrics.SpearmanCorrCoef()}, prefix="val/"
        )

    def validation_step(self, batch):
        self.scores.update(self(batch)[:, 0], self.inputs[batch, 0])

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute())
        self.scores.reset()


class CalledRegression(Regression):
    def validation_step(self, batch):
        if len(batch) > 1 or self.trainer.world_size == 2:
            self.scores(self(batch)[:, :1].squeeze(), self.inputs[batch, 0])


class StackedOutputs(Regressor):
    def validation_step(self, batch):
        self.outputs.append(self(batch))

    def on_validation_epoch_end(self):
        everything = self.all_gather(torch.cat(self.outputs))
        self.outputs.clear()
        self.log("val/spread", everything.std(), rank_zero_only=True)


class Retrieval(Regressor):
    def __init__(self):
        super().__init__()
        self.metrics = {"mrr": torchmetrics.retrieval.RetrievalMRR(), "map": torchmetrics.retrieval.RetrievalMAP()}

    def validation_step(self, batch):
        for query, scores in zip(batch, self(batch) @ self.inputs.T, strict=True):
            for metric in self.metrics.values():
                metric.update(scores.sigmoid(), torch.arange(SAMPLES) == query, query.expand(SAMPLES))

    def on_validation_epoch_end(self):
        for name, metric in self.metrics.items():
            self.log(f"val/{name}", metric.compute(), sync_dist=True)
            metric.reset()


class Contrastive(Regressor):
    def training_step(self, batch):
        return self.contrast(batch)

    def validation_step(self, batch):
        self.log("val/contrast", self.contrast(batch), sync_dist=True)

    def keys_of_all_ranks(self, keys):
        return self.all_gather(keys, sync_grads=True).reshape(-1, 4)

    def contrast(self, batch):
        keys = self.keys_of_all_ranks(normalize(self(batch)))
        start = self.global_rank * len(keys) // self.trainer.world_size
        return cross_entropy(self.inputs[batch] @ keys.T, start + torch.arange(len(batch)))


class ContrastiveByHand(Contrastive):
    def keys_of_all_ranks(self, keys):
        dist.all_gather(of_ranks := [torch.empty_like(keys) for _ in range(self.trainer.world_size)], keys)
        of_ranks[self.global_rank] = keys
        return torch.cat(of_ranks)


class Translation(Regressor):
    def __init__(self):
        super().__init__()
        self.texts, self.bleu = translations(4 * SAMPLES), torchmetrics.text.BLEUScore(2)
        self.rouge = torchmetrics.text.ROUGEScore(rouge_keys="rouge1")

    def validation_step(self, batch):
        for index in batch.tolist():
            pair = [side[index : index + 1] for side in self.texts]
            self.bleu.update(*pair)
            self.rouge.update(*pair)
        self.log("val/bleu", self.bleu)

    def on_validation_epoch_end(self):
        self.log_dict({f"val/{name}": score for name, score in self.rouge.compute().items()})
        self.rouge.reset()


class Detection(Regressor):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(3)
            self.images, self.precision = boxes(SAMPLES), torchmetrics.detection.MeanAveragePrecision()

    def validation_step(self, batch):
        self.precision.update(*([side[index] for index in batch] for side in self.images))

    def on_validation_epoch_end(self):
        self.log("val/map", self.precision.compute()["map"], sync_dist=True)
        self.precision.reset()


def train(mixins, members, kind, batch_size):
    loader = DataLoader(range(SAMPLES), batch_size)
    return fit(type("Model", (*mixins, kind), members)(), loader, loader, max_epochs=2, num_sanity_val_steps=1)


def validated_on_one_process(kind, weights):
    module = kind()
    for parameter, saved in zip(module.parameters(), weights, strict=True):
        parameter.data = torch.tensor(saved)
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    return (
        import_module(PACKAGES[0]).Trainer(**options).validate(module, DataLoader(range(SAMPLES), 4), verbose=False)[0]
    )


@pytest.mark.sweep
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", [Regressor, Regression, Retrieval, Translation, Detection])
def test_a_module_gets_the_values_of_one_process(ranks, size, kind):
    if kind is Detection:
        pytest.importorskip("torchvision")
    outcome = with_and_without(ranks, size, train, kind, 3)
    expected = validated_on_one_process(kind, outcome.weights)
    assert ({key: outcome.values[key] for key in expected}, outcome.warnings) == (close_to(expected), [])


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", [StackedOutputs, Contrastive])
def test_a_module_that_gathers_ends_with_a_warning(ranks, size, kind):
    assert ["gather_samples" in message for message in with_and_without(ranks, size, train, kind, 2).warnings] == [True]


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [CalledRegression, ContrastiveByHand])
def test_a_module_that_needs_whole_batches_is_told_the_cure(ranks, kind):
    assert with_and_without(ranks, 2, train, kind, 2) is None


def a_fifth(epoch):
    return 0.2


TOOLS = {
    "checkpoints": lambda pl, folder: {
        "enable_checkpointing": True,
        "callbacks": [
            pl.callbacks.ModelCheckpoint(folder, monitor="val/loss", save_last=True),
            pl.callbacks.ModelCheckpoint(folder, "{step}", monitor="train/loss_step", every_n_train_steps=2),
            pl.callbacks.OnExceptionCheckpoint(folder),
        ],
    },
    "early stopping": lambda pl, folder: {
        "callbacks": [pl.callbacks.EarlyStopping("val/loss", min_delta=9, patience=1)],
        "max_epochs": 5,
    },
    "timer": lambda pl, folder: {"callbacks": [pl.callbacks.Timer("00:00:00:00")]},
    "monitors": lambda pl, folder: {
        "callbacks": [pl.callbacks.LearningRateMonitor("step"), pl.callbacks.ModelSummary()]
    },
    "tqdm": lambda pl, folder: {"enable_progress_bar": True, "callbacks": [pl.callbacks.TQDMProgressBar()]},
    "rich": lambda pl, folder: {"enable_progress_bar": True, "callbacks": [pl.callbacks.RichProgressBar()]},
    "accumulation": lambda pl, folder: {"callbacks": [pl.callbacks.GradientAccumulationScheduler({1: 2})]},
    "weight averaging": lambda pl, folder: {"callbacks": [pl.callbacks.StochasticWeightAveraging(0.1, 1)]},
    "pruning": lambda pl, folder: {"callbacks": [pl.callbacks.ModelPruning("l1_unstructured", amount=a_fifth)]},
    "lambdas": lambda pl, folder: {
        "callbacks": [pl.callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, module: module.log("seen", 1.0))]
    },
    "learning rate finder": lambda pl, folder: {"callbacks": [pl.callbacks.LearningRateFinder(num_training_steps=14)]},
    "csv": lambda pl, folder: {"logger": pl.loggers.CSVLogger(folder, version=0)},
    "tensorboard": lambda pl, folder: {"logger": pl.loggers.TensorBoardLogger(folder, version=0)},
    "simple profiler": lambda pl, folder: {"profiler": "simple"},
    "advanced profiler": lambda pl, folder: {"profiler": pl.profilers.AdvancedProfiler(folder, "profile")},
    "torch's profiler": lambda pl, folder: {"profiler": pl.profilers.PyTorchProfiler(folder, "profile")},
    "mixed precision": lambda pl, folder: {"precision": "bf16-mixed", "gradient_clip_val": 0.1},
    "mid-epoch validation": lambda pl, folder: {"val_check_interval": 1, "reload_dataloaders_every_n_epochs": 1},
}


def train_with(mixins, members, tool, package, folder):
    loader, folder = DataLoader(range(SAMPLES), 3), folder / str(len(mixins))
    options = {"max_epochs": 2, "default_root_dir": folder, **TOOLS[tool](import_module(package), folder)}
    return fit(type("Model", (*mixins, base(package)), members)(), loader, loader, package, **options)


@pytest.mark.sweep
@both_packages
@pytest.mark.parametrize("tool", TOOLS)
def test_lightnings_own_tools(ranks, tmp_path, tool, package):
    if tool == "rich":
        pytest.importorskip("rich")
    outcome = with_and_without(ranks, 2 + PACKAGES.index(package), train_with, tool, package, tmp_path)
    assert outcome.warnings == []
    # These end before a validation, or validate other weights than the last, or in another precision.
    if tool not in ("timer", "weight averaging", "pruning", "mixed precision"):
        expected = validated_on_one_process(Regressor, outcome.weights)
        assert outcome.values["val/loss"] == close_to(expected["val/loss"])


def tune(mixins, members, package, folder):
    def loader(self):
        return DataLoader(range(SAMPLES), self.batch_size)

    pl = import_module(package)
    loaders = {"train_dataloader": loader, "val_dataloader": loader, "batch_size": 2}
    module = type("Model", (*mixins, base(package)), {**members, **loaders})()
    options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "max_epochs": 2}
    tuner = pl.tuner.Tuner(runner := pl.Trainer(accelerator="cpu", default_root_dir=folder, **options))
    tuner.scale_batch_size(module, max_trials=2)
    tuner.lr_find(module, num_training=14)
    runner.fit(module)
    return runner, module


@pytest.mark.sweep
@both_packages
def test_the_tuner(ranks, tmp_path, package):
    # It scales the batch size on one process only.
    outcome = with_and_without(ranks, 1, tune, package, tmp_path)
    assert outcome.values["val/loss"] == close_to(validated_on_one_process(Regressor, outcome.weights)["val/loss"])
