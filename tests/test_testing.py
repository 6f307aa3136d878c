"""`check_metric` passes right metrics, and catches each kind of wrong one.

The ranks import this module, so it imports little.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.util import module_from_spec, spec_from_file_location

import cloudpickle
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics

from ddp_metrics import KeyedMean, MeanLoss, MetricCollection, Perplexity, Total, testing
from ddp_metrics._fresh_ranks import FreshRanks, portable_pickle
from ddp_metrics.testing import check_metric
from tests.support.programs import python

# 12 values that add up to 78, so their mean is 6.5.
BATCHES = [(part,) for part in torch.arange(1.0, 13.0).split([1, 1, 2, 2, 3, 3])]


class Mean(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, values):
        self.total += values.sum()
        self.count += len(values)

    def compute(self):
        return self.total / self.count


class Shaped(Mean):
    """Its result is ``shape(mean)``."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def compute(self):
        return self.shape(super().compute())


def on_rank(rank):
    return dist.is_initialized() and dist.get_rank() == rank


@pytest.fixture(scope="module")
def three_ranks():
    with FreshRanks(3) as ranks:
        yield ranks


@pytest.fixture
def warm(three_ranks, monkeypatch):
    """Lends `check_metric` ranks that are up already, for a test that leaves none of them stuck."""

    def lend(count):
        three_ranks.leave_group()
        return nullcontext(three_ranks)

    monkeypatch.setattr(testing, "FreshRanks", lend)


@pytest.fixture
def started(monkeypatch):
    """The processes that the test has started."""
    processes, start = [], subprocess.Popen

    def record(*args, **kwargs):
        processes.append(start(*args, **kwargs))
        return processes[-1]

    monkeypatch.setattr(subprocess, "Popen", record)
    return processes


def failure(make, batches=BATCHES, **options):
    with pytest.raises(AssertionError) as caught:
        check_metric(make, batches, **options)
    return str(caught.value)


def test_on_ranks_of_its_own_it_finds_what_only_a_second_rank_gets_wrong():
    assert "rank 1" in failure(lambda: Shaped(lambda mean: mean + on_rank(1)), ranks=2)


@pytest.mark.usefixtures("warm")
class TestRightMetrics:
    @pytest.mark.parametrize(
        "make",
        [
            Mean,
            torchmetrics.MaxMetric,
            MeanLoss,
            lambda: MetricCollection({"loss": MeanLoss(), "perplexity": Perplexity(), "stock": Mean()}),
            lambda: torchmetrics.MetricCollection([Mean(), torchmetrics.MinMetric()]),
        ],
    )
    def test_they_pass(self, make):
        assert check_metric(make, BATCHES) is None

    @pytest.mark.parametrize("ranks", [2, 3])
    def test_two_batches_from_a_generator_with_keys_that_some_ranks_lack(self, ranks):
        assert check_metric(KeyedMean, (({key: 1.0}, 2) for key in "ab"), ranks=ranks) is None

    def test_any_structure_and_nan(self):
        @dataclass
        class Summary:
            mean: float
            tags: set

        def shape(mean):
            pair = namedtuple("Pair", "low high")(mean - 1, np.array([mean.item(), np.nan]))
            return {"a": [pair, None, "text", mean * torch.inf, 1j], 2: Summary(mean.item(), {"x", "y"})}

        assert check_metric(lambda: Shaped(shape), BATCHES) is None

    def test_random_weights_are_the_same_everywhere(self):
        assert check_metric(lambda: Shaped(torch.rand(3).mul), BATCHES) is None

    def test_one_that_has_no_value_for_half_of_the_data(self):
        class NeedsAll(Mean):
            def compute(self):
                if self.count < 12:
                    raise ValueError("too few")
                return super().compute()

        assert check_metric(NeedsAll, BATCHES) is None

    def test_one_that_cannot_be_saved_is_not_resumed(self):
        class Unsaved(MeanLoss):
            def global_state_dict(self):
                raise ValueError("cannot be saved")

        assert check_metric(Unsaved, BATCHES) is None

    def test_the_callers_objects_stay_as_they_are(self):
        class Doubling(Mean):
            def update(self, values):
                super().update(values.mul_(2))

        metric, batches = Doubling(), [(torch.tensor([1.0]),), (torch.tensor([2.0]),)]
        generator = torch.get_rng_state()
        check_metric(lambda: metric, batches)
        assert (metric.count.item(), batches[0][0].item(), batches[1][0].item()) == (0, 1, 2)
        assert torch.equal(torch.get_rng_state(), generator)

    def test_a_class_from_a_module_that_is_not_on_the_path(self, tmp_path, monkeypatch):
        (file := tmp_path / "hidden.py").write_text("import torchmetrics\nclass Sum(torchmetrics.SumMetric): pass\n")
        spec = spec_from_file_location("hidden", file)
        monkeypatch.setitem(sys.modules, "hidden", module := module_from_spec(spec))
        spec.loader.exec_module(module)
        check_metric(module.Sum, BATCHES)
        assert not cloudpickle.list_registry_pickle_by_value()


