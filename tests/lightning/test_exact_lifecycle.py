"""Resuming, failing, copying, spawning, and running twice."""

import copy
import pickle
from importlib import import_module

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning_utilities.core.imports import RequirementCache

from ddp_metrics import MeanLoss, Total
from ddp_metrics.lightning import ExactLogging
from tests.lightning.test_exact_against_stock import PACKAGES, fitted, recording_trainer, scripted
from tests.support.programs import python
from tests.support.trainers import Idle, own_batches, trainer
from tests.support.watch import collectives, read_scalars


def fit(rank, folder, package, value, saving, resume=None):
    def train(module, batch):
        levels = {"on_step": False, "on_epoch": True}
        module.log("mean", value, weight=1, **levels)
        module.log("root", value, weight=1, transform=lambda mean: mean**0.5, **levels)
        module.log("min", value, reduce_fx="min", batch_size=1, **levels)
        module.ours.update(value)
        module.log("ours", module.ours, **levels)

    options = {"max_epochs": 2, "log_every_n_steps": 50}
    if not resume:
        saver = import_module(package).callbacks.ModelCheckpoint
        saver = saver(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **saving)
        options.update(max_epochs=1, callbacks=[saver], enable_checkpointing=True)
    fitter, module = recording_trainer(package, **options), scripted(train, package=package, ours=MeanLoss())
    fitter.fit(module, own_batches([0] * 4), ckpt_path=resume and folder / f"{resume}.ckpt")
    return {key: [value for _, value in points] for key, points in fitter.logger.series.items()}


@pytest.mark.parametrize(("size", "package"), [(1, PACKAGES[1]), (3, PACKAGES[0])])
def test_a_run_resumes_mid_epoch_at_another_world_size(ranks, tmp_path, size, package):
    ranks(2, fit, tmp_path, package, 1.0, {"every_n_train_steps": 3})
    assert "ddp_metrics_logging" in torch.load(tmp_path / "3.ckpt", weights_only=True)
    mean = (6 + 9 * size) / (6 + size)
    expected = {"mean": [mean, 9], "root": [mean**0.5, 3], "min": [1, 9], "ours": [mean, 9]}
    found = ranks(size, fit, tmp_path, package, 9.0, None, 3)[0]
    assert found == {key: pytest.approx(values, rel=1e-12) for key, values in expected.items()}


@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 4}], ids=["at its end", "after its last batch"])
def test_a_finished_epoch_leaks_nothing(tmp_path, saving):
    fit(0, tmp_path, PACKAGES[0], 1.0, saving)
    assert fit(0, tmp_path, PACKAGES[0], 9.0, None, 4) == {"mean": [9], "root": [3], "min": [9], "ours": [9]}


def fail(rank, folder, error, mixins):
    counters = []

    def train(module, batch):
        module.log("x", 1.0, on_epoch=True, batch_size=1)
        if batch == 2:
            with collectives() as issued:
                counters.append(issued)
            raise error

    callbacks = [OnExceptionCheckpoint(folder)]
    fitter = recording_trainer(log_every_n_steps=50, callbacks=callbacks, enable_checkpointing=True)
    with pytest.raises(SystemExit if error is KeyboardInterrupt else error):
        fitter.fit(scripted(train, mixins=mixins), own_batches([0, 1, 2, 3]))
    return counters[0]()


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_starts_no_collective_beyond_lightnings(ranks, tmp_path, error):
    stock = ranks(2, fail, tmp_path / "stock", error, ())
    assert ranks(2, fail, tmp_path / "ours", error, (ExactLogging,)) == stock


def fail_alone(rank, error):
    counters = []

    def on_train_batch_end(module, outputs, batch, batch_idx):
        module.log("x", 1.0, on_epoch=True, batch_size=1)
        if batch == 2:
            with collectives() as issued:
                counters.append(issued)
            # Rank 1 must leave too, or it would wait in DDP's next step.
            raise (error, OSError)[rank]

    with pytest.raises((error, SystemExit, OSError)):
        recording_trainer(log_every_n_steps=50).fit(
            scripted(on_train_batch_end=on_train_batch_end), own_batches(range(4))
        )
    return counters[0]()


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_with_nothing_to_save_an_exception_starts_none_at_all(ranks, error):
    assert ranks(2, fail_alone, error) == [0, 0]


class Model(ExactLogging, Idle):
    def observe(self, batch):
        self.log("x", batch + 2.0 * self.global_rank, weight=1, on_step=False, on_epoch=True)

    def validation_step(self, batch, batch_idx):
        self.observe(batch)


