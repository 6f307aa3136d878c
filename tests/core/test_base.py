"""The faults of torch and torchmetrics that the base class guards against."""

from math import e, inf, log, nan
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torchmetrics
from torchmetrics.utilities.data import dim_zero_sum
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from ddp_metrics import KeyedMean, LastValue, LogitsPerplexity, MeanLoss, MetricCollection, Perplexity, WindowedMean
from tests.support.programs import python
from tests.support.specimens import floats


def fed(metric, *values):
    for value in values:
        metric.update(value)
    return metric


def test_states_are_registered_sums():
    metric = fed(MeanLoss(), 1.0, 2.0)
    assert floats(metric.metric_state) == {"sum": [3], "count": [2], "nonfinite": [0]}
    assert set(metric._reductions.values()) == {dim_zero_sum}


def test_overflow():
    assert (fed(MeanLoss(), 1000).compute(), fed(Perplexity(), 1000).compute(), Perplexity()(1000)) == (1000, inf, inf)


def test_a_real_nan():
    assert fed(MeanLoss(), 1, nan, 3).compute().isnan()
    assert fed(MeanLoss(nonfinite="skip"), 1, nan, 3).totals() == (4, 2, 1)


def test_a_batch_of_weight_zero_is_nan_and_harmless():
    metric = fed(MeanLoss(), 3)
    assert metric(nan, 0).isnan()
    assert metric.compute() == 3


def test_the_last_value_forgets_a_nan_and_counts_an_empty_step():
    metric = fed(LastValue(), nan, 2)
    assert metric.totals() == (2, 1, 0)
    metric.update(5, 0)
    assert metric.compute().isnan()


def test_long_runs():
    metric = MeanLoss()
    metric.update(torch.tensor(1.0), 2**24)
    assert fed(metric, *[torch.tensor(1.0)] * 1000).totals().count == 16_778_216


@pytest.mark.parametrize(
    "cast",
    [lambda model: model.to(torch.bfloat16), torch.nn.Module.half, lambda model: model[0].set_dtype(torch.float16)],
)
def test_a_cast_module(cast):
    model = torch.nn.ModuleList([MeanLoss()])
    cast(model)
    one = torch.ones((), dtype=torch.bfloat16)
    assert fed(model[0], *[one] * 500, *[3 * one] * 500).compute() == 2
    assert model[0].sum.dtype is model[0].dtype is torch.float64


def test_states_stay_where_they_are():
    metric = fed(MeanLoss(), 1.0)
    address, hashed = metric._tally.data.data_ptr(), hash(metric)
    saved = metric.global_state_dict()
    metric.reset()
    metric.load_global_state_dict(saved)
    metric.merge_state({"sum": torch.tensor([5.0]), "count": torch.tensor([1.0]), "nonfinite": torch.tensor([0.0])})
    metric.to("cpu").share_memory().to_empty(device="cpu")
    metric.count = torch.tensor(3)
    assert (metric._tally.data.data_ptr(), hash(metric)) == (address, hashed)
    assert fed(metric, 2.0).totals() == (8, 4, 0)


def test_load_state_dict_copies_and_drops_the_cache():
    metric = fed(MeanLoss(compute_with_cache=True), 9.0)
    assert metric.compute() is metric.compute()
    state = {
        name: torch.tensor([value], dtype=torch.float16) for name, value in [("sum", 1), ("count", 1), ("nonfinite", 0)]
    }
    metric.load_state_dict(state)
    assert metric.compute() == 1
    assert fed(metric, 2**20 + 1).compute() == 2**19 + 1
    assert state["sum"] == 1


def test_a_state_dict_of_another_shape_loads_nothing():
    metric = fed(MeanLoss(), 9.0)
    with pytest.raises(ValueError, match=r"shape \[1\] as its state 'count'"):
        metric.load_state_dict({"sum": torch.ones(1), "count": torch.ones(2), "nonfinite": torch.ones(1)})
    assert metric.totals() == (9, 1, 0)


def test_processes_that_get_a_pickle_share_no_memory():
    metric = fed(MeanLoss(), 1.0)
    received = ForkingPickler.loads(ForkingPickler.dumps(metric))
    assert (fed(metric, 3.0).compute(), fed(received, 5.0).compute()) == (2, 3)
    assert not metric._tally.data.is_shared()
    assert not received._tally.data.is_shared()


