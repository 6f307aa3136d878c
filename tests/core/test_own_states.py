"""The states of a metric of your own, on one process."""

import pytest
import torch
import torchmetrics

from ddp_metrics import ExactMetric
from tests.core.own_metrics import ASSIGNMENTS, InPlace, OneState, Products, Range, Reassigned, WordErrorRate
from tests.support.specimens import floats

every_assignment = pytest.mark.parametrize("kind", ASSIGNMENTS)


@pytest.mark.parametrize(
    ("declared", "kept"),
    [(each, torch.float64) for each in (torch.float16, torch.bfloat16, torch.float32, torch.float64)]
    + [(each, torch.int64) for each in (torch.uint8, torch.int32, torch.int64)],
)
def test_states_are_wide(declared, kept):
    metric = InPlace()
    metric.add_state("other", torch.zeros(2, dtype=declared), dist_reduce_fx="sum")
    assert metric.other.dtype is kept
    metric.other = torch.ones(2, dtype=declared)
    assert (metric.other.dtype, metric.other.tolist()) == (kept, [1, 1])
    metric.reset()
    assert (metric.other.dtype, metric.other.tolist()) == (kept, [0, 0])


@every_assignment
@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize(("default", "large"), [(0.0, 2.0**40), (0, 2**60)])
def test_each_assignment_adds_exactly(kind, method, default, large):
    metric = kind(default)
    for value in (large, torch.tensor(1, dtype=torch.int8), torch.tensor(1, dtype=torch.tensor(default).dtype), 1):
        getattr(metric, method)(value)
    assert metric.compute().item() == large + 3
    metric.reset()
    metric.update(2)
    assert metric.compute() == 2


def test_a_narrow_vector_does_not_narrow_a_scalar_state():
    # torch's promotion lets a tensor with dimensions win over one without.
    metric = Reassigned()
    for value in (256, 1, 1):
        metric.update(torch.tensor([value, 1], dtype=torch.bfloat16))
    assert (metric.compute().tolist(), metric.compute().dtype) == ([258, 3], torch.float64)


@every_assignment
@pytest.mark.parametrize("method", ["update", "forward"])
def test_no_state_holds_a_graph(kind, method):
    metric, weight = kind(), torch.tensor(2.0, requires_grad=True)
    for _ in range(2):
        getattr(metric, method)(loss := weight * 3)
        loss.backward()
    assert (metric.held.requires_grad, metric.compute().item(), weight.grad.item()) == (False, 12, 6)


def test_no_list_holds_a_graph():
    metric, weight = Products(), torch.tensor([2.0], requires_grad=True)
    metric.update(weight * 3, weight)
    assert [each.requires_grad for each in metric.left + metric.right] == [False, False]


@every_assignment
@pytest.mark.parametrize("value", [0.5, torch.tensor(0.5)], ids=["number", "tensor"])
def test_floats_for_an_integer_state_say_to_declare_a_float(kind, value):
    metric = kind(0)
    metric.update(3)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=r"0\.0"):
        metric.update(value)
    assert metric.compute() == 3


def test_a_mean_over_ranks_is_refused_with_its_cures():
    with pytest.raises(ValueError, match="mean") as refusal:
        InPlace(reduction="mean")
    assert [word for word in ("sum", "count", "max") if word not in str(refusal.value)] == []


class Differences(OneState):
    def update(self, value):
        old = self.held
        self.held = self.held + value
        self.steps = [*getattr(self, "steps", []), (self.held - old).item()]


def test_a_state_that_was_read_before_a_reassignment_keeps_its_value():
    metric = Differences()
    metric.update(2.0)
    metric.update(5.0)
    assert (metric.steps, metric.compute()) == ([2, 5], 7)


def test_two_states_can_be_swapped():
    metric = WordErrorRate()
    metric.update(1, 4)
    metric.errors, metric.words = metric.words, metric.errors
    assert metric.compute() == 4


class Latest(OneState):
    def update(self, value):
        self.held = value
        self.held += 1


def test_an_assigned_input_is_neither_changed_nor_shared():
    metric, value = Latest(), torch.tensor(2.0, dtype=torch.float64)
    metric.update(value)
    assert value == 2
    value.zero_()
    assert metric.compute() == 3


@every_assignment
def test_a_held_state_survives_a_reset_and_what_follows(kind):
    metric = kind()
    metric.update(6.0)
    held = metric.metric_state
    metric.reset()
    metric.update(1.0)
    assert (held["held"].sum(), metric.compute()) == (6, 1)