@pytest.mark.usefixtures("warm")
class TestWrongValues:
    def test_a_mean_state(self):
        class MeanOfRanks(Mean):
            def __init__(self):
                super().__init__()
                self.add_state("mean", torch.tensor(0.0), dist_reduce_fx="mean")

            def update(self, values):
                super().update(values)
                self.mean = self.total / self.count

            def compute(self):
                return self.mean

        # Equal batches hide the fault in an even split. The uneven one has the means 1, 2 and 4.5.
        assert failure(MeanOfRanks, [(value,) for value in torch.arange(1.0, 7.0).split(1)]) == (
            "The metric is wrong in the uneven split (rank 0: batch 0, rank 1: batch 1, rank 2: batches 2 to 5). "
            "Its result is 2.5 on rank 0, and 3.5 on one process."
        )

    def test_a_state_that_is_not_registered(self):
        class LocalCount(Mean):
            seen = 0

            def update(self, values):
                super().update(values)
                self.seen += len(values)

            def compute(self):
                return self.total / self.seen

        message = failure(LocalCount)
        assert "the even split (rank 0: batches 0 to 1," in message
        assert f"{78 / 2} on rank 0, and 6.5 on one process" in message

    def test_a_default_that_only_idle_ranks_keep(self):
        class StartsAtOne(Mean):
            def __init__(self):
                super().__init__()
                self.add_state("count", torch.tensor(1.0), dist_reduce_fx="sum")

            def update(self, values):
                self.count -= int(self.total == 0)
                super().update(values)

        message = failure(StartsAtOne)
        assert "the idle first rank split (rank 0: idle," in message
        assert f"{78 / 13} on rank 0, and 6.5 on one process" in message

    @pytest.mark.parametrize(
        ("base", "left", "right"),
        [(Mean, (78 + 10) / 16, 10 / 4), (torchmetrics.MaxMetric, 12.0, 4.0), (torchmetrics.MinMetric, 1.0, 5.0)],
    )
    def test_a_reset_that_leaves_something(self, base, left, right):
        class NeverReset(base):
            def reset(self):
                pass

        message = failure(NeverReset)
        assert "after a reset" in message
        assert f"{left} on rank 0, and {right} on one process" in message

    def test_a_resume_that_loses_the_saved_state(self):
        class Forgetful(Total):
            def load_global_state_dict(self, state):
                pass

        message = failure(Forgetful)
        assert "resume on fewer ranks" in message
        assert "resumed with rank 0: batches 3 to 4, rank 1: batch 5)" in message
        assert f"{78.0 - 10} on rank 0, and 78.0 on one process" in message

    def test_saving_that_fails_on_ranks_alone_is_not_excused(self):
        class SavedAlone(Total):
            def global_state_dict(self):
                if dist.is_initialized():
                    raise ValueError("not here")
                return super().global_state_dict()

        message = failure(SavedAlone)
        assert "resume on fewer ranks" in message
        assert "Ranks 0, 1, 2 raised" in message

    @pytest.mark.parametrize(
        ("right", "wrong", "shown"),
        [
            ({"a": (1, torch.ones(2))}, {"a": (1, torch.tensor([1.0, 3.0]))}, "result['a'][1][1] is 3.0 on rank 2"),
            (1.0, float("nan"), "is nan on rank 2, and 1.0 on"),
            (torch.ones(2), torch.ones(3), "of shape [3] on rank 2"),
            ({"a": None}, {"a": None, "b": None}, "{'a': None, 'b': None} on rank 2"),
            (["a"], ["a", "a"], "['a', 'a'] on rank 2"),
            ("yes", "no", "'no' on rank 2, and 'yes' on"),
            (0, None, "None on rank 2"),
        ],
    )
    def test_a_difference_on_the_last_rank_alone(self, right, wrong, shown):
        assert shown in failure(lambda: Shaped(lambda _: wrong if on_rank(2) else right))

    def test_the_tolerances(self):
        def make():
            return Shaped(lambda _: 100.5 if on_rank(1) else 100.0)

        check_metric(make, BATCHES, rtol=0.006)
        check_metric(make, BATCHES, atol=0.6)
        assert "100.5 on rank 1" in failure(make, rtol=0.002, atol=0.2)

    def test_an_idle_rank_that_raises(self):
        class Unready(Mean):
            def update(self, values):
                super().update(values)
                self.scale = 1

            def compute(self):
                return super().compute() * self.scale

        message = failure(Unready)
        assert "the idle first rank split" in message
        assert "Rank 0 raised" in message
        assert "no attribute 'scale'" in message


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize(
    ("make", "batches", "cause"),
    [
        (lambda: 1 / 0, BATCHES, "ZeroDivisionError"),
        (lambda: 5, BATCHES, "must return a torchmetrics metric or collection, got a int"),
        (Mean, [BATCHES[0], ("text",)], "no attribute 'sum'.*batch 1 failed"),
        (lambda: Shaped(lambda _: object()), BATCHES, "cannot be compared"),
        (lambda: Shaped(lambda _: sys.exit(3)), BATCHES, "SystemExit"),
        (lambda: FreshRanks(2), BATCHES, "tried to start ranks of its own"),
    ],
)
def test_a_failure_on_one_process_is_no_verdict(make, batches, cause):
    with pytest.raises(ValueError, match=f"(?s)fails on one process.*{cause}"):
        check_metric(make, batches)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"make": Mean()}, TypeError, "`make` must build the metric"),
        ({"make": None}, TypeError, "`make` must build the metric"),
        ({"make": lambda lock=threading.Lock(): Mean()}, TypeError, "`make` cannot be pickled"),  # noqa: B008
        ({"batches": None}, TypeError, "must be a list of tuples"),
        ({"batches": [(1,), torch.ones(2)]}, TypeError, "Batch 1 must be a tuple"),
        ({"batches": [(1,), (threading.Lock(),)]}, TypeError, "Batch 1 cannot be pickled"),
        ({"batches": BATCHES[:1]}, ValueError, "at least 2 batches"),
        ({"ranks": 1}, ValueError, "`ranks` must be at least 2"),
        ({"ranks": 2.0}, TypeError, "`ranks` must be an integer"),
        ({"rtol": -1}, ValueError, "`rtol` must be finite"),
        ({"atol": float("nan")}, ValueError, "`atol` must be finite"),
        ({"atol": None}, TypeError, "`atol` must be a number"),
    ],
)
def test_bad_arguments_start_no_process(started, change, error, message):
    with pytest.raises(error, match=message):
        check_metric(**{"make": Mean, "batches": BATCHES, **change})
    assert not started


