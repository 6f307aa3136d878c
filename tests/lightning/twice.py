"""Runs a module without the mixin and with it. If it ends without, it must end with, or name a cure that works."""

from typing import NamedTuple

import pytest
import torch

from ddp_metrics.lightning import ExactLogging
from tests.lightning.test_exact_against_stock import PACKAGES, recording_trainer
from tests.support.trainers import our_warnings


class Outcome(NamedTuple):
    weights: list
    keys: list
    values: dict
    """Those of `callback_metrics`, and whatever the module has put into its `found`."""
    warnings: list


def run(rank, program, mixins, members, *args):
    """`program(mixins, members, *args)` gives a trainer and a module that have run."""
    torch.manual_seed(0)
    with our_warnings() as warnings:
        runner, module = program(mixins, members, *args)
    keys = {*runner.callback_metrics, *getattr(runner.logger, "series", ())}
    values = {key: value.tolist() for key, value in runner.callback_metrics.items()} | getattr(module, "found", {})
    return [[weight.tolist() for weight in module.parameters()], sorted(keys), values, warnings]


def with_and_without(ranks, size, program, *args):
    """Rank 0's outcome with the mixin, or None if that needs `drop_repeats = False`. It checks the weights and keys."""
    without = Outcome(*ranks(size, run, program, (), {}, *args, deadline=40)[0])
    try:
        found, is_cut = ranks(size, run, program, (ExactLogging,), {}, *args, deadline=40), True
    except AssertionError as error:
        if "set `drop_repeats = False`" not in str(error):
            raise
        found, is_cut = ranks(size, run, program, (ExactLogging,), {"drop_repeats": False}, *args, deadline=40), False
    outcome = Outcome(*found[0])
    assert outcome.weights == without.weights
    assert set(outcome.keys) >= set(without.keys)
    return outcome if is_cut else None


def on_one_process(program, *args):
    return Outcome(*run(0, program, (), {}, *args))


def fit(module, train_loader, val_loader, package=PACKAGES[0], **options):
    runner = recording_trainer(package, **options)
    runner.fit(module, train_loader, val_loader)
    return runner, module


def close_to(expected):
    return pytest.approx(expected, rel=3e-4, abs=1e-5, nan_ok=True)
