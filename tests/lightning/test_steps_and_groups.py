"""The step of a metric object at its edges, `group=`, and which epoch a checkpoint belongs to."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from ddp_metrics import MeanLoss
from ddp_metrics.core.exact_member import exact_member_of
from ddp_metrics.lightning import ExactLogging, MetricCheckpoint
from tests.lightning.test_exact_against_stock import fitted, recording_trainer, scripted
from tests.lightning.test_exact_values import Average, follow_a_plan
from tests.support.trainers import our_warnings, own_batches
from tests.support.watch import collectives

both_kinds = pytest.mark.parametrize("kind", [MeanLoss, Average])


@both_kinds
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_validation_inside_a_window_takes_nothing_from_the_step_and_adds_nothing(kind, is_shared):
    def train(module, batch):
        module.metric.update(batch)
        module.log("x", module.metric)

    def evaluate(module, batch):
        (module.metric if is_shared else module.other).update(100.0)

    fitter = recording_trainer(accumulate_grad_batches=4, val_check_interval=3)
    module = scripted(train, evaluate, metric=kind(), other=kind())
    fitter.fit(module, own_batches([1.0, 2.0, 3.0, 10.0]), own_batches([0]))
    assert fitter.logger.series["x"] == [(0, 4)]


@both_kinds
def test_the_first_step_that_is_logged_has_all_ranks_updates(ranks, kind):
    plans = [[[50.0], [0.0, 0.0, "log"]], [[50.0], [10.0, "log"]]]
    assert ranks(2, follow_a_plan, kind, plans, 1)[0] == [(1, pytest.approx(10 / 3))]


class Largest(Average):
    def __init__(self):
        super().__init__()
        self.add_state("peak", torch.tensor(0.0), dist_reduce_fx="max")

    def update(self, value):
        super().update(value)
        self.peak = self.peak.clamp(min=value)


def test_a_step_that_one_rank_cannot_tell_has_no_point_rather_than_a_wrong_one(ranks):
    plans = [[[50.0], [0.0, 0.0, "log"], [1.0, "log"]], [[], [10.0, "log"], [3.0, "log"]]]
    assert ranks(2, follow_a_plan, Largest, plans, 1)[0] == [(2, 2)]


class Counting(Average):
    runs = 0

    def update(self, value):
        Counting.runs += 1
        super().update(value)


@pytest.mark.parametrize("mixins", [(ExactLogging,), ()])
@pytest.mark.parametrize("on_step", [True, False])
def test_an_update_runs_twice_only_while_its_step_is_logged(mixins, on_step):
    def train(module, batch):
        module.metric.update(1.0)
        module.log("x", module.metric, on_step=on_step, on_epoch=True)

    metric, before = Counting(), Counting.runs
    fitted(train, [0, 0, 0], members={"metric": metric, "mixins": mixins})
    assert on_step or Counting.runs - before == 3
    before = Counting.runs
    for _ in range(2):
        metric.update(1.0)
    assert Counting.runs - before == 2


def log_the_epoch(folder, batches, mixins, resume=None):
    def train(module, batch):
        module.metric.update(float(module.current_epoch))
        module.log("metric", module.metric, on_step=False, on_epoch=True)
        if mixins:
            module.log("number", float(module.current_epoch), weight=1, on_step=False, on_epoch=True)

    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1, auto_insert_metric_name=False)
    callbacks = [saver] if mixins else [saver, MetricCheckpoint()]
    fitter = recording_trainer(callbacks=callbacks, enable_checkpointing=True, max_epochs=2 if resume else 1)
    fitter.fit(scripted(train, metric=MeanLoss(), mixins=mixins), own_batches([0] * batches), ckpt_path=resume)
    return {key: points[-1][1] for key, points in fitter.logger.series.items()}


@pytest.mark.parametrize("mixins", [(ExactLogging,), ()])
def test_a_finished_epoch_leaks_nothing_into_a_longer_one(tmp_path, mixins):
    log_the_epoch(tmp_path / "first", 4, mixins)
    assert set(log_the_epoch(tmp_path / "second", 6, mixins, tmp_path / "first/4.ckpt").values()) == {1}


def test_with_groups_and_no_weight_each_row_weighs_1():
    def train(module, batch):
        module.log("by", batch, group=["a", "b", "a"][: len(batch)], on_epoch=True)
        module.log_dict({"whole": batch.mean()}, group="all", on_step=False, on_epoch=True)

    found = fitted(train, [torch.tensor([[1.0, 3.0], [5.0, 5.0], [4.0, 4.0]]), torch.full((1, 6), 9.0)])
    assert found == {
        "by_step/a": [(0, 3), (1, pytest.approx(9))],
        "by_step/b": [(0, 5)],
        "by_epoch/a": [(1, pytest.approx(5))],
        "by_epoch/b": [(1, 5)],
        "whole/all": [(1, pytest.approx(5))],
    }


def validate_by_group(rank):
    def evaluate(module, batch):
        module.log("x", [batch, 10.0 * rank], group=["both", f"rank {rank}"], on_step=True, on_epoch=False)

    fitter = recording_trainer()
    fitter.validate(scripted(evaluate=evaluate), own_batches([1.0 + 2 * rank]), verbose=False)
    return fitter.logger.series


def test_groups_on_the_steps_of_an_evaluation(ranks):
    assert ranks(2, validate_by_group)[0] == {"x/both": [(0, 2)], "x/rank 0": [(0, 0)], "x/rank 1": [(0, 10)]}


def fit_with_groups(folder, resume=None):
    def train(module, batch):
        value = [1.0, 2.0, 5.0][module.global_step]
        options = {"on_step": False, "on_epoch": True, "group": "ab"[module.global_step % 2]}
        module.log("mean", value, weight=1, **options)
        module.log("max", -value, reduce_fx="max", **options)

    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2, auto_insert_metric_name=False)
    fitter = recording_trainer(callbacks=[saver], enable_checkpointing=True)
    fitter.fit(scripted(train), own_batches([0] * 3), ckpt_path=resume)
    return {key: value for key, ((_, value),) in fitter.logger.series.items()}


@pytest.mark.parametrize("is_stored", [False, True])
def test_groups_resume(tmp_path, is_stored):
    whole = fit_with_groups(tmp_path / "first")
    stored = Path(__file__).parents[1] / "fixtures" / "version_2" / "ExactLogging.ckpt"
    resumed = fit_with_groups(tmp_path / "second", stored if is_stored else tmp_path / "first/2.ckpt")
    assert whole == resumed == {"mean/a": 3, "mean/b": 2, "max/a": -1, "max/b": -2}


def test_a_number_without_weight_is_not_written_and_a_monitor_still_finds_it():
    fitter = recording_trainer()
    fitter.fit(scripted(lambda module, batch: module.log("x", 1.0, weight=0)), own_batches([0]))
    assert (fitter.logger.series, fitter.callback_metrics["x"].isnan()) == ({}, True)


@pytest.mark.parametrize(
    ("third", "warns"), [(torch.tensor(3), True), (torch.ones(2), True), (7, True), (1, False), (None, False)]
)
def test_a_weight_in_the_place_of_prog_bar_warns_once(third, warns):
    with our_warnings() as warnings:
        assert fitted(lambda module, batch: module.log("x", 2.0, third), [0, 0]) == {"x": [(0, 2), (1, 2)]}
    assert ["`weight=`" in message for message in warnings] == [True] * warns


def collectives_of_staggered_steps(rank, is_staggered):
    counts = []

    def train(module, batch):
        counts.append(issued())
        if batch % 3 == (rank if is_staggered else 0):
            module.log("x", float(rank))

    with collectives() as issued:
        written = fitted(train, range(7), log_every_n_steps=3)
    return written.get("x"), counts[6] - counts[5] - (counts[5] - counts[4])


@pytest.mark.parametrize(("is_staggered", "value", "cost"), [(False, 0.5, 1), (True, 1, 2)])
def test_steps_that_differ_between_ranks_cost_one_more_collective(ranks, is_staggered, value, cost):
    assert ranks(2, collectives_of_staggered_steps, is_staggered)[0] == ([(2, value), (5, value)], cost)


def test_a_group_without_weight_does_not_keep_an_earlier_validations_value():
    def evaluate(module, batch):
        module.log("by", [1.0, 2.0], weight=[1, 1 - module.current_epoch], group=["a", "b"])

    fitter = recording_trainer(max_epochs=2)
    fitter.fit(scripted(evaluate=evaluate), own_batches([0]), own_batches([0]))
    assert (fitter.callback_metrics["by/a"], fitter.callback_metrics["by/b"].isnan()) == (1, True)


class Large(Average):
    def __init__(self):
        super().__init__()
        self.add_state("table", torch.zeros(100, 100), dist_reduce_fx="sum")


@pytest.mark.parametrize(("kind", "is_logged"), [(Average, True), (Large, False)])
def test_a_metric_that_is_not_logged_on_step_is_not_copied_at_each_step(monkeypatch, kind, is_logged):
    def train(module, batch):
        module.metric.update(1.0)
        if is_logged:
            module.log("x", module.metric, on_step=False, on_epoch=True)

    metric, copies = kind(), []
    states = exact_member_of(metric).states
    monkeypatch.setattr(states, "snapshot", lambda snapshot=states.snapshot: copies.append(1) or snapshot())
    fitted(train, [0] * 30, members={"metric": metric})
    assert 1 <= len(copies) <= 5
