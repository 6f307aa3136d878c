"""Mistakes are refused where they are made."""

from contextlib import suppress
from importlib import import_module

import pytest
import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from ddp_metrics import MeanLoss
from ddp_metrics.lightning import ExactLogging
from tests.lightning.test_exact_against_stock import both_packages, fitted, scripted

REFUSALS = (TypeError, ValueError, MisconfigurationException)


@both_packages
def test_the_bases_in_the_other_order(package):
    with pytest.raises(TypeError, match="ExactLogging"):
        type("Model", (import_module(package).LightningModule, ExactLogging), {})


@pytest.mark.parametrize(
    ("value", "options", "error", "cause"),
    [
        ("text", {}, REFUSALS, "str"),
        (None, {}, REFUSALS, "None"),
        ({"a": 1.0}, {}, REFUSALS, "dict"),
        (torch.tensor(1j), {}, REFUSALS, "complex"),
        (1.0, {"weight": "many"}, REFUSALS, "weight"),
        (1.0, {"weight": -1}, ValueError, "weight"),
        (torch.ones(2), {"weight": torch.ones(3)}, ValueError, "shape"),
        (1.0, {"transform": 3}, REFUSALS, "transform"),
        (1.0, {"weight": 1, "reduce_fx": "median"}, REFUSALS, "reduce_fx"),
        (1.0, {"weight": 1, "on_step": False, "on_epoch": False}, REFUSALS, "on_step"),
        (1.0, {"weight": 1, "rank_zero_only": True}, ValueError, "rank_zero_only"),
        (1.0, {"transform": torch.exp, "enable_graph": True}, ValueError, "enable_graph"),
        ("metric", {"weight": 1}, ValueError, "weight"),
        ("metric", {"transform": torch.exp}, ValueError, "transform"),
        (MeanLoss(), {}, REFUSALS, "attribute"),
    ],
)
def test_bad_input_raises_at_the_call_with_the_key_and_the_cause(value, options, error, cause):
    def train(module, batch):
        with pytest.raises(error, match=cause) as caught:
            module.log("my_key", getattr(module, str(value), value), **options)
        assert "my_key" in str(caught.value)
        module.log("good", 1.0)

    assert fitted(train, [0], members={"metric": MeanLoss()}) == {"good": [(0, 1)]}


def test_a_key_that_changes_its_reduction():
    with pytest.raises(REFUSALS, match="my_key"):
        fitted(lambda module, batch: module.log("my_key", 1.0, reduce_fx=batch), ["mean", "sum"])


def test_an_epoch_mean_needs_a_batch_size():
    with pytest.raises(REFUSALS, match="batch_size"):
        fitted(lambda module, batch: module.log("my_key", 1.0, on_epoch=True), [object()])


@pytest.mark.parametrize(("hook", "options"), [("on_fit_start", {}), ("on_train_epoch_end", {"on_step": True})])
def test_a_hook_that_may_not_log_so(hook, options):
    with pytest.raises(MisconfigurationException, match=hook):
        fitted(None, [0], members={hook: lambda module: module.log("my_key", 1.0, **options)})


@both_packages
def test_a_lightning_whose_internals_have_moved(monkeypatch, package):
    connector = import_module(f"{package}.trainer.connectors.logger_connector.logger_connector")._LoggerConnector
    monkeypatch.delattr(connector, "update_train_step_metrics")
    with pytest.raises(RuntimeError, match="this version of Lightning"):
        fitted(lambda module, batch: pytest.fail("a step ran"), [0], package)


@both_packages
def test_a_lightning_that_is_too_old(monkeypatch, package):
    monkeypatch.setattr(import_module(package), "__version__", "2.4.0")
    with pytest.raises(RuntimeError, match=r"needs Lightning 2\.5 or later, and this is 2\.4\.0"):
        fitted(lambda module, batch: pytest.fail("a step ran"), [0], package)


def test_a_weight_in_an_inner_module_needs_the_mixin_in_the_outer_one():
    def train(module, batch):
        module.inner._current_fx_name = module._current_fx_name
        module.inner.log("x", torch.tensor(5.0), weight=2)

    with pytest.raises(ValueError, match="Put ExactLogging first in Scripted"):
        fitted(train, [0], members={"mixins": (), "inner": scripted()})


def test_bad_input_does_not_cost_the_step_before_its_value():
    def train(module, batch):
        with suppress(ValueError):
            module.log("x", 5.0, weight=batch)

    assert fitted(train, [1, -1], log_every_n_steps=2) == {"x": [(1, 5)]}
