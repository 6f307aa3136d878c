"""The arithmetic behind the benchmarks' verdicts, on made-up times."""

import random

import pytest
import torch

from benchmarks import measure
from benchmarks.measure import Overhead, Setting, duel
from benchmarks.results import Target
from benchmarks.training import batch_for_a_long_step


@pytest.mark.parametrize(
    ("found", "is_met", "line"),
    [
        (4, False, "MISSED: speed-up is 4, for at least 5; the goal of 10 is not reached"),
        (5, True, "met: speed-up is 5, for at least 5; the goal of 10 is not reached"),
        (10, True, "met: speed-up is 10, for at least 5; the goal of 10 is reached"),
    ],
)
def test_a_goal_is_shown_but_not_demanded(found, is_met, line):
    target = Target("speed-up", found, "at least", 5, goal=10)
    assert (target.is_met, str(target)) == (is_met, line)


def test_at_most_includes_the_bound():
    assert [Target("variants", found, "at most", 4).is_met for found in (3, 4, 5)] == [True, True, False]


@pytest.mark.parametrize(("rounds", "expected"), [(1, (1, 1, 1)), (6, (3.5, 1, 6)), (17, (9, 5, 13))])
def test_the_interval_is_the_sign_tests(rounds, expected):
    assert Overhead.of(list(range(rounds, 0, -1))) == Overhead(*expected)


@pytest.mark.parametrize("percent", [0.2, 0.8])
def test_a_duel_resolves_half_a_percent_while_the_clock_speed_drifts(monkeypatch, percent):
    now, noise = [0.0], random.Random(0)

    def step(factor):
        # The machine slows by 4% in the course of the duel, and each step scatters by 1%.
        now[0] += 0.02 * factor * (1 + now[0] / 1000) * noise.gauss(1, 0.01)

    monkeypatch.setattr(measure, "perf_counter", lambda: now[0])
    monkeypatch.setattr(measure.dist, "barrier", lambda: None)
    monkeypatch.setattr(measure.gc, "collect", lambda: None)
    contenders, found = {"bare": lambda: step(1), "logged": lambda: step(1 + percent / 100)}, []
    for _ in range(200):
        now[0] = 0.0
        found.append(duel(contenders, Setting(torch.device("cpu"), tiny=False), rounds=17, calls=50)[1])
    assert sum(each.low < percent < each.high for each in found) >= 180
    assert sum((each.high < 0.5) == (percent < 0.5) for each in found) >= 190


@pytest.mark.parametrize("seconds_a_sample", [1e-6, 7e-5, 2e-3])
def test_the_step_is_just_long_enough_on_a_gpu_of_any_speed(seconds_a_sample):
    def seconds_at(batch):
        host = 0.003
        return max(host, batch * seconds_a_sample)

    assert 0.022 <= seconds_at(batch_for_a_long_step(seconds_at)) < 0.027
