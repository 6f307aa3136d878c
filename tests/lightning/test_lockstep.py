"""Loaders of unequal length under a real Trainer."""

import pickle

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ddp_metrics import MeanLoss, MetricCollection, SyncError, gather_samples, global_mean, lockstep
from ddp_metrics.lightning import ExactLogging, GlobalMeanGradients, Lockstep, MetricCheckpoint, StepReport
from tests.lightning.test_exact_against_stock import PACKAGES, recording_trainer, scripted
from tests.support.trainers import our_warnings, own_batches, unchanged

SHARDS = [[1.0, 2.0, 3.0, 4.0], [10.0, 20.0]]
both_ways = pytest.mark.parametrize(
    "mixins", [(ExactLogging,), pytest.param((), marks=pytest.mark.sweep)], ids=["with the mixin", "without"]
)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.items if worker is None else self.items[worker.id :: worker.num_workers])


class Overestimated(Stream):
    def __len__(self):
        return 9


LOADERS = {
    "stream": lambda items: DataLoader(Stream(items), None, collate_fn=unchanged),
    "workers": lambda items: DataLoader(
        Stream(items), None, collate_fn=unchanged, num_workers=2, multiprocessing_context="fork"
    ),
    "lengths": own_batches,
    "an estimated length": lambda items: DataLoader(Overestimated(items), None, collate_fn=unchanged),
}


def means_of_two_epochs(rank, kind, mixins, package, until="last", short=1):
    by_hand = []

    def train(module, batch):
        module.log("number", batch, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        module.log("sum", batch, on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        module.ours.update(batch)
        module.stock(batch)
        module.both.update(batch)
        module.log_dict({"ours": module.ours, "stock": module.stock}, on_step=False, on_epoch=True)

    def end(module):
        by_hand.append(module.both.compute())
        module.both.reset()

    both = MetricCollection({"ours": MeanLoss(), "stock": torchmetrics.MeanMetric()})
    metrics = {"ours": MeanLoss(), "stock": torchmetrics.MeanMetric(), "both": both}
    fitter = recording_trainer(package, callbacks=[Lockstep(until)], max_epochs=2)
    with our_warnings() as warnings:
        module = scripted(train, None, package, mixins, on_train_epoch_end=end, **metrics)
        fitter.fit(module, LOADERS[kind](SHARDS[rank == short]))
    return fitter.logger.series, by_hand, warnings


def expected_means(mean, total, steps):
    points = [(steps - 1, pytest.approx(mean)), (2 * steps - 1, pytest.approx(mean))]
    series = {**dict.fromkeys(("number", "ours", "stock"), points), "sum": [(steps - 1, total), (2 * steps - 1, total)]}
    return series, [pytest.approx({"ours": mean, "stock": mean})] * 2, []


@both_ways
@pytest.mark.parametrize("short", [0, 1])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.sweep] * (kind == "workers")) for kind in LOADERS]
)
def test_every_epoch_counts_each_real_batch_once(ranks, kind, mixins, short):
    assert ranks(2, means_of_two_epochs, kind, mixins, PACKAGES[short], "last", short)[0] == expected_means(
        40 / 6, 40, 4
    )


@pytest.mark.parametrize("kind", ["stream", "lengths"])
def test_until_the_first_has_run_out(ranks, kind):
    assert ranks(2, means_of_two_epochs, kind, (), PACKAGES[0], "first")[0] == expected_means(33 / 4, 33, 2)


def regression_batches(rank):
    generator = torch.Generator().manual_seed(rank)
    return [torch.randn(1 + (step + rank) % 3, 3, generator=generator) for step in range((7, 3, 5)[rank])]


def squared_errors(network, batch):
    return (network(batch[:, :2])[:, 0].float() - batch[:, 2]) ** 2


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))


