"""Collectives, host syncs and launches."""

from collections import Counter
from contextlib import ExitStack
from itertools import pairwise

import lightning.pytorch as pl
import pytest
import torch

from ddp_metrics import MeanLoss
from ddp_metrics.lightning import ExactLogging
from tests.lightning.test_exact_against_stock import fitted, recorder, recording_trainer, scripted
from tests.support.trainers import own_batches
from tests.support.watch import Operations, collectives, no_host_sync


def log_keys(module, kind):
    for index in range(20 if kind else 0):
        module.log(f"key{index}", torch.tensor(1.0), weight=2, on_epoch=True, prog_bar=True)
    if kind == "extremes":
        module.log_dict({"a": 1.0, "b": 2.0}, reduce_fx="max", batch_size=1)
        module.log("c", 1.0, reduce_fx="min", batch_size=1)
    if kind == "metric":
        module.metric.update(1.0)
        module.log("metric", module.metric, on_epoch=True)


def collectives_by_step(rank, kind):
    counts = []
    with collectives() as issued:
        members = {"on_train_batch_start": lambda *_: counts.append(issued()), "metric": MeanLoss()}
        members["mixins"] = (ExactLogging,) if kind else ()
        fitted(lambda module, batch: log_keys(module, kind), [0] * 10, members=members, log_every_n_steps=3)
    return [after - before for before, after in pairwise(counts)]


@pytest.mark.parametrize(("kind", "most"), [("means", 1), ("metric", 1), ("extremes", 2)])
def test_collectives_only_at_logging_steps(ranks, kind, most):
    for idle, found in zip(ranks(2, collectives_by_step, None), ranks(2, collectives_by_step, kind), strict=True):
        # The first step agrees on the keys.
        added = [ours - base for ours, base in zip(found, idle, strict=True)][1:]
        assert added in [[0, cost, 0, 0, cost, 0, 0, cost] for cost in (1, most)]


def collectives_of_a_validation(rank, batches):
    module = scripted(evaluate=lambda module, batch: module.log("x", 1.0, on_step=True, batch_size=1))
    runner = recording_trainer()
    with collectives() as issued:
        runner.validate(module, own_batches([0] * batches), verbose=False)
        return issued(), len(runner.logger.series.get("x_step", []))


def test_an_evaluation_costs_no_more_collectives_as_it_grows(ranks):
    (short, _), (long, written) = (ranks(2, collectives_of_a_validation, batches)[0] for batches in (2, 9))
    assert (long, written) == (short, 9)


def operations_between_logging_steps(keys):
    """Those of steps 3 to 6, in which the host must not wait."""
    operations = Operations()
    values, weight = torch.arange(float(keys), device="cuda").unbind(), torch.tensor(3, device="cuda")

    def train(module, batch):
        for index, value in enumerate(values):
            module.log(f"key{index}", value, weight=weight, on_epoch=True, prog_bar=True)

    def on_train_batch_start(module, batch, batch_idx):
        if batch_idx == 3:
            watching.enter_context(no_host_sync("cuda"))
            watching.enter_context(operations)
        if batch_idx == 7:
            watching.close()

    options = {"enable_checkpointing": False, "enable_model_summary": False, "log_every_n_steps": 8, "max_epochs": 1}
    fitter = pl.Trainer(accelerator="cuda", devices=1, logger=recorder(), **options)
    with ExitStack() as watching:
        fitter.fit(scripted(train, on_train_batch_start=on_train_batch_start), own_batches([0] * 8))
    assert fitter.logger.series["key1_epoch"] == [(7, 1)]
    return operations.names


@pytest.mark.gpu
def test_no_host_sync_and_beside_its_kernel_a_key_costs_one_fill_a_step():
    few, many = (Counter(operations_between_logging_steps(keys)) for keys in (2, 20))
    assert many - few == {"zero_": (20 - 2) * 4}


@pytest.mark.gpu
@pytest.mark.parametrize("first_change", [0, 2])
@pytest.mark.parametrize("unseen", [False, True], ids=["tracked", "unseen by autograd"])
def test_a_tensor_that_is_changed_in_place_keeps_its_logged_value(first_change, unseen):
    def train(module, batch):
        value, weight = (torch.tensor(each, device="cuda") for each in batch)
        module.log("x", value, weight=weight, on_epoch=True)
        if module.global_step >= first_change:
            for each in (value, weight):
                (each.data if unseen else each).fill_(99)

    options = {"enable_checkpointing": False, "log_every_n_steps": 3, "max_epochs": 1}
    fitter = pl.Trainer(accelerator="cuda", devices=1, logger=recorder(), **options)
    fitter.fit(scripted(train), own_batches([(1.0, 2), (1.0, 1), (5.0, 1)]))
    assert fitter.logger.series == {"x_step": [(2, 5)], "x_epoch": [(2, 2)]}