@pytest.mark.parametrize("collection", [torchmetrics.MetricCollection, MetricCollection])
def test_members_are_never_merged(collection):
    metrics = collection({"last": LastValue(), "mean": MeanLoss(), "perplexity": Perplexity()})
    metrics.update(1.0)
    metrics(2.0)
    metrics.update(6.0)
    assert floats(metrics.compute()) == pytest.approx({"last": 6, "mean": 3, "perplexity": e**3})

    metrics = collection({"all": LogitsPerplexity(), "some": LogitsPerplexity(ignore_index=0)})
    for label in (1, 0):
        metrics.update(torch.tensor([[log(0.75), log(0.25)]]), torch.tensor([label]))
    assert floats(metrics.compute()) == pytest.approx({"all": (16 / 3) ** 0.5, "some": 4})


def test_members_that_the_user_groups_count_once():
    metrics = torchmetrics.MetricCollection({"a": MeanLoss(), "b": Perplexity()}, compute_groups=[["a", "b"]])
    metrics.update(1.0)
    metrics(4.0)
    assert floats(metrics.compute()) == pytest.approx({"a": 2.5, "b": e**2.5})


def test_arithmetic_on_metrics():
    doubled = MeanLoss() * 2
    assert fed(doubled, 1.0, 2.0).compute() == 3


def test_merging_another_kind_is_refused():
    with pytest.raises(ValueError, match=r"Cannot merge Perplexity\(\) into MeanLoss\(\)"):
        MeanLoss().merge_state(Perplexity())
    with pytest.raises(ValueError, match=r"WindowedMean\(window=3\) into WindowedMean\(window=2\)"):
        WindowedMean(2).merge_state(WindowedMean(3))


def test_a_custom_gather():
    options = {
        "dist_sync_fn": lambda tensor, group: [tensor, torch.ones_like(tensor)],
        "distributed_available_fn": lambda: True,
    }
    metric = fed(MeanLoss(**options), 5.0)
    assert metric.compute() == 3
    metric.sync()
    with pytest.raises(TorchMetricsUserError, match="unsync"):
        metric.update(1.0)
    metric.unsync()
    assert metric.compute_local() == 5


def test_a_subclass_keeps_its_update_and_compute_in_a_collection():
    class Rmse(MeanLoss):
        def update(self, value):
            super().update(value**2)

        def compute(self):
            return super().compute().sqrt()

    assert floats(fed(MetricCollection([Rmse(), MeanLoss()]), 1.0, 7.0).compute()) == {"Rmse": 5, "MeanLoss": 4}
    with pytest.raises(ValueError, match=r"has the states \['sum', 'count', 'nonfinite'\] already"):
        Rmse().add_state("count", torch.zeros(1), "sum")


def test_compute_inside_a_compiled_function():
    torch._dynamo.reset()
    metric = MeanLoss()
    step = torch.compile(lambda loss: fed(metric, loss).compute() + 1, backend="eager")
    assert [step(torch.tensor(loss)).item() for loss in (1.0, 3.0)] == [2, 3]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"nonfinite": "ignore"}, ValueError),
        ({"transform": "exp"}, TypeError),
        ({"check_ranks": "no"}, TypeError),
        ({"sync_timeout": 0}, ValueError),
        ({"sync_timeout": nan}, ValueError),
        ({"sync_timeout": "5"}, TypeError),
        ({"name": 3}, TypeError),
        ({"nan_strategy": "warn"}, ValueError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        MeanLoss(**options)


@pytest.mark.sweep
def test_import_and_use_on_the_cpu_load_no_optional_package():
    # torchmetrics 1.7 itself imports Triton, by way of transformers if that is installed.
    code = "import sys, torchmetrics; before = {*sys.modules}; import ddp_metrics; "
    code += "m = ddp_metrics.MeanLoss(); m(1); m.compute(); print(*sys.modules.keys() - before)"
    optional = {"triton", "lightning", "pytorch_lightning", "transformers", "accelerate"}
    assert not optional & set(python("-c", code).stdout.split())


@pytest.mark.parametrize("reset", [False, True])
def test_a_table_made_by_a_compiled_step_under_inference_mode_stays_writable(reset):
    terms = KeyedMean()
    with torch.inference_mode():
        torch.compile(lambda loss: terms.update({"ce": loss}), backend="aot_eager")(torch.tensor(1.0))
    if reset:
        terms.reset()
    terms.update({"ce": torch.tensor(3.0)})
    assert terms.compute() == {"ce": 3 if reset else 2}