def one_process(size, accumulation, epochs=2):
    model, shards = network(), [regression_batches(rank) for rank in range(size)]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for start in [*range(0, 7, accumulation)] * epochs:
        joined = torch.cat([batch for shard in shards for batch in shard[start : start + accumulation]])
        squared_errors(model, joined).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([parameter.flatten() for parameter in model.parameters()]).tolist()


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.outputs = network(), []

    def forward(self, inputs):
        return self.network(inputs)

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            fully_shard(self.network, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def training_step(self, batch):
        return squared_errors(self, batch).mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self(torch.ones(2))
        self.log("val", batch, batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class ManualRegression(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(global_mean(squared_errors(self, batch)))
        self.optimizers().step()
        self.optimizers().zero_grad()


def weights_of(module):
    whole = [getattr(parameter, "full_tensor", parameter.detach)() for parameter in module.parameters()]
    return torch.cat([parameter.flatten() for parameter in whole])


def train(rank, kind, mixins, options):
    options, size = dict(options), torch.distributed.get_world_size()
    base = ManualRegression if options.pop("manual", False) else Regression
    if options.pop("fsdp", False):
        options["strategy"] = ModelParallelStrategy(size, 1, process_group_backend="gloo")
    callbacks = [*[GlobalMeanGradients(len)] * (base is Regression), Lockstep()]
    fitter, module = (
        recording_trainer(callbacks=callbacks, max_epochs=2, **options),
        type("Model", (*mixins, base), {})(),
    )
    fitter.fit(module, LOADERS[kind](regression_batches(rank)), LOADERS[kind](SHARDS[rank % 2]))
    return weights_of(module), [value for _, value in fitter.logger.series.get("val", [])]


@pytest.mark.sweep
@both_ways
@pytest.mark.parametrize(
    ("size", "kind", "options", "validations"),
    [
        (2, "stream", {}, 2),
        (3, "stream", {"accumulate_grad_batches": 2, "val_check_interval": 3}, 4),
        (2, "lengths", {"accumulate_grad_batches": 3, "val_check_interval": 0.5}, 4),
        (2, "lengths", {"val_check_interval": 5, "num_sanity_val_steps": 3}, 2),
        (2, "stream", {"manual": True}, 2),
        (2, "stream", {"precision": "bf16-mixed"}, 2),
        (2, "stream", {"fsdp": True, "accumulate_grad_batches": 2}, 2),
        (2, "lengths", {"fsdp": True, "num_sanity_val_steps": 3}, 2),
    ],
)
def test_the_weights_are_those_of_one_process(ranks, size, kind, mixins, options, validations):
    if "fsdp" in options and torch.__version__ < "2.8":
        pytest.skip("under gloo, this torch's FSDP adds the gradients up and never divides")
    weights, values = ranks(size, train, kind, mixins, options)[0]
    tolerance = 2e-2 if "precision" in options else 1e-5
    assert weights == pytest.approx(one_process(size, options.get("accumulate_grad_batches", 1)), abs=tolerance)
    # On 3 ranks, Lightning by itself rounds the mean of the batch counts down.
    assert (size == 3 and not mixins) or values == pytest.approx([40 / 6 if size == 2 else 50 / 10] * validations)


def add_gradients(rank):
    module = scripted(training_step=lambda self, batch: self.weight * batch)
    recording_trainer(callbacks=[Lockstep()]).fit(module, LOADERS["stream"](SHARDS[rank]))
    return module.weight


def test_a_repeat_adds_no_gradient(ranks):
    assert ranks(2, add_gradients) == [pytest.approx(-0.1 * 40 / 2)] * 2


def evaluate_two_loaders(rank):
    class Model(ExactLogging, Regression):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch, batch_idx)
            self.outputs += [[batch]] * dataloader_idx

    runner = recording_trainer(
        callbacks=[Lockstep()], strategy=ModelParallelStrategy(2, 1, process_group_backend="gloo")
    )
    loaders, module = [LOADERS["stream"](SHARDS[rank]), LOADERS["stream"](SHARDS[1 - rank])], Model()
    found = runner.validate(module, combined := CombinedLoader(loaders, "sequential"), verbose=False)
    return found, gather_samples(module.outputs, runner.val_dataloaders[1]), type(combined) is CombinedLoader


def test_each_loader_of_an_evaluation_is_evened_out_under_fsdp(ranks):
    found = [pytest.approx({f"val/dataloader_idx_{index}": 40 / 6}) for index in (0, 1)]
    assert ranks(2, evaluate_two_loaders) == [(found, [10, 1, 20, 2, 3, 4], True)] * 2


def report_intervals(rank):
    callbacks = [StepReport("mean", 1), Lockstep()]
    fitter, module = (
        recording_trainer(callbacks=callbacks),
        scripted(lambda m, batch: m.mean.update(batch), mean=MeanLoss()),
    )
    fitter.fit(module, LOADERS["stream"](SHARDS[rank]))
    return fitter.logger.series


def test_a_report_that_falls_into_a_repeat_still_resets(ranks):
    assert ranks(2, report_intervals)[0] == {"MeanLoss": [(1, 5.5), (2, 11), (3, 3), (4, 4)]}


def log_on_step(rank, mixins):
    fitter = recording_trainer(callbacks=[Lockstep()])
    with our_warnings() as warnings:
        module = scripted(lambda module, batch: module.log("x", batch, sync_dist=True), mixins=mixins)
        fitter.fit(module, LOADERS["stream"](SHARDS[rank]))
    return [value for _, value in fitter.logger.series.get("x", [])], ["ExactLogging" in text for text in warnings]


def test_a_step_value_is_right_with_the_mixin_and_named_without(ranks):
    assert ranks(2, log_on_step, (ExactLogging,)) == [([5.5, 11, 3, 4], [])] * 2
    assert [warnings for _, warnings in ranks(2, log_on_step, ())] == [[], [True]]


class Resumable:
    def __init__(self, items):
        self.items, self.place = items, 0

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        while self.place < len(self.items):
            self.place += 1
            yield self.items[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def fit_and_save(rank, folder, resume):
    def train(module, batch):
        module.log("x", batch, on_step=False, on_epoch=True, batch_size=1)
        module.total.update(batch)

    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    fitter = recording_trainer(callbacks=[saver, MetricCheckpoint(), Lockstep()], enable_checkpointing=True)
    module = scripted(train, total=torchmetrics.SumMetric())
    fitter.fit(module, Resumable(SHARDS[rank]), ckpt_path=resume and folder / f"step={resume}.ckpt")
    return fitter.logger.series.get("x"), module.total.compute()


def test_a_resume_in_mid_epoch(ranks, tmp_path):
    assert ranks(2, fit_and_save, tmp_path, None)[0] == ([(3, pytest.approx(40 / 6))], 40)
    # Step 3 was a repeat on rank 1.
    (saved,) = torch.load(tmp_path / "step=3.ckpt")["ddp_metrics_logging"]["numbers"]
    assert (saved["total"], saved["count"]) == (36, 5)
    for step in (1, 3):
        assert ranks(2, fit_and_save, tmp_path, step)[0] == ([(3, pytest.approx(40 / 6))], 40)


def fit_what_it_cannot_serve(rank):
    module = scripted(training_step=lambda self, dataloader_iter: None)
    with pytest.raises(ValueError, match="`training_step` takes `dataloader_iter`"):
        recording_trainer(callbacks=[Lockstep()]).fit(module, own_batches([0]))
    with pytest.raises(SyncError, match="no batch to repeat on rank 1"):
        recording_trainer(callbacks=[Lockstep()]).fit(scripted(), LOADERS["stream"]([0] * (1 - rank)))


def test_what_it_refuses(ranks):
    ranks(2, fit_what_it_cannot_serve)
    with pytest.raises(ValueError, match="until"):
        Lockstep("middle")


def test_it_pickles_and_leaves_one_process_alone():
    fitter = recording_trainer(callbacks=[pickle.loads(pickle.dumps(Lockstep("first")))])
    fitter.fit(scripted(lambda module, batch: module.log("x", batch)), LOADERS["stream"]([1.0, 2.0]))
    assert fitter.logger.series == {"x": [(0, 1), (1, 2)]}


def test_lockstep_as_a_loader_warns_of_its_empty_second_epoch():
    with pytest.warns(UserWarning, match="add the callback `Lockstep`") as caught:
        recording_trainer(max_epochs=3).fit(scripted(), lockstep([1.0]))
    assert sum("Lockstep" in str(warning.message) for warning in caught) == 1


class AsksForTheSteps(pl.Callback):
    def setup(self, trainer, module, stage):
        self.steps = trainer.estimated_stepping_batches


def log_with_rank_0_short(rank, folder):
    saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=3)
    fitter = recording_trainer(callbacks=[AsksForTheSteps(), Lockstep(), saver], enable_checkpointing=True)
    with our_warnings() as warnings:
        fitter.fit(scripted(lambda module, batch: module.log("x", batch), mixins=()), Resumable(SHARDS[1 - rank]))
    return fitter.logger.series, ["not written" in warnings[0], "loader state" in warnings[1]] if warnings else []


def test_once_rank_0_has_run_out_its_values_stop_and_its_loader_state_is_named(ranks, tmp_path):
    assert ranks(2, log_with_rank_0_short, tmp_path)[0] == ({"x": [(0, 10), (1, 20)]}, [True, True])