def test_a_reset_undoes_growth():
    metric = Reassigned()
    metric.update(torch.ones(3))
    metric.reset()
    metric.update(torch.ones(2))
    assert metric.compute().tolist() == [1, 1]


CASTS = {
    "to": lambda model: model.to(torch.bfloat16),
    "half": lambda model: model.half(),
    "float": lambda model: model.float(),
    "type": lambda model: model.type(torch.float16),
    "set_dtype": lambda model: model[0].set_dtype(torch.bfloat16),
}


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("default", [0.0, 0])
def test_states_survive_a_cast(cast, default):
    model = torch.nn.ModuleList([metric := InPlace(default)])
    metric.update(2**30 + 1)
    CASTS[cast](model)
    metric.update(1)
    assert metric.compute().item() == 2**30 + 2
    metric.reset()
    metric.update(2**30 + 1)
    assert metric.compute().item() == 2**30 + 1


@every_assignment
@pytest.mark.parametrize("last", ["build", "update", "call", "compute", "reset", "load"])
def test_inference_mode_leaves_it_usable(kind, last):
    with torch.inference_mode():
        metric = kind()
        {
            "build": lambda: None,
            "update": lambda: metric.update(torch.tensor(0.0)),
            "call": lambda: metric(torch.tensor(0.0)),
            "compute": metric.compute,
            "reset": metric.reset,
            "load": lambda: metric.load_global_state_dict(metric.global_state_dict()),
        }[last]()
    metric.update(torch.tensor(2.0))
    assert metric.compute() == 2
    metric.reset()
    assert metric.compute() == 0


def test_a_state_that_grew_under_inference_mode_can_be_changed_in_place():
    metric = Reassigned()
    with torch.inference_mode():
        metric.update(torch.ones(2))
    metric.held += 1
    assert metric.compute().tolist() == [2, 2]


@every_assignment
@pytest.mark.parametrize("materialize", [False, True])
def test_built_on_meta(kind, materialize):
    with torch.device("meta"):
        model = torch.nn.ModuleList([metric := kind()])
    if materialize:
        model.to_empty(device="cpu")
    metric.update(512)
    metric.update(torch.tensor(1.0))
    assert metric.compute() == 513


def test_extremes_that_were_built_on_meta_start_from_their_defaults():
    # A default on the meta device has no value to keep, so these name the CPU.
    class Bounded(Range):
        def __init__(self):
            ExactMetric.__init__(self)
            self.add_state("high", torch.tensor(-torch.inf, device="cpu"), dist_reduce_fx="max")
            self.add_state("low", torch.tensor(torch.inf, device="cpu"), dist_reduce_fx="min")

    with torch.device("meta"):
        metric = Bounded()
    metric.to_empty(device="cpu").update(torch.tensor(-3.0))
    assert floats(metric.compute()) == {"high": -3, "low": -3}


@pytest.mark.sweep
@every_assignment
@pytest.mark.parametrize("default", [0.0, 0])
def test_a_compiled_update(kind, default):
    torch._dynamo.reset()
    metric, one = kind(default), torch.tensor(default) + 1
    step = torch.compile(lambda value: metric.update(value), backend="aot_eager", fullgraph=True)
    for _ in range(2):
        step(one)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(10):
            step(one)
        assert metric.compute() == 12
        metric.reset()
        step(one)
    metric.update(one)
    assert metric.compute() == 2


class ByMethod(OneState):
    def update(self, value):
        self.held.add_(value)


def test_a_compiled_write_that_is_not_assigned_back_is_kept():
    # On a plain 0-dim float64 tensor, torch.compile loses it.
    torch._dynamo.reset()
    metric = ByMethod()
    step = torch.compile(lambda value: metric.update(value), backend="aot_eager", fullgraph=True)
    for _ in range(5):
        step(torch.tensor(1.0))
    assert metric.compute() == 5


def doubling(base, is_full):
    class Doubling(base):
        """Its update reads the state, so it matters which state a call gives it."""

        full_state_update = is_full

        def __init__(self):
            super().__init__()
            self.add_state("held", torch.tensor(0.0), dist_reduce_fx="sum")

        def update(self, value):
            self.held = 2 * self.held + value

        def compute(self):
            return self.held

    metric = Doubling()
    return [metric(value).item() for value in (1.0, 2.0, 3.0)], metric.compute().item(), metric.update_count


@pytest.mark.parametrize(("is_full", "total"), [(True, 11), (None, 11), (False, 6)])
def test_full_state_update_is_as_in_torchmetrics(is_full, total):
    assert doubling(ExactMetric, is_full) == doubling(torchmetrics.Metric, is_full) == ([1, 2, 3], total, 3)
