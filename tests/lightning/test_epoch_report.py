import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from ddp_metrics import EvalSampler, MeanLoss, real_sample_mask
from ddp_metrics.lightning import EpochReport
from tests.lightning.test_logging import ComputesByHand
from tests.support.trainers import Idle, our_warnings, own_batches, trainer
from tests.support.watch import log_lines


class Epochs(Idle):
    """The training loss is the epoch, and validation loader i gives 10 * (i + 1) + epoch. Batches add an offset."""

    def __init__(self):
        super().__init__()
        self.train_loss, self.val_losses = MeanLoss(), torch.nn.ModuleList([MeanLoss(), MeanLoss()])

    def observe(self, batch):
        self.train_loss.update(self.current_epoch + batch)
        self.log("train", self.train_loss, on_step=False, on_epoch=True)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.val_losses[dataloader_idx].update(10 * (dataloader_idx + 1) + self.current_epoch + batch)
        self.log("val", self.val_losses[dataloader_idx])

    test_step = validation_step


def run(rank, options, loaders=1, stage="fit", keys=None):
    reports, batches = [], own_batches([2.0 * rank - 1] * 2)
    callback = EpochReport(reports.append, keys)
    fitter = trainer(callbacks=[callback], max_epochs=2, enable_progress_bar=True, **options)
    before = list(fitter.callbacks)
    with log_lines() as lines, our_warnings() as warnings:
        if stage == "fit":
            fitter.fit(Epochs(), batches, [batches] * loaders or None)
        else:
            getattr(fitter, stage)(Epochs(), [batches] * loaders, verbose=False)
    assert (fitter.callbacks, warnings) == (before, [])
    return lines, [(report.epoch, report.step, report.values, report.is_main) for report in reports]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_sanity_val_steps": 2}, {"val_check_interval": 0.5}, {"enable_checkpointing": True}],
    ids=["plain", "sanity check", "mid-epoch", "checkpointing"],
)
def test_one_line_an_epoch_on_rank_0(ranks, tmp_path, options):
    (lines, reports), (other_lines, other_reports) = ranks(2, run, {**options, "default_root_dir": tmp_path})
    assert lines == ["epoch 0 | step 2 | train 0 | val 10", "epoch 1 | step 4 | train 1 | val 11"]
    assert other_lines == []
    expected = [(0, 2, {"train": 0, "val": 10}), (1, 4, {"train": 1, "val": 11})]
    assert reports == [(*each, True) for each in expected]
    assert other_reports == [(*each, False) for each in expected]


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        (({}, 0), ["epoch 0 | step 2 | train 0", "epoch 1 | step 4 | train 1"]),
        (({}, 2, "fit", "*_1"), [f"epoch {e} | step {2 * e + 2} | val/dataloader_idx_1 2{e}" for e in (0, 1)]),
        (({}, 1, "validate"), ["validate | step 0 | val 10"]),
        (({}, 2, "test"), ["test | step 0 | val/dataloader_idx_0 10 | val/dataloader_idx_1 20"]),
    ],
    ids=["no validation", "keys", "validate", "test"],
)
def test_other_runs(ranks, arguments, lines):
    assert ranks(2, run, *arguments)[0][0] == lines


def test_an_epoch_without_validation_shows_no_older_value():
    reports, batches = [], own_batches([0.0])
    trainer(callbacks=[EpochReport(reports.append)], max_epochs=3, check_val_every_n_epoch=2).fit(
        Epochs(), batches, batches
    )
    assert [report.values for report in reports] == [{"train": 0}, {"train": 1, "val": 11}, {"train": 2}]


def fit_by_hand(rank, folder):
    reports, checkpoint = [], ModelCheckpoint(folder, monitor="b")
    callbacks = [EpochReport(reports.append), checkpoint]
    fitter = trainer(callbacks=callbacks, enable_progress_bar=True, enable_checkpointing=True)
    fitter.fit(ComputesByHand(), own_batches([1.0 + 2 * rank]))
    return reports[0].values, checkpoint.best_model_score


def test_a_manual_compute_is_safe_and_is_what_the_checkpoint_monitors(ranks, tmp_path):
    assert ranks(2, fit_by_hand, tmp_path) == [({"a": 2, "b": 102}, 102)] * 2


class ManyKeys(Idle):
    def observe(self, batch):
        self.log_dict({**{f"key{index:03}": index + 0.5 for index in range(200)}, "z\nepoch 9 %s {0}\x1b[2J": 1.0})


def test_no_key_is_cut_off_or_can_forge_a_line():
    with log_lines() as lines:
        trainer(callbacks=[EpochReport()]).fit(ManyKeys(), own_batches([0.0]))
    keys = " | ".join(f"key{index:03} {index}.5" for index in range(200))
    assert lines == [f"epoch 0 | step 1 | {keys} | " + r"'z\nepoch 9 %s {0}\x1b[2J' 1"]


