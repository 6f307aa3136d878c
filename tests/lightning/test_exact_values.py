"""What a logged number, tensor or metric comes to, over ranks and micro-batches."""

import math
from importlib import import_module
from random import Random

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from pytest import approx  # noqa: PT013

from ddp_metrics import ExactMetric, GroupedMean, LastValue, Maximum, MeanLoss, Total, WindowedMean
from tests.lightning.test_exact_against_stock import PACKAGES, both_packages, fitted, recording_trainer, scripted
from tests.support.trainers import our_warnings, own_batches
from tests.support.watch import read_scalars


def log_loss(module, batch):
    loss, tokens = batch
    module.log("loss", torch.tensor(loss), weight=tokens)
    module.log_dict({"perplexity": loss}, weight=torch.tensor(tokens), transform=torch.exp)


def fit_losses(rank, batches, package):
    return fitted(log_loss, batches[rank], package, accumulate_grad_batches=2)


@both_packages
@pytest.mark.parametrize(
    ("batches", "mean"),
    [([[(1.0, 100)], [(3.0, 300)]], 2.5), ([[(1.0, 300), (5.0, 10)]], 350 / 310), ([[(math.nan, 0)], [(3.0, 2)]], 3)],
    ids=["ranks", "accumulation", "weight 0"],
)
def test_a_step_value_is_weighed(ranks, package, batches, mean):
    found = ranks(len(batches), fit_losses, batches, package)[0]
    assert found == {"loss": [(0, approx(mean, rel=1e-12))], "perplexity": [(0, approx(math.exp(mean), rel=1e-12))]}


def random_batches(rank):
    random = Random(rank)
    return [(random.randint(1, 255) / 64, random.randint(1, 300)) for _ in range(7)]


def fit_to_event_file(rank, folder, package, precision):
    def train(module, batch):
        value, weight = torch.tensor(batch[0], dtype=module.weight.dtype), batch[1]
        levels = {"on_step": True, "on_epoch": True}
        module.log("mean", value, weight=weight, **levels)
        module.log("sized", value, batch_size=weight, sync_dist=True, **levels)
        module.log("weighed_sum", value, weight=weight, reduce_fx="sum", **levels)
        for name in ("sum", "max", "min"):
            module.log(name, value, reduce_fx=name, batch_size=weight, **levels)
        if rank == 1:
            module.log("aux", value, weight=weight, transform=torch.exp, **levels)
        module.ours(value, weight)
        module.log("ours", module.ours, **levels)

    logger = import_module(package).loggers.TensorBoardLogger(folder, name="", version="", default_hp_metric=False)
    fitter = recording_trainer(package, logger=logger, accumulate_grad_batches=2, max_epochs=2, precision=precision)
    fitter.fit(scripted(train, package=package, ours=MeanLoss()), own_batches(random_batches(rank)))
    return dict(fitter.callback_metrics)


def in_float64(size, part):
    values, weights = torch.tensor([random_batches(rank)[part] for rank in range(size)]).double().unbind(-1)
    products = values * weights
    found = dict.fromkeys(("mean", "sized", "ours"), products.sum() / weights.sum())
    found.update(weighed_sum=products.sum(), sum=values.sum(), max=values.max(), min=values.min())
    found.update(aux=(products[1].sum() / weights[1].sum()).exp())
    return {key: value.item() for key, value in found.items()}


@pytest.mark.parametrize(("size", "package", "precision"), [(2, PACKAGES[1], "32-true"), (3, PACKAGES[0], "bf16-true")])
def test_the_event_file_holds_a_float64_pass(ranks, tmp_path, size, package, precision):
    seen = ranks(size, fit_to_event_file, tmp_path, package, precision)
    found = read_scalars(tmp_path)
    steps = [in_float64(size, slice(start, start + 2)) for start in range(0, 7, 2)] * 2
    for key, value in in_float64(size, slice(None)).items():
        assert found[f"{key}_step"] == [(step, approx(each[key])) for step, each in enumerate(steps)], key
        assert found[f"{key}_epoch"] == [(3, approx(value)), (7, approx(value))], key
        assert seen[0][f"{key}_epoch"] == approx(value, rel=1e-12)
    assert seen == [seen[0]] * size


def fit_sparse_keys(rank):
    def train(module, batch):
        if rank == 1 and batch == 0:
            module.log("aux", 7)
        if batch == 3 + rank:
            module.log("latest", 10.0 + rank)
        if batch >= 7:
            for key in ("ab", "ba")[rank]:
                module.log(key, ord(key) + 2.0 * rank)

    return fitted(train, list(range(9)), log_every_n_steps=3)