def values_of_a_fit(module, batches, fitter=None):
    fitter = fitter or recording_trainer()
    fitter.fit(module, own_batches(batches))
    return fitter.logger.series["x"][-1][1]


def test_the_module_pickles_copies_and_loads(tmp_path):
    module, fitter = Model(), trainer()
    fitter.fit(module, own_batches([100]))
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    copies = (
        pickle.loads(pickle.dumps(module)),
        copy.deepcopy(module),
        Model.load_from_checkpoint(tmp_path / "last.ckpt"),
    )
    assert [values_of_a_fit(each, [1, 3]) for each in (*copies, module)] == [2] * 4
    assert fitter.callback_metrics == {"x": 100}
    assert module.state_dict().keys() == Idle().state_dict().keys()


def test_fit_after_validate_shares_nothing():
    module, fitter = Model(), recording_trainer()
    assert fitter.validate(module, own_batches([100]), verbose=False) == [{"x": 100}]
    assert values_of_a_fit(module, [1, 3], fitter) == 2
    assert fitter.validate(module, own_batches([7]), verbose=False) == [{"x": 7}]


def test_a_fit_inside_another_shares_nothing():
    inner = []

    class Outer(Model):
        def on_train_batch_end(self, *_):
            inner.append(values_of_a_fit(Model(), [100]))

    assert (values_of_a_fit(Outer(), [1, 3]), inner) == (2, [100, 100])


def test_a_trainer_goes_on_to_a_module_without_the_mixin():
    fitter = recording_trainer()
    fitter.validate(Model(), own_batches([100]), verbose=False)
    module = scripted(lambda module, batch: module.log("x", batch), mixins=())
    assert values_of_a_fit(module, [5.0], fitter) == 5


def spawn(folder):
    logger = TensorBoardLogger(folder, name="", version="")
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn", "enable_checkpointing": False}
    fitter = import_module(PACKAGES[0]).Trainer(max_epochs=1, logger=logger, default_root_dir=folder, **options)
    fitter.fit(Model(), own_batches([1, 3]))
    print("the parent sees", fitter.callback_metrics["x"].item())


@pytest.mark.sweep
def test_ddp_spawn(tmp_path):
    program = f"import sys; from {__name__} import spawn; spawn(sys.argv[1])"
    finished = python("-c", program, tmp_path, env={"MASTER_ADDR": "127.0.0.1"})
    assert "the parent sees 3.0" in finished.stdout
    assert read_scalars(tmp_path)["x"] == [(1, 3)]


def count_batches(folder, resume=None, *, key_options=None):
    """Each way to count the epoch's 4 batches, with a checkpoint after every one of them."""

    def train(module, batch):
        module.log("number", 1.0, **{"reduce_fx": "sum", "on_step": False, "on_epoch": True, **(key_options or {})})
        module.in_step.update(1)
        module.log("in_step", module.in_step, on_step=False, on_epoch=True)
        module.at_end.update(1)

    hook = {"on_train_epoch_end": lambda module: module.log("at_end", module.at_end)}
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1, auto_insert_metric_name=False)
    fitter = recording_trainer(callbacks=[saver], enable_checkpointing=True)
    fitter.fit(scripted(train, in_step=Total(), at_end=Total(), **hook), own_batches([0] * 4), ckpt_path=resume)
    return {key: value for key, ((_, value),) in fitter.logger.series.items()}


def test_a_run_that_is_stopped_after_every_batch_counts_them_all(tmp_path):
    resume = None
    for step in range(1, 5):
        assert count_batches(tmp_path / str(step), resume) == {"number": 4, "in_step": 4, "at_end": 4}
        resume = tmp_path / str(step) / f"{step}.ckpt"


def test_a_key_that_has_changed_since_the_checkpoint(tmp_path):
    count_batches(tmp_path / "a")
    assert count_batches(tmp_path / "b", tmp_path / "a/2.ckpt", key_options={"prog_bar": True})["number"] == 4
    with pytest.warns(UserWarning, match="`reduce_fx` is 'max' in one and 'sum' in another"):
        assert count_batches(tmp_path / "c", tmp_path / "a/2.ckpt", key_options={"reduce_fx": "max"})["number"] == 1


@pytest.mark.skipif(
    not RequirementCache("lightning>=2.6"), reason="after a search, Lightning 2.5.0 itself logs nothing"
)
def test_a_learning_rate_search_costs_no_step_its_value():
    finder = LearningRateFinder(num_training_steps=6, early_stop_threshold=None, update_attr=False)
    written = fitted(
        lambda module, batch: module.log("x", batch),
        range(8),
        members={"lr": 0.1},
        callbacks=[finder],
        log_every_n_steps=4,
    )
    assert written["x"] == [(3, 3), (7, 7)]