def test_a_batch_travels_without_the_data_set_that_it_was_cut_from():
    pickled = portable_pickle(torch.arange(100_000.0)[5:7])
    assert len(pickled) < 2000
    assert cloudpickle.loads(pickled).tolist() == [5, 6]


@pytest.mark.sweep
def test_a_rank_that_dies_is_named_rather_than_the_errors_that_it_causes(started):
    class Dying(Mean):
        def update(self, values):
            if on_rank(1):
                print("last words")
                os.kill(os.getpid(), signal.SIGTERM)
            super().update(values)

    message = failure(Dying, ranks=2)
    assert "the even split" in message
    assert "Rank 1 died of signal 15" in message
    assert "last words" in message
    assert "Rank 0" not in message
    assert [process.returncode for process in started] == [-signal.SIGKILL, -signal.SIGTERM]


@pytest.mark.sweep
def test_an_error_is_reported_while_other_ranks_wait_for_its_rank(started):
    class Failing(Mean):
        def update(self, values):
            if on_rank(1):
                raise KeyError("lost")
            super().update(values)

    message = failure(Failing, ranks=2)
    assert "the even split" in message
    assert "Rank 1 raised" in message
    assert "KeyError: 'lost'" in message
    assert "Rank 0" not in message
    assert [process.returncode for process in started] == [-signal.SIGKILL] * 2


@pytest.mark.sweep
def test_a_hang_is_shown_with_its_stack_and_ended(started, monkeypatch):
    def sleep_for_ever(mean):
        time.sleep(600 * on_rank(1))
        return mean

    monkeypatch.setattr(testing, "_HANG_SECONDS", 2)
    message = failure(lambda: Shaped(sleep_for_ever), ranks=2)
    assert "the even split" in message
    assert "Rank 1 hung" in message
    assert "in sleep_for_ever" in message
    assert [process.returncode for process in started] == [-signal.SIGKILL] * 2


def test_ranks_that_cannot_start(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONHOME", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"(?s)could not be started.*died with status 1.*encodings"):
        check_metric(Mean, BATCHES, ranks=2)


SCRIPT = """
import os
import torch.distributed as dist
from ddp_metrics import MeanLoss, MetricCollection
from ddp_metrics.testing import check_metric

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
del os.environ["GLOO_SOCKET_IFNAME"]
environment, group = dict(os.environ), dist.group.WORLD

class Mine(MeanLoss):
    pass

def check(other):
    check_metric(lambda: MetricCollection([Mine(), other()]), [(1.0,), (2.0,), (4.0,)], ranks=2)
    print("passed", os.environ == environment, dist.group.WORLD is group)

import unguarded
"""
UNGUARDED_MODULE = """
import __main__
import torchmetrics

class Sum(torchmetrics.SumMetric):
    pass

__main__.check(Sum)
"""


@pytest.mark.sweep
def test_from_unguarded_code_under_a_launcher_with_a_group_of_its_own(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "unguarded.py").write_text(UNGUARDED_MODULE)
    launcher = {"RANK": "5", "WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    assert python("script.py", cwd=tmp_path, env=launcher).stdout.endswith("passed True True\n")