def test_keys_that_some_ranks_lack_or_log_in_another_order(ranks):
    assert ranks(2, fit_sparse_keys)[0] == {"aux": [(2, 7)], "latest": [(5, 11)], "a": [(8, 98)], "b": [(8, 99)]}


def fit_without_weights(rank):
    def train(module, batch):
        module.log("x", 1.0 + 4 * rank)

    def on_train_epoch_end(module):
        module.log("end", 1.0 + 4 * rank)

    samples = torch.zeros(3 - 2 * rank, 5)
    batches = [samples, {"x": samples}, (samples, samples), None if rank == 2 else object()]
    return fitted(train, batches, members={"on_train_epoch_end": on_train_epoch_end})


def test_with_no_weight_a_mean_is_weighed_by_the_batch_size_or_else_by_1(ranks):
    assert ranks(2, fit_without_weights)[0] == {"x": [(0, 2), (1, 2), (2, 2), (3, 3)], "end": [(3, 3)]}


def test_a_value_and_a_weight_with_several_elements():
    def train(module, batch):
        module.log("x", torch.tensor([1.0, 5.0, 9.0]), weight=torch.tensor([3, 1, 0]))

    assert fitted(train, [0]) == {"x": [(0, 2)]}


def test_a_tensor_that_is_changed_in_place_keeps_its_logged_value():
    def train(module, batch):
        value, weight = torch.tensor(batch[0]), torch.tensor(batch[1])
        module.log("x", value, weight=weight, on_epoch=True)
        value.fill_(99)
        weight.fill_(99)

    assert fitted(train, [(1.0, 3), (5.0, 1)], log_every_n_steps=2) == {"x_step": [(1, 5)], "x_epoch": [(1, 2)]}


def fit_with_own_axis(rank):
    return fitted(lambda module, batch: module.log_dict({"x": 1.0, "step": batch}), [10, 30], accumulate_grad_batches=2)


def test_the_key_step_keeps_its_latest_value(ranks):
    assert ranks(2, fit_with_own_axis)[0] == {"x": [(30, 1)]}


