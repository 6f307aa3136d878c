"""Modules that run without the mixin, and what they get with it."""

import pickle
from copy import deepcopy
from functools import partial, wraps
from importlib import import_module
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.fabric import Fabric
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryF1Score
from torchmetrics.retrieval import RetrievalMRR

from ddp_metrics import EvalSampler, MeanLoss, MetricCollection, SyncError
from ddp_metrics.lightning import ExactLogging, StepReport
from tests.lightning.test_exact_against_stock import both_packages, fitted, recorder, recording_trainer, scripted
from tests.support.programs import python
from tests.support.trainers import our_warnings, own_batches
from tests.support.watch import collectives

tensor = torch.tensor


def validated(evaluate, loader, **members):
    with our_warnings() as warnings:
        found = recording_trainer().validate(scripted(evaluate=evaluate, **members), loader, verbose=False)
    return found[0] if found else {}, warnings


def naming(word, warnings):
    return [word in message for message in warnings]


# Stock metrics.


def add_query(metric, batch):
    """The hit is in place 2 for the queries 0 and 1, and in place 3 for the query 2."""
    for query in batch.tolist():
        metric.update(tensor([0.9, 0.5, 0.1]), tensor([False, query < 2, query == 2]), torch.full((3,), query))


HOLDERS = {
    "attribute": (lambda metric: metric, lambda held: held),
    "list": (lambda metric: [metric], lambda held: held[0]),
    "nested dict": (lambda metric: {"val": {"mrr": metric}}, lambda held: held["val"]["mrr"]),
    "helper": (lambda metric: SimpleNamespace(mrr=metric), lambda held: held.mrr),
    "our collection": (lambda metric: MetricCollection({"mrr": metric}), lambda held: held["mrr"]),
}


def reciprocal_rank(rank, holder, batch_size):
    (hold, find), found = HOLDERS[holder], []
    module = scripted(
        evaluate=lambda module, batch: add_query(find(module.held), batch),
        on_validation_epoch_end=lambda module: found.append(find(module.held).compute()),
    )
    module.held, sync = hold(RetrievalMRR(compute_with_cache=False)), torchmetrics.Metric.sync
    recording_trainer().validate(module, DataLoader(range(3), batch_size), verbose=False)
    metric = find(module.held)
    assert torchmetrics.Metric.sync is sync
    assert len(pickle.loads(pickle.dumps(metric)).preds) == len(deepcopy(metric).preds) == 2 - rank
    return [*found, metric.compute()]


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("batch_size", [1, 2])
def test_lists_of_unequal_length_in_the_hook_and_after_the_run(ranks, holder, batch_size):
    assert ranks(2, reciprocal_rank, holder, batch_size) == [pytest.approx([4 / 9] * 2)] * 2


def build_in_the_hook(rank):
    batches = []

    def score(module):
        add_query(metric := RetrievalMRR(), torch.cat(batches))
        module.log("mrr", metric.compute())

    return validated(
        lambda module, batch: batches.append(batch), DataLoader(range(3), 2), on_validation_epoch_end=score
    )


def test_a_metric_that_is_built_in_the_hook(ranks):
    assert ranks(2, build_in_the_hook) == [({"mrr": pytest.approx(4 / 9)}, [])] * 2


def compute_without_resetting(rank):
    found = []

    def evaluate(module, batch):
        if rank == 0 or module.current_epoch == 0:
            module.total.update(1.0)

    hook = {"on_validation_epoch_end": lambda module: found.append(module.total.compute())}
    module = scripted(evaluate=evaluate, total=torchmetrics.SumMetric(), **hook)
    recording_trainer(max_epochs=2).fit(module, own_batches([0]), own_batches([0]))
    # A result that all ranks have is still cached, so that one of them may read it.
    return found + [module.total.compute() for _ in range(rank)]


def test_a_rank_with_no_new_update_joins_the_next_compute(ranks):
    assert ranks(2, compute_without_resetting) == [[2, 3], [2, 3, 3]]


def compute_at_each_step(rank):
    def evaluate(module, batch):
        module.mean.update(batch)
        module.mean.compute()

    hook = {"on_validation_epoch_end": lambda module: module.log("mean", module.mean.compute())}
    return validated(evaluate, DataLoader([9.0, 0.0, 0.0]), mean=torchmetrics.MeanMetric(), **hook)


def test_a_result_with_the_repeat_in_it_is_not_kept(ranks):
    assert ranks(2, compute_at_each_step) == [({"mean": 3}, [])] * 2


