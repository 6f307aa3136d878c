"""Speeds, the MFU and the pause, on a clock that moves only when it is told to."""

import math
from types import SimpleNamespace

import pytest

import ddp_metrics as dm
from ddp_metrics import GlobalState, Reporter
from tests.support.watch import log_lines


def stopped_clock(patch):
    clock = SimpleNamespace(now=0.0)
    patch.setattr("ddp_metrics.reporting.stopwatch.perf_counter", lambda: clock.now)
    return clock


def train(rank, options):
    written, reports = [], []
    with pytest.MonkeyPatch.context() as patch, log_lines() as lines:
        clock, places = stopped_clock(patch), {"writer": lambda values, step: written.append(values)}
        with Reporter(every=2, on_report=reports.append, **places, **options) as reporter:
            for _ in range(2):
                reporter.log("loss", 1.0, weight=100)
                clock.now += 0.25
                with reporter.paused(), reporter.paused():
                    clock.now += 60
                reporter.step()
    return written, reports[0].values, reports[0].mfu, "25.0% MFU" in "".join(lines)


SPEEDS = {"speed/steps_per_second": 4, "speed/tokens_per_second": 800}


@pytest.mark.parametrize(
    ("options", "speeds", "mfu"),
    [
        ({"tokens": "loss"}, {}, None),
        ({"log_speed": True}, {"speed/steps_per_second": 4}, None),
        ({"log_speed": True, "tokens": "loss"}, SPEEDS, None),
        ({"tokens": "loss", "flops_per_token": 5, "peak_flops": 8000}, {**SPEEDS, "speed/mfu": 0.25}, 0.25),
    ],
)
def test_the_writer_gets_the_speeds_on_request(ranks, options, speeds, mfu):
    assert ranks(2, train, options)[0] == ([{"loss": 1, **speeds}], {"loss": 1}, mfu, mfu is not None)


@pytest.mark.parametrize(
    "options",
    [
        {"flops_per_token": 1, "tokens": "loss"},
        {"flops_per_token": 1, "peak_flops": 1},
        {"flops_per_token": 1, "peak_flops": 0, "tokens": "loss"},
        {"flops_per_token": "6e9", "peak_flops": 1, "tokens": "loss"},
        {"log_speed": "yes"},
    ],
)
def test_options_that_make_no_sense(options):
    with pytest.raises((TypeError, ValueError), match=r"flops|log_speed"):
        Reporter(every=1, **options)


@pytest.mark.parametrize("is_logged", [True, False])
def test_after_a_rollback_only_the_steps_since_count(monkeypatch, is_logged):
    clock, reports, loss = stopped_clock(monkeypatch), [], None if is_logged else dm.MeanLoss(name="loss")

    def step(tokens):
        reporter.log("loss", 1.0, weight=tokens) if is_logged else loss.update(1.0, tokens)
        clock.now += 1
        reporter.step()

    with Reporter(loss, every=3, tokens="loss", on_report=reports.append) as reporter:
        step(1000)
        saved = GlobalState(reporter).state_dict()
        step(500)
        with reporter.paused():
            clock.now += 60
            GlobalState(reporter).load_state_dict(saved)
        step(10)
        step(10)
    assert [(report.step, report.steps_per_second, report.tokens_per_second) for report in reports] == [(3, 1, 10)]


def skip_values(rank):
    members = {"mean": dm.MeanLoss, "most": dm.Maximum, "total": dm.Total}
    metrics = dm.MetricCollection({name: kind(nonfinite="skip") for name, kind in members.items()}, prefix="a/")
    with log_lines() as lines, Reporter(metrics, every=1) as reporter:
        for values in ([1.0, math.nan], [1.0], [math.inf][rank:]):
            metrics.update([2.0, *values])
            reporter.step()
    return [line for line in lines if "leaves out" in line]


def test_a_report_says_how_many_values_were_skipped(ranks):
    counts = ", ".join(f"{{1}} from 'a/{name}'" for name in ("mean", "most", "total"))
    line = "The report at step {0} leaves out NaN or infinite values: " + counts + "."
    assert ranks(2, skip_values) == [[line.format(1, 2), line.format(3, 1)], []]
