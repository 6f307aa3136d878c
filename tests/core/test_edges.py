"""Metrics that size themselves, interrupts, options that are assigned, and lists as input."""

import os
import signal
import sys
import threading
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torchmetrics.classification import BinaryConfusionMatrix, BinaryFBetaScore, BinaryJaccardIndex, BinaryRecall
from torchmetrics.image import RootMeanSquaredErrorUsingSlidingWindow
from torchmetrics.segmentation import MeanIoU

import ddp_metrics as dm
from ddp_metrics.core.shared_update import alike
from tests.core.routes import loaded, saved
from tests.lightning.test_exact_values import Average
from tests.support.specimens import floats


class Remembers(torchmetrics.SumMetric):
    resets = 0

    def reset(self):
        super().reset()
        self.resets += 1


def test_the_reset_of_a_base_that_comes_after_ours_runs():
    class Mine(dm.ExactMetric, Remembers):
        pass

    (metric := Mine()).update(3.0)
    metric.reset()
    metric.update(2.0)
    assert (metric.compute(), metric.resets) == (2, 1)


class SizesItself(torchmetrics.Metric):
    """Its integer state becomes a vector of floats."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")
        self.is_sized = False

    def update(self, values):
        if not self.is_sized:
            self.total, self.is_sized = torch.zeros_like(values), True
        self.total += values

    def compute(self):
        return self.total


class ExactSlidingWindow(RootMeanSquaredErrorUsingSlidingWindow, dm.ExactMetric):
    pass


def masks(seed):
    classes = torch.randint(3, (2, 2, 4, 4), generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.one_hot(classes, 3).movedim(-1, 2).unbind()


def images(seed):
    return torch.rand(2, 1, 1, 9, 9, generator=torch.Generator().manual_seed(seed)).unbind()


SELF_SIZING = {
    "own": (SizesItself, SizesItself, lambda seed: (torch.tensor([0.5, seed]),)),
    "MeanIoU": (lambda: MeanIoU(per_class=True), lambda: MeanIoU(per_class=True), masks),
    "with ours mixed in": (ExactSlidingWindow, RootMeanSquaredErrorUsingSlidingWindow, images),
}


def save_load_and_update(rank, name):
    build, _, batch = SELF_SIZING[name]
    metrics = dm.MetricCollection({"x": build()})
    # The first rank is idle before the checkpoint, unless it is alone.
    if rank == dist.get_world_size() - 1:
        metrics.update(*batch(1))
    metrics = loaded(dm.MetricCollection({"x": build()}), saved(metrics))
    found = [metrics.compute()["x"]]
    for seed in (2, 3):
        if seed % dist.get_world_size() == rank:
            metrics.update(*batch(seed))
    found.append(metrics.compute()["x"])
    metrics.reset()
    if name != "own":
        metrics.update(*batch(4))
        found.append(metrics.compute()["x"])
    return found


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", SELF_SIZING)
def test_a_metric_that_sizes_itself_at_its_first_update_resumes(ranks, name, size):
    if name == "MeanIoU" and torchmetrics.__version__ < "1.8":
        pytest.skip("there it needs its number of classes")
    _, stock, batch = SELF_SIZING[name]
    expected = []
    for seeds in [[1], [1, 2, 3], [4]][: 2 + (name != "own")]:
        reference = stock()
        for seed in seeds:
            reference.update(*batch(seed))
        expected.append(pytest.approx(reference.compute().tolist(), rel=1e-5))
    assert ranks(size, save_load_and_update, name) == [expected] * size


def test_stored_attributes_load():
    stored = (Path(__file__).parents[1] / "fixtures" / "version_1" / "SizesItself.pt").read_bytes()
    metrics = loaded(dm.MetricCollection({"x": SizesItself()}), stored)
    metrics.update(torch.tensor([1.0, 1.0]))
    assert metrics.compute()["x"].tolist() == [1.5, 3]


def test_a_member_that_shared_an_update_under_inference_mode_works_alone_afterwards():
    metrics = dm.MetricCollection({"matrix": BinaryConfusionMatrix(), "jaccard": BinaryJaccardIndex()})
    batch = torch.tensor([1, 0]), torch.tensor([1, 1])
    with torch.inference_mode():
        metrics.update(*batch)
    metrics["matrix"].update(*batch)
    assert metrics.compute()["matrix"].tolist() == [[0, 0], [2, 2]]


def test_members_share_an_update_only_with_all_of_whom_they_agree():
    metrics = [BinaryFBetaScore(2.0), BinaryRecall(), BinaryFBetaScore(3.0), BinaryRecall(0.3), BinaryFBetaScore(2.0)]
    assert alike(metrics) == [[0, 1, 4], [2], [3]]


class InOneRun(Average):
    full_state_update = False


@pytest.mark.parametrize("kind", [Average, InOneRun])
def test_an_interrupt_at_any_line_of_a_call_loses_no_earlier_data(kind):
    package, outcomes = os.path.dirname(dm.__file__), set()
    for line in count():
        (metric := kind()).update(1.0)
        lines = count()

        def interrupt(frame, event, _, line=line, lines=lines):
            if event == "line" and frame.f_code.co_filename.startswith(package) and next(lines) == line:
                raise KeyboardInterrupt
            return interrupt

        tracer = sys.gettrace()
        sys.settrace(interrupt)
        try:
            metric(3.0)
            break
        except KeyboardInterrupt:
            outcomes.add((metric.total.item() >= 1, metric.number.item() >= 1))
        finally:
            sys.settrace(tracer)
            torch.set_grad_enabled(True)
    assert (outcomes, line > 100) == ({(True, True)}, True)


def interrupt_a_wait(rank, call):
    metric, group = dm.MeanLoss(check_ranks=call == "compute"), dist.new_group()
    is_interrupted = False
    if rank == 0:
        # A test run in the background inherits a SIGINT that is ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            metric.compute() if call == "compute" else metric.compute_async().result()
        except KeyboardInterrupt:
            is_interrupted = True
    # Rank 1 comes only after that, so a wait that is deaf ends in this group's timeout.
    dist.barrier(group)
    if rank == 1 and call == "result":
        metric.compute_async().result()
    return is_interrupted


@pytest.mark.parametrize("call", ["compute", "result"])
def test_ctrl_c_ends_a_wait_for_another_rank(ranks, call):
    assert ranks(2, interrupt_a_wait, call, deadline=30) == [True, False]


@pytest.mark.parametrize(
    ("metric", "option", "value"),
    [
        (dm.ConfidenceInterval(), "level", 0.5),
        (dm.Quantiles(), "q", (0.1, 0.2, 0.3)),
        (dm.MovingAverage(0.5), "decay", 0.9),
        (dm.WindowedMean(2), "window", 3),
        (dm.GroupedMean(["a", "b"]), "groups", ["b", "a"]),
        (dm.TokenAccuracy(), "top_k", 5),
    ],
)
def test_an_option_that_could_not_take_effect_is_refused(metric, option, value):
    setattr(metric, option, getattr(metric, option))
    with pytest.raises(AttributeError, match=f"`{option}` .* is fixed"):
        setattr(metric, option, value)


class Four(dm.ExactMetric):
    def update(self):
        pass

    def compute(self):
        return torch.tensor(4.0)


def test_the_other_options_take_effect():
    spread, own = dm.StandardDeviation(), Four(transform=torch.sqrt)
    spread.correction, spread.transform = 0, torch.neg
    spread.update([1.0, 5.0])
    own.transform = torch.neg
    assert (spread.compute(), own.compute()) == (-2, -4)


def test_lists_are_values_and_ids_go_with_rows():
    metric = dm.GroupedMean(2)
    metric.update([[1, 2], [5.0, 9.0]], ((1, 1), (True, 0)), group=torch.tensor([1, 0]))
    assert floats(metric.compute()) == [5, 1.5]
