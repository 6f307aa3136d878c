"""`Reporter.log`, `Tracker.log` and `self.log`, against one table of calls and a NumPy model."""

from math import nan
from random import Random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ddp_metrics import Reporter
from tests.lightning.test_exact_against_stock import fitted
from tests.support.trainers import our_warnings

STEPS = 6
GROUPS = ["code", "web", "a/b", "50% {x}\n"]
KEYS = {
    "mean": {},
    "root": {"transform": torch.sqrt},
    "sum": {"reduce_fx": "sum"},
    "max": {"reduce_fx": max},
    "min": {"reduce_fx": "min"},
    "mean_by": {},
    "root_by": {"transform": torch.sqrt},
    "min_by": {"reduce_fx": torch.min},
    "sum_by": {"reduce_fx": "sum"},
}


def calls_of(seed, rank, step):
    """Keys come and go. Each call is a name, a value, a weight and a group, in plain lists and numbers."""
    random, calls = Random(f"{seed} {rank} {step}"), []
    for name in random.choices(list(KEYS), k=random.randint(0, 7)):
        rows = random.randint(1, 4)
        values = [[random.uniform(1, 9) for _ in range(3)] for _ in range(rows)]
        weights = [[random.choice([0, 1, 2.5]) for _ in range(3)] for _ in range(rows)]
        value, weight = random.choice(
            [(values, weights), (values, [row[:1] for row in weights]), (values[0][0], weights[0][0])]
        )
        group = random.choice(GROUPS)
        if isinstance(value, list) and random.random() < 0.7:
            group = random.choices(GROUPS, k=rows)
        calls.append((name, value, weight, group if name.endswith("_by") else None))
    # A report that waits for nobody needs each transform on every rank.
    return calls + [(name, nan, 0, None if name == "root" else "code") for name in ("root", "root_by") if not step]


def modelled(seed, ranks, step):
    pairs = {}
    for name, value, weight, group in (call for rank in range(ranks) for call in calls_of(seed, rank, step)):
        values, weights = np.broadcast_arrays(np.atleast_2d(value), np.atleast_2d(weight))
        for row, its_group in enumerate(group if isinstance(group, list) else [group] * len(values)):
            key = name if its_group is None else f"{name}/{its_group}"
            pairs.setdefault(key, []).extend(pair for pair in zip(values[row], weights[row], strict=True) if pair[1])
    found = {}
    for key, (values, weights) in ((key, np.array(some).T) for key, some in pairs.items() if some):
        mean = np.average(values, weights=weights)
        formulas = {"mean": mean, "root": mean**0.5, "sum": values @ weights, "max": max(values), "min": min(values)}
        found[key] = formulas[key.partition("/")[0].removesuffix("_by")]
    return found


def make_calls(log, calls):
    for index, (name, value, weight, group) in enumerate(calls):
        form = [lambda given: given, np.array, lambda given: torch.tensor(given, dtype=torch.float64)][index % 3]
        log(name, form(value), weight=form(weight), group=group, **KEYS[name])


def through_a_reporter(steps, folder):
    reports = []
    with Reporter(every=1, on_report=reports.append) as reporter:
        for step in steps:
            step(reporter.log)
            reporter.step()
    return [report.values for report in reports]


def through_evaluations(steps, folder):
    reports = []
    with Reporter(every=1, on_report=reports.append) as reporter:
        for step in steps:
            with reporter.evaluating():
                step(reporter.log)
    return [report.values for report in reports]


def through_lightning(steps, folder):
    written = fitted(lambda module, batch: steps[batch](module.log), range(len(steps)))
    found = [{} for _ in steps]
    for key, points in written.items():
        for step, value in points:
            found[step][key] = value
    # Only the first rank has a logger.
    everywhere = [found]
    if dist.is_initialized():
        dist.broadcast_object_list(everywhere)
    return everywhere[0]


