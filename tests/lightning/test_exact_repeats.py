"""Every validation and test sample counts once."""

import pytest
import torch
import torchmetrics
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from ddp_metrics import MeanLoss, SyncError, real_sample_mask
from ddp_metrics.lightning import EpochReport
from tests.lightning.test_exact_against_stock import PACKAGES, recording_trainer, scripted
from tests.support.trainers import our_warnings, own_batches

FORMS = {"tensor": (lambda x: x, ...), "dict": (lambda x: {"x": x, "name": "a"}, "x"), "tuple": (lambda x: (x, 0), 0)}


def evaluate_samples(rank, samples, batch_size, form, stage, package, members):
    (wrap, place), masks, values = FORMS[form], [], []

    def evaluate(module, batch):
        loader = module.trainer.test_dataloaders if stage == "test" else module.trainer.val_dataloaders
        masks.append(real_sample_mask(loader, len(masks)).tolist())
        values.append(batch[place].tolist())
        module.log("plain", batch[place].mean())
        module.log("count", float(len(batch[place])), reduce_fx="sum")
        for name in ("ours", "stock", "by_hand"):
            getattr(module, name).update(batch[place])
        module.log_dict({"ours": module.ours, "stock": module.stock})

    metrics = {"ours": MeanLoss(), "stock": torchmetrics.MeanMetric(), "by_hand": MeanLoss()}
    module = scripted(None, evaluate, package, **metrics, **members)
    runner = recording_trainer(package, callbacks=[EpochReport()])
    with our_warnings() as warnings:
        (found,) = getattr(runner, stage)(module, DataLoader(list(map(wrap, samples)), batch_size), verbose=False)
    return {**found, "by_hand": module.by_hand.compute()}, values, masks, warnings


@pytest.mark.parametrize(
    ("size", "samples", "batch_size", "form", "stage", "package"),
    [
        (2, [9.0, 0.0, 0.0], 1, "tensor", "validate", PACKAGES[0]),
        (2, [9.0, 0.0, 0.0], 2, "tensor", "validate", PACKAGES[1]),
        (3, [9.0, 1.0, 2.0, 4.0, 8.0, 16.0, 2.0], 3, "dict", "test", PACKAGES[0]),
        (3, [9.0, 1.0, 2.0, 4.0], 2, "tuple", "validate", PACKAGES[0]),
        (3, [9.0, 1.0], 2, "tuple", "test", PACKAGES[1]),
        (3, [9.0], 1, "dict", "validate", PACKAGES[0]),
    ],
)
def test_each_sample_counts_once(ranks, size, samples, batch_size, form, stage, package):
    results = ranks(size, evaluate_samples, samples, batch_size, form, stage, package, {})
    means = dict.fromkeys(("plain", "ours", "stock", "by_hand"), sum(samples) / len(samples))
    real = []
    for found, values, masks, warnings in results:
        assert (found, warnings) == (pytest.approx({**means, "count": len(samples)}), [])
        assert len(values) == len(results[0][1])
        for batch, mask in zip(values, masks, strict=True):
            assert all(mask) or mask == [False]
            real += [value for value, is_real in zip(batch, mask, strict=True) if is_real]
    assert sorted(real) == sorted(samples)


def test_drop_repeats_turns_the_cutting_off(ranks):
    arguments = [9.0, 0.0, 0.0], 2, "tensor", "validate", PACKAGES[0], {"drop_repeats": False}
    found, values, masks, _ = ranks(2, evaluate_samples, *arguments)[1]
    assert (found["plain"], values, masks) == (4.5, [[0, 9]], [[True, False]])


def gather(rank, samples):
    gathered = []
    module = scripted(evaluate=lambda module, batch: gathered.append(module.all_gather(batch)))
    recording_trainer().validate(module, DataLoader(torch.arange(samples), 2), verbose=False)
    return gathered


def test_all_gather_in_a_step_gets_equal_shapes(ranks):
    assert ranks(2, gather, 3) == [[[[0, 2], [1, 1]]]] * 2
    assert ranks(2, gather, 4) == [[[[0, 2], [1, 3]]]] * 2


def fit_on_three_samples(rank):
    def log(module, batch):
        module.log("train" if module.training else "val", batch.mean(), on_step=False, on_epoch=True)

    loader, fitter = DataLoader([9.0, 0.0, 0.0]), recording_trainer(max_epochs=2, num_sanity_val_steps=2)
    fitter.fit(scripted(log, log), loader, loader)
    return fitter.logger.series["val"]


def test_each_validation_of_a_fit_is_cut(ranks):
    assert ranks(2, fit_on_three_samples)[0] == [(1, 3), (3, 3)]


def gather_after_the_epoch(rank):
    kept = []
    hook = {"on_train_epoch_end": lambda module: module.all_gather(torch.cat(kept * 2))}
    module = scripted(evaluate=lambda module, batch: kept.append(batch), **hook)
    with pytest.raises(SyncError) as caught:
        recording_trainer().fit(module, own_batches([0]), DataLoader(torch.arange(3), 2))
    return "drop_repeats" in str(caught.value)


def test_all_gather_of_validation_outputs_at_the_training_epochs_end(ranks):
    assert ranks(2, gather_after_the_epoch) == [True, True]


def validate_full_batches(rank):
    sizes = []
    module = scripted(evaluate=lambda module, batch: sizes.append(len(batch)))
    with our_warnings() as warnings:
        recording_trainer().validate(module, DataLoader(torch.arange(7), 2, drop_last=True), verbose=False)
    return sizes, ["repeats 1 of its samples" in each for each in warnings]


def test_with_drop_last_the_batches_stay_full_and_the_repeat_is_named(ranks):
    assert ranks(2, validate_full_batches) == [([2, 2], [True]), ([2, 2], [])]


class Scorer(Callback):
    def __init__(self):
        self.score = MeanLoss()

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.score.update(batch)


def score_in_a_callback(rank):
    scorer = Scorer()
    module = scripted(evaluate=lambda module, batch: None)
    recording_trainer(callbacks=[scorer]).validate(module, DataLoader([9.0, 0.0, 0.0]), verbose=False)
    return scorer.score.compute()


def test_a_callbacks_metric_counts_each_sample_once(ranks):
    assert ranks(2, score_in_a_callback) == [3, 3]