def fit_in_subgroups(rank):
    group = [dist.new_group([0, 1]), dist.new_group([2])][rank // 2]

    def train(module, batch):
        module.log("near", 3.0**rank, sync_dist_group=group, on_epoch=True, batch_size=1)
        module.log("all", 3.0**rank, reduce_fx="sum")

    fitter = recording_trainer()
    fitter.fit(scripted(train), own_batches([0, 0]))
    return [fitter.callback_metrics[key] for key in ("near_step", "near_epoch", "all")]


def test_sync_dist_group_is_honoured(ranks):
    assert ranks(3, fit_in_subgroups) == [[2, 2, 13], [2, 2, 13], [9, 9, 13]]


def fit_passing_through(rank):
    def train(module, batch):
        module.log("graph", module.weight + 1 + rank, enable_graph=True)
        if rank == 0:
            module.log("alone", 0.1, rank_zero_only=True)

    return fitted(train, [0])


def test_rank_zero_only_and_enable_graph_go_to_lightning_untouched(ranks):
    assert ranks(2, fit_passing_through)[0] == {"graph": [(0, 1)], "alone": [(0, torch.tensor(0.1).item())]}


def fit_our_metrics(rank):
    metrics = {"total": Total(), "last": LastValue(), "window": WindowedMean(3), "top": Maximum()}
    grouped = {"named": GroupedMean(["code", "web"]), "vector": GroupedMean(2)}

    def train(module, batch):
        for name, metric in {**metrics, **grouped}.items():
            metric.update(batch + 2.0 * rank, **{"group": rank} if name in grouped else {})
            module.log(name, metric)

    return fitted(train, [7, 5, 3, 1], members={**metrics, **grouped}, accumulate_grad_batches=2)


def test_our_metrics_on_step(ranks):
    expected = {"total": (28, 40), "last": (6, 2), "window": (7, 4), "top": (9, 5)}
    expected.update({"named/code": (6, 2), "named/web": (8, 4), "vector/0": (6, 2), "vector/1": (8, 4)})
    assert ranks(2, fit_our_metrics)[0] == {key: list(enumerate(values)) for key, values in expected.items()}


def fit_with_gaps(rank):
    def train(module, batch):
        if batch:
            module.loss.update(batch)
            module.log_dict({"metric": module.loss, "number": float(batch)})

    return fitted(train, [[1, 5, 0, 0, 2], [3, 0, 9, 0, 4]][rank], members={"loss": MeanLoss()})


def test_a_rank_that_sits_a_step_out_adds_nothing_to_it(ranks):
    assert ranks(2, fit_with_gaps)[0] == {name: [(0, 2), (1, 5), (2, 9), (4, 3)] for name in ("metric", "number")}


def fit_one_metric(rank, kind, options, members):
    def train(module, batch):
        module.metric(batch + 2.0 * rank)
        module.log("x", module.metric, on_step=True, on_epoch=True)

    with our_warnings() as warnings:
        return fitted(train, [1, 5], members={"metric": kind(**options), **members}), len(warnings)


@pytest.mark.parametrize(
    ("kind", "options", "members", "steps", "warnings"),
    [
        (MeanLoss, {}, {}, (2, 6), 0),
        (torchmetrics.MeanMetric, {}, {}, (2, 6), 0),
        (torchmetrics.MeanMetric, {"dist_sync_on_step": True}, {}, (2, 6), 0),
        (MeanLoss, {}, {"mixins": ()}, (1, 5), 1),
    ],
    ids=["ours", "stock", "stock, synced on step", "ours, without the mixin"],
)
def test_a_metric_is_global_on_epoch_and_warns_once_if_not_on_step(ranks, kind, options, members, steps, warnings):
    expected = {"x_step": list(enumerate(steps)), "x_epoch": [(1, 4)]}
    assert ranks(2, fit_one_metric, kind, options, members)[0] == (expected, warnings)


def fit_manually(rank):
    batches = [(1.0 + 4 * rank, 3 - 2 * rank), (3.0, 1)]
    return fitted(log_loss, batches, members={"automatic_optimization": False})["loss"]


def test_under_manual_optimization_a_step_is_a_batch(ranks):
    assert ranks(2, fit_manually)[0] == [(0, 2), (1, 3)]


def fit_with_two_loaders(rank):
    def log(module, batch):
        module.log("x", batch + 2.0 * rank, on_step=False, on_epoch=True, batch_size=1)

    fitter = recording_trainer(val_check_interval=1)
    fitter.fit(scripted(log, log), own_batches([0, 2]), [own_batches([10, 12]), own_batches([20])])
    return fitter.logger.writes


def test_stages_and_loaders_are_kept_apart_and_a_loop_ends_in_one_write(ranks):
    validated = {"x/dataloader_idx_0": 12, "x/dataloader_idx_1": 21, "epoch": 0}
    assert ranks(2, fit_with_two_loaders)[0] == [(0, validated), (1, validated), (1, {"x": 2, "epoch": 0})]


class Average(ExactMetric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("number", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, value):
        self.total += value
        self.number += 1

    def compute(self):
        return self.total / self.number


def follow_a_plan(rank, kind, plans, accumulate):
    """A batch is a list of what to do: "log", or a value to update with."""

    def train(module, batch):
        for each in plans[rank][batch]:
            module.log("x", module.metric) if each == "log" else module.metric.update(each)

    return fitted(train, range(len(plans[0])), members={"metric": kind()}, accumulate_grad_batches=accumulate)["x"]


@pytest.mark.parametrize("kind", [MeanLoss, Average])
@pytest.mark.parametrize(
    ("plan", "accumulate", "expected"),
    [
        ([[1.0, 3.0, "log"], [5.0, 9.0, "log", "log"]], 1, [(0, 2), (1, 7)]),
        ([[0.0], [1.0, "log"], [2.0], [3.0, "log"]], 2, [(0, 0.5), (1, 2.5)]),
        ([[9.0, "log"], ["log"], ["log"], [1.0, "log"]], 2, [(0, 9), (1, 1)]),
        ([["log", 1.0], [2.0, "log", 4.0]], 1, [(0, 1), (1, 3)]),
        ([[1.0, "log"], ["log"], [7.0], [3.0, "log"]], 1, [(0, 1), (3, 3)]),
        ([[9.0], [1.0, 3.0, "log"], [5.0, 7.0, "log"]], 1, [(1, 2), (2, 6)]),
    ],
    ids=["chunks", "logged last", "idle micro-batches", "logged first", "idle steps", "first wanted after its updates"],
)
def test_a_metric_on_step_holds_all_updates_of_that_step_and_no_other(kind, plan, accumulate, expected):
    assert follow_a_plan(0, kind, [plan], accumulate) == expected


def test_an_idle_rank_adds_nothing_to_a_step(ranks):
    plans = [[[1.0, "log"]] * 3, [[100.0, "log"], ["log"], ["log"]]]
    assert ranks(2, follow_a_plan, MeanLoss, plans, 1)[0] == [(0, 50.5), (1, 1), (2, 1)]


def log_from_an_epoch_hook(rank):
    hook = {"on_validation_epoch_end": lambda module: module.log("rank", float(rank))}
    module = scripted(evaluate=lambda module, batch: module.log("x", 0.0), **hook)
    return recording_trainer().validate(module, own_batches([torch.zeros(1 + 2 * rank)]), verbose=False)[0]["rank"]


def test_an_epoch_hook_is_not_weighed_by_the_last_batch(ranks):
    assert ranks(2, log_from_an_epoch_hook) == [0.5, 0.5]


def test_a_metric_that_is_replaced_is_followed():
    def evaluate(module, batch):
        module.metric.update(float(module.current_epoch))
        module.log("x", module.metric)

    fitter = recording_trainer(max_epochs=4)
    hook = {"on_validation_epoch_start": lambda module: setattr(module, "metric", MeanLoss())}
    fitter.fit(scripted(evaluate=evaluate, **hook), own_batches([0]), own_batches([0]))
    assert [value for _, value in fitter.logger.series["x"]] == [0, 1, 2, 3]


def show_on_one_rank(rank):
    return fitted(lambda module, batch: module.log("x", 2.0 * rank, prog_bar=rank == 0, logger=rank == 0), [0])


def test_the_ranks_may_differ_in_where_they_show_a_value(ranks):
    assert ranks(2, show_on_one_rank)[0] == {"x": [(0, 1)]}


def validate_with_empty_loaders(rank, batches):
    module = scripted(evaluate=lambda module, batch: module.log("x", batch, batch_size=1))
    fitter = recording_trainer()
    # Iterators, since Lightning drops a loader whose length is known to be 0.
    found = fitter.validate(module, [iter(each) for each in batches[rank]], verbose=False)
    return found, fitter.logger.series


@pytest.mark.parametrize("empty", [(0,), (1,), (2,), (0, 1, 2)])
def test_a_rank_with_no_batch_in_some_loaders(ranks, empty):
    batches = [[[] if index in empty else [index + 2.0] for index in range(3)], [[0.0], [1.0], [2.0]]]
    expected = {f"x/dataloader_idx_{index}": index + (index not in empty) for index in range(3)}
    (first, written), (second, _) = ranks(2, validate_with_empty_loaders, batches)
    assert first == second == [{key: value} for key, value in expected.items()]
    assert written == {key: [(0, value)] for key, value in expected.items()}


def validate_on_step(rank):
    group = [dist.new_group([0, 1]), dist.new_group([2])][rank // 2]

    def evaluate(module, batch):
        module.near.update(3.0**rank)
        levels = {"on_step": True, "on_epoch": False}
        module.log("near", module.near, **levels)
        for reduction in ("max", "min"):
            module.log(reduction, math.nan if rank == batch else 1.0, reduce_fx=reduction, batch_size=1, **levels)

    fitter = recording_trainer()
    fitter.validate(
        scripted(evaluate=evaluate, near=MeanLoss(process_group=group)), own_batches(range(4)), verbose=False
    )
    return {key: [value for _, value in points] for key, points in fitter.logger.series.items()}


def test_the_steps_of_an_evaluation_keep_to_a_metrics_group_and_show_a_nan_of_any_rank(ranks):
    extremes = approx([math.nan] * 3 + [1], nan_ok=True)
    assert ranks(3, validate_on_step)[0] == {"near": [2] * 4, "max": extremes, "min": extremes}


@pytest.mark.parametrize("kind", [MeanLoss, Average])
def test_loaded_data_is_no_part_of_a_step(kind):
    (earlier := kind()).update(100.0)

    def train(module, batch):
        # A new metric, so that the mixin first hears of it after its updates.
        module.metric = kind()
        module.metric.load_global_state_dict(earlier.global_state_dict())
        for value in (1.0, 3.0):
            module.metric.update(value)
        module.log("x", module.metric, on_epoch=True)

    assert fitted(train, [0]) == {"x_epoch": [(0, approx(104 / 3))]}
