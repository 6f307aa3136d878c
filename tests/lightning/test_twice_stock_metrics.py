"""Each of torchmetrics' classes in all the ways that a module uses one, without the mixin and with it."""

from copy import deepcopy
from importlib import import_module

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from tests.core.stock_classes import numbers
from tests.lightning.stock_catalogue import CATALOGUE, uncatalogued
from tests.lightning.test_exact_against_stock import recording_trainer, scripted
from tests.lightning.twice import close_to, on_one_process, with_and_without

# In batches of 3, the cut shortens the last one on 2 ranks. On 3 ranks, one holds only a repeat.
SAMPLES = 11
QUICK = {"BinaryAUROC", "MulticlassF1Score", "PearsonCorrCoef", "RetrievalMRR", "ROUGEScore", "MeanAveragePrecision"}
# Their value on one process changes with the batches too.
DEPEND_ON_THE_BATCHES = {"RunningMean", "RunningSum", "Running", "BootStrapper", "MinMaxMetric"} | {
    "BinaryFairness",
    "BinaryGroupStatRates",
}
# torchmetrics 1.9 cannot compute it on more than 2 ranks, with us or without.
FAIL_ON_3_RANKS = {"NormalizedRootMeanSquaredError"}
OPTIONAL_PACKAGES = {"ClusterAccuracy": "torch_linear_assignment", "MeanAveragePrecision": "pycocotools"}


def rows(data, indices):
    if isinstance(data, dict):
        return {key: rows(part, indices) for key, part in data.items()}
    return data[indices] if isinstance(data, torch.Tensor) else [data[index] for index in indices]


def built(name):
    return CATALOGUE[name].kind(**deepcopy(CATALOGUE[name].options))


def feed(method, name, indices):
    # The seed 12 gives at least 11 samples of every kind.
    data = [rows(part, indices) for part in CATALOGUE[name].batch(12)]
    if name.endswith("InceptionDistance"):
        return [method(images, real=is_real) for images, is_real in zip(data, (True, False), strict=True)]
    return method(*data)


def program(mixins, members, name, batch_size, ways):
    def evaluate(module, batch):
        indices = batch.tolist()
        for way in ways:
            metric = module.plain[0] if way == "in a list" else module.metrics[way]
            feed(metric if way == "called" else metric.update, name, indices)
        if "logged" in ways:
            module.log("logged", module.metrics["logged"])

    def compute(module):
        held = {"in a list": module.plain[0], **module.metrics}
        module.found = {way: sorted(numbers(held[way].compute())) for way in ways if way != "logged"}

    metrics = torch.nn.ModuleDict({way: built(name) for way in ("called", "updated", "logged")})
    # torchmetrics cannot compare the states that hold masks.
    pair, can_share = {"a": built(name), "b": built(name)}, not name.endswith("-masks")
    metrics["in a collection"] = torchmetrics.MetricCollection(pair, compute_groups=can_share)
    module = scripted(None, evaluate, mixins=mixins, metrics=metrics, on_validation_epoch_end=compute, **members)
    module.plain, runner = [built(name)], recording_trainer()
    runner.validate(module, DataLoader(range(SAMPLES), batch_size), verbose=False)
    return runner, module


def one_process_value(name, batches):
    metric = built(name)
    for indices in batches:
        feed(metric.update, name, indices)
    return metric.compute()


def can_be_called(name):
    """Some cannot work out a value from a few samples."""
    try:
        for stride in (1, 2, 3):
            for start in range(SAMPLES):
                feed(built(name), name, [(start + stride * step) % SAMPLES for step in range(3)])
        feed(built(name), name, [SAMPLES - 1])
    except Exception:
        return False
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.sweep) for name in CATALOGUE]
)
def test_it_ends_and_gives_the_value_of_one_process(ranks, name, size):
    stock = CATALOGUE[name]
    if stock.name in OPTIONAL_PACKAGES:
        pytest.importorskip(OPTIONAL_PACKAGES[stock.name])
    if not hasattr(import_module(f"torchmetrics.{stock.package}"), stock.name):
        pytest.skip("this torchmetrics lacks it, or a package that it needs")
    if size == 3 and name in FAIL_ON_3_RANKS:
        pytest.skip("it does not end without the mixin either")
    whole = one_process_value(name, [list(range(SAMPLES))])
    is_scalar = isinstance(whole, torch.Tensor) and whole.numel() == 1
    ways = ["updated", "in a list", "in a collection", *["logged"] * is_scalar, *["called"] * can_be_called(name)]
    outcome = with_and_without(ranks, size, program, name, 3, ways)
    assert outcome is not None
    if name not in DEPEND_ON_THE_BATCHES:
        expected = on_one_process(program, name, SAMPLES, ways).values
        assert outcome.values == {way: close_to(value) for way, value in expected.items()}


def test_the_catalogue_is_whole():
    assert uncatalogued() == set()