class Careless(Idle):
    def __init__(self):
        super().__init__()
        self.local, self.synced = MeanLoss(), MeanLoss(dist_sync_on_step=True)

    def observe(self, batch):
        for name in ("local", "synced"):
            getattr(self, name).update(batch)
            self.log(name, getattr(self, name))
        self.log("plain", batch)
        self.log("averaged", batch, sync_dist=True)
        self.log("undefined", float("nan"))


def fit_carelessly(rank):
    with our_warnings() as warnings:
        trainer(callbacks=[EpochReport()], max_epochs=2).fit(Careless(), own_batches([float(rank)]))
    return warnings


def test_keys_that_differ_between_ranks_are_named_once(ranks):
    (of_the_metric, warning), others = ranks(2, fit_carelessly)
    assert "is logged on step, where Lightning gives rank 0's value alone" in of_the_metric
    assert "different values for 'local', 'plain', so" in warning
    assert "sync_dist=True" in warning
    assert "dist_sync_on_step=True" in warning
    assert others == []


def report_careless_values(rank):
    reports = []
    trainer(callbacks=[EpochReport(reports.append, ["local", "plain"])]).fit(Careless(), own_batches([1.0 + rank]))
    return [report.values for report in reports]


def test_every_rank_gets_the_values_of_rank_0(ranks):
    assert ranks(2, report_careless_values) == [[{"local": 1, "plain": 1}]] * 2


class Scored(Idle):
    def __init__(self, masked):
        super().__init__()
        self.masked, self.score = masked, MeanLoss()

    def validation_step(self, batch, batch_idx):
        self.score.update(batch, real_sample_mask(self.trainer.val_dataloaders, batch_idx) if self.masked else None)
        self.log("score", self.score)


def validate_samples(rank, samples, cure, options=None):
    sampler = {"sampler": EvalSampler(samples), "wrapped mask": range(len(samples))}.get(cure)
    fitter = trainer(callbacks=[EpochReport()], max_epochs=2, **(options or {}))
    with our_warnings() as warnings:
        fitter.fit(Scored("mask" in cure), own_batches([0.0]), DataLoader(samples, sampler=sampler))
    return fitter.callback_metrics["score"], warnings


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    ("samples", "cure"),
    [([9.0, 0.0, 0.0, 3.0, 3.0], cure) for cure in ("sampler", "mask", "wrapped mask")] + [([3.0], "mask")],
)
def test_the_score_does_not_depend_on_the_ranks(ranks, size, samples, cure):
    assert ranks(size, validate_samples, samples, cure) == [(3, [])] * size


def test_a_padding_sampler_is_named_once(ranks):
    (score, (warning,)), _ = ranks(2, validate_samples, [9.0, 0.0, 0.0], "none")
    assert score == 4.5
    assert "validation loader 0 repeats 1 of its samples" in warning
    assert "EvalSampler" in warning


@pytest.mark.parametrize(("samples", "options"), [([9.0, 0.0], {}), ([9.0, 0.0, 0.0], {"limit_val_batches": 1})])
def test_no_warning_where_no_repeat_is_met(ranks, samples, options):
    assert ranks(2, validate_samples, samples, "none", options) == [(4.5, [])] * 2


@pytest.mark.parametrize(("options", "message"), [({"on_synced": 1}, "function"), ({"keys": [1]}, "wildcards")])
def test_bad_arguments(options, message):
    with pytest.raises(TypeError, match=message):
        EpochReport(**options)


class Misused(Idle):
    def __init__(self):
        super().__init__()
        self.called, self.across_loops, self.across_loaders, self.whole_run = (MeanLoss() for _ in range(4))

    def observe(self, batch):
        self.log("called", self.called(batch), on_epoch=True, sync_dist=True, batch_size=1)
        self.whole_run.update(batch)
        self.across_loops.update(batch)
        self.log("train", self.across_loops)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.across_loaders.update(batch)
        self.log("val", self.across_loaders)
        if dataloader_idx == 0:
            self.log("first", self.across_loops)


def test_misused_metrics_are_named_once():
    batches = own_batches([1.0])
    with our_warnings() as warnings:
        trainer(callbacks=[EpochReport()], max_epochs=2).fit(Misused(), batches, [batches] * 2)
    assert [warning.split(",")[0] for warning in warnings] == [
        "The metric 'called' is called",
        "The metric 'across_loops' is logged for more than one loader",
        "The metric 'across_loaders' is logged for more than one loader",
    ]


def test_resuming_after_an_epochs_validation_reports_no_empty_epoch(tmp_path):
    reports, batches = [], own_batches([0.0])
    checkpoint = ModelCheckpoint(tmp_path, save_on_train_epoch_end=False)
    trainer(callbacks=[checkpoint], enable_checkpointing=True).fit(Epochs(), batches, batches)
    resumed = trainer(callbacks=[EpochReport(reports.append)], max_epochs=2)
    resumed.fit(Epochs(), batches, batches, ckpt_path=checkpoint.best_model_path)
    assert [report.values for report in reports] == [{"train": 1, "val": 11}]
