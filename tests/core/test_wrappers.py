"""Our metrics inside torchmetrics' wrappers, arithmetic and compute groups, and under TorchScript."""

import operator
from copy import deepcopy

import pytest
import torch
import torchmetrics
from lightning_utilities import apply_to_collection
from torchmetrics import MeanMetric, wrappers

import ddp_metrics as dm
from tests.core.own_metrics import Mean
from tests.core.routes import every_metric, fed, right
from tests.support.specimens import SPECIMENS, floats
from tests.support.trainers import Idle

WITH_KEYS_OR_A_HISTORY = ("KeyedMean", "LastValue", "MovingAverage", "WindowedMean")
NOT_ADDITIVE = ("ConfidenceInterval", "RankSpread", "StandardDeviation", "StandardError")

each_mean = pytest.mark.parametrize("mean", [dm.MeanLoss, Mean])


def test_running_total():
    running = wrappers.Running(dm.Total(), 3)
    for value in (5, 1, 2, 4, 3):
        running.update(value)
    assert [running.compute(), running.compute()] == [9, 9]


def over_the_last_two(kind, method="update"):
    running = wrappers.Running(SPECIMENS[kind].build(), 2)
    for seed in (1, 2, 3):
        args, kwargs = SPECIMENS[kind].inputs(seed)
        getattr(running, method)(*args, **kwargs)
    return floats(running.compute())


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("kind", [kind for kind in SPECIMENS if kind not in WITH_KEYS_OR_A_HISTORY + NOT_ADDITIVE])
def test_running_covers_its_window(kind, method):
    assert over_the_last_two(kind, method) == right(kind, [[2, 3]])


@pytest.mark.parametrize("kind", ["KeyedMean", "MovingAverage", *NOT_ADDITIVE])
def test_running_refuses_what_does_not_add_up(kind):
    with pytest.raises(ValueError, match=kind):
        over_the_last_two(kind)


def right_or_refused(kind, work, expected):
    try:
        found = work(kind)
    except ValueError as error:
        found, expected = (kind in WITH_KEYS_OR_A_HISTORY, kind in str(error)), (True, True)
    return found, expected


@pytest.mark.parametrize("kind", ["LastValue", "WindowedMean"])
def test_running_of_a_history_is_right_or_refused(kind):
    found, expected = right_or_refused(kind, over_the_last_two, right(kind, [[2, 3]]))
    assert found == expected


def running_on_ranks(rank, mean):
    running = wrappers.Running(mean(), 2)
    for value in [[100.0, 1.0, 2.0], [6.0], []][rank]:
        running.update(torch.tensor(value))
    return running.compute()


@each_mean
def test_running_over_ranks(ranks, mean):
    assert ranks(3, running_on_ranks, mean) == [3] * 3


def tracker(mean):
    tracked = wrappers.MetricTracker(mean(), maximize=False)
    tracked.increment()
    return tracked


WRAPPED = {
    "BinaryTargetTransformer": lambda mean: wrappers.BinaryTargetTransformer(mean(), threshold=0.6),
    "BootStrapper": lambda mean: wrappers.BootStrapper(mean(), 3, raw=True, sampling_strategy="multinomial"),
    "LambdaInputTransformer": lambda mean: wrappers.LambdaInputTransformer(mean(), transform_pred=torch.square),
    "MetricTracker": tracker,
    "MinMaxMetric": lambda mean: wrappers.MinMaxMetric(mean()),
    "MultioutputWrapper": lambda mean: wrappers.MultioutputWrapper(mean(), 2),
    "MultitaskWrapper": lambda mean: wrappers.MultitaskWrapper({"task": mean()}),
    "Running": lambda mean: wrappers.Running(mean(), 2),
    "two means": lambda mean: mean() * wrappers.LambdaInputTransformer(mean(), transform_pred=torch.square),
    "constants": lambda mean: abs(1 - mean() ** 2 / 3),
    "comparison": lambda mean: operator.gt(mean(), 0.5),
    "stock collection": lambda mean: torchmetrics.MetricCollection({"a": mean(), "b": mean()}),
    "compute group": lambda mean: torchmetrics.MetricCollection(
        {"a": mean(), "b": mean()}, compute_groups=[["a", "b"]]
    ),
}


def life_of(name, mean, method):
    """Every value that the wrapper gives over two epochs, the second on a copy."""
    seen = []
    with torch.random.fork_rng():
        torch.manual_seed(0)
        wrapper = WRAPPED[name](mean)
        for _ in range(2):
            for _ in range(3):
                batch = torch.rand(2, 8, 2).unbind()
                batch = [{"task": each} for each in batch] if name == "MultitaskWrapper" else batch
                values = getattr(wrapper, method)(*batch), wrapper.compute()
                apply_to_collection(values, torch.Tensor, lambda each: seen.extend(each.double().flatten().tolist()))
            wrapper.reset()
            wrapper = deepcopy(wrapper)
    return seen


@each_mean
@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("name", WRAPPED)
def test_wherever_the_stock_mean_works(name, method, mean):
    expected = life_of(name, MeanMetric, method)
    assert len(expected) >= 6
    assert life_of(name, mean, method) == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_classwise_wrapper():
    named = wrappers.ClasswiseWrapper(dm.GroupedMean(2), labels=["code", "web"], prefix="loss_")
    named.update(torch.tensor([1.0, 5.0]), group=torch.tensor([0, 1]))
    assert floats(named(torch.tensor([3.0, 7.0]), group=torch.tensor([0, 1]))) == {"loss_code": 3, "loss_web": 7}
    assert floats(named.compute()) == {"loss_code": 2, "loss_web": 6}


def follower_in_a_compute_group(kind):
    members = {"leader": SPECIMENS[kind].build(), "follower": SPECIMENS[kind].build()}
    metrics = torchmetrics.MetricCollection(members, compute_groups=[["leader", "follower"]])
    values = []
    for seeds in ([1, 2, 3], [4]):
        SPECIMENS[kind].feed(metrics, seeds).compute()
        values += [floats(metrics[key].compute()) for key in members]
        metrics.reset()
    return values


@every_metric
def test_explicit_compute_groups(kind):
    values = [right(kind, [[1, 2, 3]])] * 2 + [right(kind, [[4]])] * 2
    found, expected = right_or_refused(kind, follower_in_a_compute_group, values)
    assert found == expected


class Scriptable(Idle):
    def __init__(self, metrics):
        super().__init__()
        self.metrics = metrics

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 1


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*(deprecated|TorchScript)")
@pytest.mark.parametrize("kind", [*SPECIMENS, "own", "collection", "stock"])
def test_a_module_that_holds_a_metric_can_be_scripted(kind):
    others = {"own": Mean, "collection": lambda: dm.MetricCollection([dm.MeanLoss(), Mean()]), "stock": MeanMetric}
    module = Scriptable(others[kind]() if kind in others else fed(kind, [1]))
    assert module.to_torchscript()(torch.tensor(2.0)) == 3
    if kind in SPECIMENS:
        assert floats(SPECIMENS[kind].feed(module.metrics, [2]).compute()) == right(kind, [[1, 2]])