def make_a_metric_for_each_kind(rank):
    means = {}

    def evaluate(module, batch):
        module.means.setdefault(batch.item(), torchmetrics.SumMetric(sync_on_compute=False)).update(1.0)

    validated(
        evaluate, DataLoader([9.0, 0.0, 0.0]), means=None, on_validation_start=lambda m: setattr(m, "means", means)
    )
    return {kind: metric.sum_value for kind, metric in means.items()}


def test_a_metric_that_is_built_for_a_repeat_stays_empty(ranks):
    assert ranks(2, make_a_metric_for_each_kind)[1] == {0: 1, 9: 0}


def accuracy_on_step(rank, kind, accumulation):
    def train(module, batch):
        module.score(*batch)
        module.log("score", module.score)

    right, wrong = (tensor([0.9]), tensor([1])), (tensor([0.1, 0.2, 0.3]), tensor([1, 1, 1]))
    batches = [[right, right], [wrong, right]][rank]
    with our_warnings() as warnings:
        series = fitted(train, batches, members={"score": kind()}, accumulate_grad_batches=accumulation)
    return [value for _, value in series.get("score", [])], naming("rank 0's", warnings)


@pytest.mark.parametrize(("accumulation", "expected"), [(1, [0.25, 1]), (2, [0.5])])
def test_a_stock_metric_on_step_covers_all_ranks_and_micro_batches(ranks, accumulation, expected):
    assert ranks(2, accuracy_on_step, BinaryAccuracy, accumulation)[0] == (expected, [])


def test_one_with_lists_stays_rank_0s_with_a_warning(ranks):
    assert ranks(2, accuracy_on_step, BinaryAUROC, 1)[0][1] == [True]


def loss_from_a_metric(rank):
    module = scripted(error=torchmetrics.MeanSquaredError(dist_sync_on_step=True))
    type(module).training_step = lambda self, batch: self.error(self.weight[None], batch)
    recording_trainer().fit(module, own_batches([tensor([1.0 + 2 * rank])]))
    return module.weight


def test_a_call_that_syncs_keeps_its_gradient(ranks):
    # Each rank's gradient is its share of the global mean, -1 and -3, and DDP averages them.
    assert ranks(2, loss_from_a_metric) == [pytest.approx(0.2)] * 2


class Scorer(pl.Callback):
    def __init__(self, is_held):
        self.mean, self.is_held = torchmetrics.MeanMetric(), is_held
        self.find = (lambda: self.mean) if is_held else partial(lambda mean: mean, vars(self).pop("mean"))

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.find().update(batch)
        module.log("mean", self.find(), metric_attribute="mean")


def log_a_callbacks_metric(rank, is_held):
    module = scripted(evaluate=lambda module, batch: None)
    return recording_trainer(callbacks=[Scorer(is_held)]).validate(
        module, DataLoader([9.0, 0.0, 0.0], 2), verbose=False
    )


@pytest.mark.parametrize("is_held", [True, False])
def test_a_metric_that_is_logged_with_metric_attribute(ranks, is_held):
    assert ranks(2, log_a_callbacks_metric, is_held) == [[{"mean": 3}]] * 2


# Gathers and errors after the cut.


def gather_predictions(rank, form):
    kept, found = [], []
    shape = {"tensor": torch.cat, "batches": list, "numbers": lambda kept: torch.cat(kept).tolist()}[form]
    hook = {"on_validation_epoch_end": lambda module: found.append(module.all_gather({"ids": shape(kept)})["ids"])}
    _, warnings = validated(lambda module, batch: kept.append(batch), DataLoader(range(3), 2), **hook)
    return found[0], naming("gather_samples", warnings)


@pytest.mark.parametrize(
    ("form", "expected"), [("tensor", [[0, 2], [1, 1]]), ("batches", [[[0, 2], [1, 1]]]), ("numbers", [[0, 1], [2, 1]])]
)
def test_all_gather_gets_the_shapes_that_it_gets_without_the_mixin(ranks, form, expected):
    assert ranks(2, gather_predictions, form) == [(expected, [True]), (expected, [])]


GATHERS = {
    "two rows short": lambda module, batch: module.all_gather(batch.repeat(2)),
    "all_gather": lambda module, batch: dist.all_gather([batch.clone(), batch.clone()], batch),
    "into a tensor": lambda module, batch: dist.all_gather_into_tensor(batch.repeat(2), batch),
    "gather": lambda module, batch: dist.gather(batch, None if dist.get_rank() else [batch.clone(), batch.clone()]),
    "with gradients": lambda module, batch: import_module("torch.distributed.nn").all_gather(batch.float()),
}