def through_a_trainer(steps, folder):
    from transformers import Trainer

    from ddp_metrics.huggingface import track
    from tests.huggingface.conftest import _on_a_rank
    from tests.huggingface.setups import NAMES, llama, text, trainer_for, training_logs

    class Logging(Trainer):
        def compute_loss(self, *args, **kwargs):
            steps[self.state.global_step](track(self).log)
            return super().compute_loss(*args, **kwargs)

    def train():
        options = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 1, "max_steps": len(steps)}
        track(trainer := trainer_for(llama(), folder, text(24), kind=Logging, **options))
        trainer.train()
        others = (*NAMES, "loss", "grad_norm", "learning_rate", "epoch", "step")
        return [{key: value for key, value in logs.items() if key not in others} for logs in training_logs(trainer)]

    return _on_a_rank(0, train)


every_log = pytest.mark.parametrize(
    "through", [through_a_reporter, through_evaluations, through_lightning, through_a_trainer]
)


def follow_the_table(rank, through, seed, folder):
    steps = [lambda log, step=step: make_calls(log, calls_of(seed, rank, step)) for step in range(STEPS)]
    with our_warnings() as warnings:
        return through(steps, folder), [message for message in warnings if "no data" not in message]


@every_log
@pytest.mark.parametrize("size", [1, 2, pytest.param(3, marks=pytest.mark.sweep)])
def test_random_keys_that_come_and_go(ranks, tmp_path, through, size):
    for seed in range(2):
        expected = [pytest.approx(modelled(seed, size, step), rel=1e-12) for step in range(STEPS)]
        assert ranks(size, follow_the_table, through, seed, tmp_path) == [(expected, [])] * size


# With a weight, because a call that Lightning refuses too gets its error.
BAD_CALLS = [
    ({"value": "text", "weight": 1}, "must be a real number"),
    ({"value": [1.0, "2"], "weight": [1, 1]}, "must hold real numbers"),
    ({"value": [torch.ones(())], "weight": [1]}, "torch.stack"),
    ({"weight": -1}, "not negative"),
    ({"value": torch.ones(2, 3), "weight": torch.ones(2)}, "does not fit"),
    ({"reduce_fx": "median", "weight": 1}, "mean, sum, max or min"),
    ({"transform": 2}, "must be a function"),
    ({"group": 3}, "must be a name"),
    ({"value": torch.ones(2), "group": torch.arange(2)}, "must be a name"),
    ({"value": torch.ones(2), "group": ["a", 1]}, "must be a name"),
    ({"value": torch.ones(3), "group": ["a", "b"]}, "2 names"),
    ({"value": torch.ones(10_001), "group": list(map(str, range(10_001)))}, "at most 10,000 keys"),
]


def make_bad_calls(rank, through, folder):
    def step(log):
        log("old", 1.0, weight=1)
        for name in ("old", "new"):
            for arguments, message in BAD_CALLS:
                with pytest.raises(Exception, match=f"'{name}'.*{message}"):
                    log(name, **{"value": 5.0, **arguments})
        with pytest.raises(Exception, match=r"'old'.*reduce_fx"):
            log("old", 5.0, weight=1, reduce_fx="max")
        log("old", 3.0, weight=1)
        log("new", 7.0, reduce_fx="max")

    return through([step], folder)


@every_log
def test_bad_input_names_the_key_and_changes_nothing(ranks, tmp_path, through):
    assert ranks(1, make_bad_calls, through, tmp_path) == [[{"old": 2, "new": 7}]]


def disagree(rank, through, folder):
    with pytest.raises(ValueError, match=r"'x'.*reduce_fx"):
        through([lambda log: log("x", 1.0, reduce_fx=["sum", "max"][rank])], folder)


@every_log
def test_ranks_that_disagree_on_a_reduction_all_raise(ranks, tmp_path, through):
    ranks(2, disagree, through, tmp_path)


def transform_on_one_rank(rank, through, folder):
    def step(log):
        log("plain", 1.0)
        if rank == 1:
            log("root", [4.0, 9.0], weight=[1, 1], transform=torch.sqrt, group=["a", "b"])

    with our_warnings() as warnings:
        return through([step] * 2, folder), ["with weight 0" in message for message in warnings]


@every_log
def test_a_transform_that_some_ranks_lack(ranks, tmp_path, through):
    is_periodic = through is through_a_reporter
    values = [{"plain": 1} if is_periodic else {"plain": 1, "root/a": 2, "root/b": 3}] * 2
    assert ranks(2, transform_on_one_rank, through, tmp_path) == [(values, [True] * is_periodic), (values, [])]
