import random
from contextlib import suppress

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset

from ddp_metrics.lightning import IsolateValidation, MetricCheckpoint, StepReport
from tests.support.trainers import Idle, trainer


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + torch.rand(())


class DrawsInEvalMode(Idle):
    def __init__(self, batch_size, loaders, outside, loader_options):
        super().__init__()
        self.batch_size, self.loaders, self.outside, self.loader_options = (
            batch_size,
            loaders,
            [outside],
            loader_options,
        )
        self.own, self.losses = np.random.default_rng(0), []

    def noise(self):
        return torch.rand(()) + random.random() + np.random.rand() + self.own.random() + self.outside[0].random()

    def training_step(self, batch, batch_idx):
        loss = (self.weight - batch.mean() - self.noise()) ** 2
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.noise()

    def train_dataloader(self):
        return DataLoader(Noisy(), 2, shuffle=True, **self.loader_options)

    def val_dataloader(self):
        self.noise()
        sampler = DistributedSampler(Noisy(), 1, 0, shuffle=False)
        return [DataLoader(Noisy(), self.batch_size, sampler=sampler, **self.loader_options)] * self.loaders


def losses(rank, batch_size, setup, isolate=True):
    pl.seed_everything(rank, verbose=False)
    options, outside = dict(setup), random.Random(0)
    loader_options = dict(options.pop("loader", {}))
    if options.pop("shared generator", False):
        loader_options["generator"] = torch.Generator().manual_seed(0)
    module = DrawsInEvalMode(batch_size, options.pop("loaders", 1), outside, loader_options)
    options = options if batch_size else {**options, "limit_val_batches": 0}
    trainer(callbacks=[IsolateValidation(outside)] * isolate, max_epochs=2, **options).fit(module)
    return module.losses


FORKED = {"num_workers": 1, "multiprocessing_context": "fork"}
SETUPS = {
    "plain": {},
    "sanity check": {"num_sanity_val_steps": 2},
    "mid-epoch": {"val_check_interval": 1},
    "several loaders": {"loaders": 2},
    "reloaded": {"reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 1},
    "shared generator": {"shared generator": True, "num_sanity_val_steps": 2, "val_check_interval": 1},
    "workers": {"loader": FORKED},
    "persistent workers": {"loader": {**FORKED, "persistent_workers": True}, "num_sanity_val_steps": 2},
}


@pytest.mark.sweep
@pytest.mark.parametrize(("size", "setup"), [(1, name) for name in SETUPS] + [(2, "sanity check"), (2, "mid-epoch")])
def test_training_is_bit_identical(ranks, size, setup):
    without = ranks(size, losses, None, SETUPS[setup], False)
    assert ranks(size, losses, 2, SETUPS[setup], False) != without
    assert ranks(size, losses, 2, SETUPS[setup]) == without
    assert ranks(size, losses, 8, SETUPS[setup]) == without


class Fails(DrawsInEvalMode):
    def on_train_batch_end(self, *_):
        self.state_after_training = torch.get_rng_state()

    def validation_step(self, batch, batch_idx):
        self.noise()
        raise KeyError


def test_an_exception_in_validation_restores_the_generators_and_the_trainer():
    module, fitter = Fails(2, 1, random.Random(), {}), trainer(callbacks=[IsolateValidation()])
    with suppress(KeyError):
        fitter.fit(module)
    assert fitter.interrupted
    assert torch.equal(torch.get_rng_state(), module.state_after_training)
    assert "run" not in vars(fitter.fit_loop.epoch_loop.val_loop)


@pytest.mark.parametrize("callback", [IsolateValidation(), MetricCheckpoint(), StepReport("metrics", 1)])
def test_changed_internals_fail_at_set_up(callback):
    fitter = trainer()
    fitter.fit_loop.epoch_loop.val_loop = object()
    with pytest.raises(RuntimeError, match=f"{type(callback).__name__} relies on `trainer.fit_loop.epoch_loop.val_"):
        callback.setup(fitter, Idle(), "fit")


class Augmented(Noisy):
    def __init__(self):
        self.own, self.stateless = np.random.default_rng(0), random.SystemRandom()

    def __getitem__(self, index):
        return self.own.random()


def test_a_generator_that_the_splits_of_a_dataset_share():
    seen, dataset = [], Augmented()
    module = Idle()
    module.observe, module.validation_step = lambda batch: seen.append(batch.item()), lambda batch: None
    loaders = DataLoader(Subset(dataset, [0]) + Subset(dataset, [1])), DataLoader(Subset(dataset, [2, 3]))
    trainer(callbacks=[IsolateValidation()], max_epochs=2, num_sanity_val_steps=1).fit(module, *loaders)
    assert seen == np.random.default_rng(0).random(4).tolist()
