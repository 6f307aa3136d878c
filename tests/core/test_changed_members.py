"""With `strict=False`, a run resumes although its metrics have changed."""

from math import nan

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics import SumMetric

import ddp_metrics as dm
from ddp_metrics import GroupedMean, MetricCollection, Total
from ddp_metrics.lightning import MetricCheckpoint
from tests.core.routes import loaded, saved
from tests.support.specimens import floats
from tests.support.trainers import Idle, our_warnings, own_batches, trainer


def collection(value, **members):
    metrics = MetricCollection({"ours": Total(), "stock": SumMetric(), **members})
    metrics.update(value)
    return metrics


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (dict, lambda: {"changed": Total()}),
        (dict, lambda: {"changed": SumMetric()}),
        (lambda: {"changed": dm.MeanLoss()}, lambda: {"changed": Total()}),
        (lambda: {"changed": Total()}, lambda: {"changed": SumMetric()}),
        (lambda: {"changed": dm.WindowedMean(2)}, lambda: {"changed": dm.WindowedMean(3)}),
    ],
    ids=["one more", "a stock one more", "another class", "a stock class", "another shape"],
)
def test_members_that_match_are_restored_and_the_rest_start_empty(before, after):
    checkpoint, metrics = saved(collection(5.0, **before())), collection(100.0, **after())
    with pytest.raises(ValueError, match="changed"):
        loaded(metrics, checkpoint)
    with our_warnings() as warnings:
        loaded(metrics, checkpoint, strict=False)
    assert ["changed" in each for each in warnings] == [True]
    metrics.update(1.0)
    assert floats(metrics.compute()) == {"ours": 6, "stock": 6, "changed": 1}


def test_a_member_fewer():
    metrics = loaded(collection(100.0), saved(collection(5.0, gone=Total())), strict=False)
    assert floats(metrics.compute()) == {"ours": 5, "stock": 5}


def test_no_warning_if_all_match():
    with our_warnings() as warnings:
        metrics = loaded(collection(100.0), saved(collection(5.0)), strict=False)
    assert (floats(metrics.compute()), warnings) == ({"ours": 5, "stock": 5}, [])


def by_domain(names):
    metric = GroupedMean(names)
    metric.update(torch.arange(1.0, len(names) + 1), group=torch.arange(len(names)))
    return metric


@pytest.mark.parametrize(
    "expected", [{"code": 1, "maths": nan, "web": 2}, {"web": 2, "code": 1}, {"web": 2}, {"maths": nan}], ids=" ".join
)
def test_groups_are_restored_by_name(expected):
    checkpoint, metric = saved(by_domain(["code", "web"])), by_domain(list(expected))
    with pytest.raises(ValueError, match="groups"):
        loaded(metric, checkpoint)
    with our_warnings() as warnings:
        loaded(metric, checkpoint, strict=False)
    assert floats(metric.compute()) == pytest.approx(expected, nan_ok=True)
    if "maths" in expected:
        assert ["maths" in each for each in warnings] == [True]


def resume_with_more(rank, checkpoint):
    members = {"domain": GroupedMean(["maths", "web"]), "extra": Total(), "ours": Total(), "stock": SumMetric()}
    with our_warnings() as warnings:
        metrics = loaded(MetricCollection(members), checkpoint, strict=False)
    metrics.update(1.0, group="web")
    return metrics.compute(), [("extra" in each, "maths" in each) for each in warnings]


def test_over_ranks_the_rest_counts_once_and_one_warning_names_all(ranks):
    metrics = MetricCollection({"domain": GroupedMean(["web"]), "ours": Total(), "stock": SumMetric()})
    metrics.update(5.0, group="web")
    results = ranks(3, resume_with_more, saved(metrics))
    expected = pytest.approx({"domain/maths": nan, "domain/web": 2, "extra": 3, "ours": 8, "stock": 8}, nan_ok=True)
    assert [values for values, _ in results] == [expected] * 3
    assert results[0][1] == [(True, True)]


DAMAGES = {
    "a newer collection": lambda state: state.update(version=99),
    "a newer member": lambda state: state["members"]["ours"].update(version=99),
    "a newer stock member": lambda state: state["members"]["stock"].update(version=99),
    "no members": lambda state: state.update(members=None),
    "a member that is no dict": lambda state: state["members"].update(ours=3),
    "a missing state": lambda state: state["members"]["ours"]["states"].pop("sum"),
    "a state of another length": lambda state: state["members"]["ours"]["states"].update(sum=torch.ones(5).double()),
    "a stock state that is no tensor": lambda state: state["members"]["stock"]["states"].update(sum_value="5"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_newer_or_damaged_state_is_still_refused(damage):
    state, metrics = collection(5.0).global_state_dict(), collection(100.0, extra=Total())
    DAMAGES[damage](state)
    with pytest.raises(ValueError, match=r"version|member|Member"):
        metrics.load_global_state_dict(state, strict=False)
    assert floats(metrics.compute()) == {"ours": 100, "stock": 100, "extra": 100}


class Tracking(Idle):
    def __init__(self, value, domains, **members):
        super().__init__()
        self.value, self.metrics = (
            value,
            MetricCollection({"tokens": Total(), "domain": GroupedMean(domains), **members}),
        )

    def observe(self, batch):
        self.metrics.update(self.value, group="web")


def fit_two_steps(rank, folder):
    callbacks = [MetricCheckpoint(), ModelCheckpoint(folder, "two", every_n_train_steps=2)]
    module = Tracking(1.0, ["web"], swapped=dm.MeanLoss())
    trainer(callbacks=callbacks, enable_checkpointing=True, max_steps=2).fit(module, own_batches([0] * 3))


def test_a_changed_module_keeps_its_resume(ranks, tmp_path):
    ranks(2, fit_two_steps, tmp_path)
    module = Tracking(6.0, ["maths", "web"], extra=Total(), swapped=Total())
    with our_warnings() as warnings:
        trainer(callbacks=[MetricCheckpoint()]).fit(module, own_batches([0] * 3), ckpt_path=tmp_path / "two.ckpt")
    expected = {"tokens": 10, "domain/web": 2, "domain/maths": nan, "extra": 6, "swapped": 6}
    assert floats(module.metrics.compute()) == pytest.approx(expected, nan_ok=True)
    assert [name for name in ("extra", "maths", "swapped") if name not in " ".join(warnings)] == []