def gather_unequal_tensors(rank, name):
    methods = dict(vars(dist.ProcessGroup))
    with pytest.raises(SyncError, match="drop_repeats"):
        validated(GATHERS[name], DataLoader(range(3), 2))
    validated(GATHERS[name], DataLoader(range(3), 2), drop_repeats=False)
    return dict(vars(dist.ProcessGroup)) == methods


@pytest.mark.parametrize("name", GATHERS)
def test_any_other_unequal_gather_raises_on_every_rank_and_names_the_cure(ranks, name):
    assert ranks(2, gather_unequal_tensors, name) == [True, True]


def gather_with_care(rank):
    found = []

    def evaluate(module, batch):
        dist.all_gather_object(objects := [None, None], batch.tolist())
        found.append((objects, torchmetrics.utilities.distributed.gather_all_tensors(batch)))

    return validated(evaluate, DataLoader(range(3), 2))[1], found


def test_gathers_that_allow_for_unequal_sizes_just_work(ranks):
    assert ranks(2, gather_with_care) == [([], [([[0, 2], [1]], [[0, 2], [1]])])] * 2


def fail(rank, error, at):
    def evaluate(module, batch):
        if batch[0] // 4 == at:
            raise error

    with pytest.raises(type(error)) as caught:
        validated(evaluate, DataLoader(range(7), 2))
    return f"{caught.value} {getattr(caught.value, '__notes__', '')}".count("drop_repeats")


@pytest.mark.parametrize(
    ("error", "at", "count"), [(ValueError("two samples"), 1, 1), (KeyError("a"), 1, 1), (ValueError("early"), 0, 0)]
)
def test_only_an_error_from_the_cut_on_says_so(ranks, error, at, count):
    assert ranks(2, fail, error, at) == [count, count]


def mean_of_mixed_loaders(rank, mode, other):
    loaders = CombinedLoader({"a": DataLoader([9.0, 0.0, 0.0]), "b": DataLoader(other)}, mode)
    found, warnings = validated(lambda module, batch: module.log("mean", batch["a"].mean()), loaders)
    return found["mean"], naming("repeats 1 of its samples", warnings)


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
def test_loaders_that_are_combined(ranks, mode):
    assert ranks(2, mean_of_mixed_loaders, mode, [9.0, 0.0, 0.0])[0] == (3, [])
    assert ranks(2, mean_of_mixed_loaders, mode, [1.0] * 4)[0] == (4.5, [True])


def mean_from_an_iterator(rank, batches_a_step):
    def validation_step(self, dataloader_iter):
        for _ in range(batches_a_step):
            self.log("mean", next(dataloader_iter)[0].mean(), batch_size=1)

    found, warnings = validated(None, DataLoader([9.0, 0.0, 0.0]), validation_step=validation_step)
    return found["mean"], naming("EvalSampler", warnings)


@pytest.mark.parametrize(("batches_a_step", "expected"), [(1, (3, [])), (2, (4.5, [True]))])
def test_a_step_that_takes_dataloader_iter(ranks, batches_a_step, expected):
    assert ranks(2, mean_from_an_iterator, batches_a_step)[1] == expected


# Reading values.


def read_at_once(rank):
    seen = []

    def train(module, batch):
        module.log("loss", 10.0 * batch + rank, transform=torch.neg)
        module.mean(1.0 + rank)
        module.log("metric", module.mean)
        if batch >= 1:
            module.log("late", [float(rank)], group=["a"])

    def read(module, *_):
        with collectives() as issued:
            seen.append(dict(module.trainer.callback_metrics))
        assert issued() == 0

    fitted(train, range(4), members={"on_train_batch_end": read, "mean": MeanLoss()}, log_every_n_steps=3)
    return seen


def test_a_key_holds_this_ranks_value_until_its_first_reduction(ranks):
    assert ranks(2, read_at_once)[1] == [
        {"loss": -1, "metric": 2},
        *[{"loss": -0.5, "metric": 1.5, "late/a": 1}] * 2,
        {"loss": -20.5, "metric": 1.5, "late/a": 0.5},
    ]


class Logs(pl.Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.log("count", trainer.current_epoch + trainer.global_rank * 2.0, weight=1)

    on_train_epoch_end = on_validation_epoch_end


class Reads(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_validation_epoch_end(self, trainer, module):
        self.seen.append(trainer.callback_metrics["count"].item())

    on_train_epoch_end = on_validation_epoch_end


def read_a_callbacks_value(rank):
    by_module, reader = [], Reads()
    hook = {"on_validation_epoch_end": lambda module: by_module.append(module.trainer.callback_metrics["count"])}
    callbacks = [Logs(), *[reader] * (rank == 0)]
    fitter = recording_trainer(max_epochs=3, callbacks=callbacks)
    fitter.fit(scripted(evaluate=lambda module, batch: None, **hook), own_batches([0]), own_batches([0]))
    return by_module, reader.seen, fitter.callbacks == callbacks


def test_what_an_epoch_hook_logs_is_reduced_for_every_later_hook(ranks):
    assert ranks(2, read_a_callbacks_value) == [([1, 2, 3], [1, 1, 2, 2, 3, 3], True), ([1, 2, 3], [], True)]


def stop(rank, stopping, min_epochs):
    def train(module, batch):
        module.log("loss", batch + float(rank))
        module.trainer.should_stop |= rank in stopping and batch == 1

    return fitted(train, range(5), min_epochs=min_epochs, log_every_n_steps=4)


def test_one_rank_that_wants_to_stop_early_does_not_hang_the_others(ranks):
    assert ranks(2, stop, [0], 1)[0] == {"loss": [(3, 3.5), (4, 4.5)]}


def test_the_step_at_which_all_stop_is_written(ranks):
    assert ranks(2, stop, [0, 1], 0)[0] == {"loss": [(1, 1.5)]}


# Numbers that cannot be made right.


def log_a_returned_value(rank, is_in_a_collection):
    def evaluate(module, batch):
        returned = module.f1(batch, batch.long())
        module.log_dict(returned if is_in_a_collection else {"f1": returned})
        module.log("plain", batch.mean())

    f1 = torchmetrics.MetricCollection({"f1": BinaryF1Score()}) if is_in_a_collection else BinaryF1Score()
    return naming("'f1' is what a call of the metric", validated(evaluate, DataLoader([1.0] * 8, 2), f1=f1)[1])


@pytest.mark.parametrize("is_in_a_collection", [False, True])
def test_a_metrics_returned_value_warns_once(ranks, is_in_a_collection):
    assert ranks(2, log_a_returned_value, is_in_a_collection) == [[True], []]
    assert ranks(1, log_a_returned_value, is_in_a_collection) == [[]]


def log_own_means(rank):
    def log(module):
        # Rank 0's equals the mean over all.
        module.log("own", [1.0, 0.0, 2.0][rank], sync_dist=True)
        module.log("same", 0.1)
        module.log("weighed", float(rank), weight=2)
        module.log("most", float(rank), reduce_fx="max")

    with our_warnings() as warnings:
        fitted(None, [0], members={"on_train_epoch_end": log}, max_epochs=2)
    return ["'own'" in message and "gather_samples" in message for message in warnings]


def test_a_mean_from_an_epoch_hook_that_differs_between_ranks_warns_once(ranks):
    assert ranks(3, log_own_means) == [[True], [], []]


def mean_of_images(rank, batch_size, collate):
    images = [torch.full((3, 2, 2), mean) for mean in (0.0, 0.0, 0.0, 0.0, 5.0)]

    def evaluate(module, batch):
        module.log("guessed", torch.stack(list(batch)).mean())
        module.log("given", torch.stack(list(batch)).mean(), batch_size=len(batch))

    found, warnings = validated(evaluate, DataLoader(images, batch_size, collate_fn=collate))
    return found["given"], naming("'guessed' is weighed by a batch size of 3", warnings)


@pytest.mark.parametrize(
    ("batch_size", "collate", "warnings"), [(2, list, [[True], []]), (3, list, [[], [True]]), (2, None, [[], []])]
)
def test_a_batch_size_that_lightning_guessed_wrongly_is_named(ranks, batch_size, collate, warnings):
    assert ranks(2, mean_of_images, batch_size, collate) == [(pytest.approx(1), found) for found in warnings]


def log_under_fabric(rank):
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", loggers=(logger := recorder()))
    fabric.launch()
    module = fabric.setup(scripted())
    with our_warnings() as warnings:
        module.log("loss", tensor(1.0 + rank), weight=3)
        module.log("by", [1.0, 3.0, 4.0], weight=[1, 1, 0], group=["a"] * 3, transform=torch.neg)
        module.log_dict({"plain": 5.0})
    return {key: float(value) for key, ((_, value),) in logger.series.items()}, naming("Reporter", warnings)


def test_under_fabric_no_key_is_dropped(ranks):
    assert ranks(2, log_under_fabric) == [
        ({"loss": 1 + rank, "by/a": -2, "plain": 5}, [True][rank:]) for rank in (0, 1)
    ]


# Other tools.


def counting(method, calls, *, copies_signature=False):
    def wrapper(*args, **kwargs):
        calls.append(1)
        return method(*args, **kwargs)

    return wraps(method)(wrapper) if copies_signature else wrapper


@both_packages
@pytest.mark.parametrize("copies_signature", [False, True])
def test_a_patch_on_lightnings_log_sees_every_call(monkeypatch, package, copies_signature):
    def train(module, batch):
        module.log("weighed", [1.0, 5.0], weight=[3, 1])
        module.log("exact", 2.0**40 + 1)

    kind, calls = import_module(package).LightningModule, []
    monkeypatch.setattr(kind, "log", counting(kind.log, calls, copies_signature=copies_signature))
    series = fitted(train, [0, 0], package, members={"m": MeanLoss()}, callbacks=[StepReport("m", 9)])
    assert (series, len(calls)) == ({"weighed": [(0, 2), (1, 2)], "exact": [(0, 2**40 + 1), (1, 2**40 + 1)]}, 4)


def test_a_log_of_a_base_class_still_applies():
    class Prefixing:
        def log(self, name, value, **options):
            if name != "hidden":
                super().log(f"train/{name}", value, sync_dist=True, **options)

    def train(module, batch):
        module.log_dict({"loss": batch, "hidden": 1.0}, weight=batch, on_step=False, on_epoch=True)

    assert fitted(train, [1.0, 3.0], members={"mixins": (ExactLogging, Prefixing)}) == {"train/loss": [(1, 2.5)]}


def validate_with_patches(rank, is_before):
    runner, calls = recording_trainer(), {name: [] for name in ("step", "connector", "class")}

    def patch(*_):
        loop, connector = runner.validate_loop, runner._logger_connector
        loop._evaluation_step = counting(loop._evaluation_step, calls["step"])
        connector.update_eval_epoch_metrics = counting(connector.update_eval_epoch_metrics, calls["connector"])
        patches.setattr(type(loop), "on_run_end", counting(type(loop).on_run_end, calls["class"]))

    with pytest.MonkeyPatch.context() as patches:
        hooks = {"setup": lambda module, stage: patch()} if not is_before else patch() or {}
        module = scripted(evaluate=lambda module, batch: module.log("mean", batch.mean()), **hooks)
        found = runner.validate(module, DataLoader([9.0, 0.0, 0.0]), verbose=False)
    return found, {name: len(seen) for name, seen in calls.items()}


@pytest.mark.parametrize("is_before", [True, False])
def test_patches_on_the_loops_run_and_so_do_we(ranks, is_before):
    assert ranks(2, validate_with_patches, is_before)[0] == ([{"mean": 3}], {"step": 2, "connector": 2, "class": 1})


def test_a_callback_does_not_need_the_mixins_internals(monkeypatch):
    monkeypatch.setattr(pl.LightningModule, "log", lambda self, changed: None)
    members = {"m": MeanLoss(name="m"), "mixins": ()}
    series = fitted(lambda module, batch: module.m.update(2.0), [0], members=members, callbacks=[StepReport("m", 1)])
    assert series == {"m": [(1, 2)]}


REFUSED = {
    "text": lambda module: module.log("x", "text"),
    "a list": lambda module: module.log("x", [1.0, 2.0]),
    "a nested dict": lambda module: module.log("x", {"a": {"b": 1.0}}),
    "many elements": lambda module: module.log("x", torch.ones(2)),
    "a reduction": lambda module: module.log("x", 1.0, reduce_fx="median"),
    "no level": lambda module: module.log("x", 1.0, on_step=False, on_epoch=False),
    "a loader in the name": lambda module: module.log("x/dataloader_idx_0", 1.0),
    "a stray metric": lambda module: module.log("x", torchmetrics.SumMetric()),
    "twice": lambda module: [module.log("x", 1.0, reduce_fx=name) for name in ("max", "min")],
    "no batch size": lambda module: module.log("x", 1.0, on_epoch=True),
}


@both_packages
@pytest.mark.parametrize("name", REFUSED)
def test_what_both_refuse_gets_lightnings_own_error(package, name):
    errors = []
    for mixins in ((), (ExactLogging,)):
        with pytest.raises(Exception, match="log") as caught:
            fitted(lambda module, batch: REFUSED[name](module), [object()], package, {"mixins": mixins})
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


QUIET = """
import logging, sys
{imports}
logging.getLogger("{package}").setLevel("ERROR")
from ddp_metrics.lightning import EpochReport
{package}.Trainer(logger=False, callbacks=[EpochReport()])
print(sorted(sys.modules.keys() & {{"lightning", "pytorch_lightning"}}))
"""


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("package", "imports", "loaded"),
    [
        ("lightning.pytorch", "import lightning.pytorch", ["lightning"]),
        ("pytorch_lightning", "import pytorch_lightning", ["pytorch_lightning"]),
        ("lightning.pytorch", "import ddp_metrics.lightning, lightning.pytorch", ["lightning", "pytorch_lightning"]),
    ],
)
def test_log_levels_hold_and_the_other_package_is_not_imported(package, imports, loaded):
    finished = python("-c", QUIET.format(package=package, imports=imports))
    assert (finished.stdout, "available" in finished.stderr) == (f"{loaded}\n", False)


def keep_an_unpadded_loader(rank):
    loader = DataLoader(range(3), 2, sampler=EvalSampler(range(3)))
    return validated(lambda module, batch: module.log("mean", batch.double().mean()), loader)


def test_a_loader_that_does_not_pad_gets_no_warning(ranks):
    assert ranks(2, keep_an_unpadded_loader) == [({"mean": 1}, [])] * 2


def train_with_random_validation(rank, mixins, is_seeded_alike):
    torch.manual_seed(0 if is_seeded_alike else rank)
    loader, step = DataLoader(range(11), 4), {"training_step": lambda self, batch: self.weight * torch.rand(())}
    module = scripted(evaluate=lambda module, batch: torch.rand(len(batch)), mixins=mixins, **step)
    with our_warnings() as warnings:
        recording_trainer(max_epochs=2).fit(module, loader, loader)
    return module.weight, torch.rand(()), naming("IsolateValidation", warnings)


def test_a_validation_that_draws_random_numbers_does_not_change_training(ranks):
    without, found = (ranks(2, train_with_random_validation, mixins, True) for mixins in ((), (ExactLogging,)))
    assert found == without
    assert ranks(2, train_with_random_validation, (ExactLogging,), False)[0][2] == [True]


def gather_a_pass_of_ones_own(rank):
    found = []

    def fill_a_bank(module):
        found.append(module.all_gather(torch.cat(list(module.trainer.val_dataloaders))))

    validated(lambda module, batch: None, DataLoader(range(3), 2), on_validation_epoch_start=fill_a_bank)
    return found


def test_a_gather_before_the_first_batch(ranks):
    assert ranks(2, gather_a_pass_of_ones_own) == [[[[0, 2], [1, 1]]]] * 2


def count_by_hand(rank, batch_size):
    seen = []
    hook = {"on_validation_epoch_end": lambda module: module.log("count", float(len(seen)), reduce_fx="sum")}
    found, warnings = validated(lambda module, batch: seen.extend(batch), DataLoader(range(3), batch_size), **hook)
    return found["count"], naming("counts a sample twice", warnings)


@pytest.mark.parametrize(("batch_size", "expected"), [(2, (3, [])), (1, (4, [True]))])
def test_a_count_of_ones_own_is_right_or_named(ranks, batch_size, expected):
    assert ranks(2, count_by_hand, batch_size)[0] == expected


class OwnOrder(DistributedSampler):
    def __iter__(self):
        return iter(list(super().__iter__()))


def use_a_sampler_of_ones_own(rank):
    loader = DataLoader(range(3), sampler=OwnOrder(range(3)))
    return naming("repeats 1 of its samples", validated(lambda module, batch: None, loader)[1])


def test_the_repeats_of_a_subclassed_sampler_are_named(ranks):
    assert ranks(2, use_a_sampler_of_ones_own) == [[True], []]


def score_each_batch_by_itself(rank):
    scores = []

    def evaluate(module, batch):
        module.scratch.update(batch)
        scores.append(module.scratch.compute())
        module.scratch.reset()

    validated(evaluate, DataLoader([9.0, 1.0, 2.0]), scratch=torchmetrics.CatMetric(sync_on_compute=False))
    return scores


def test_a_local_metric_that_scores_each_batch_also_scores_the_repeat(ranks):
    assert ranks(2, score_each_batch_by_itself) == [[9, 2], [1, 9]]
