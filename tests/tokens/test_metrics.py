"""What is particular to the metrics that take logits. `test_contract.py` checks what they share with all others."""

import pickle
from math import inf, isnan, log, nan
from pathlib import Path

import pytest
import torch

from ddp_metrics import MeanLoss, MetricCollection, TokenAccuracy, TokenEntropy, TokenLoss
from ddp_metrics.kernels import logits_dispatch
from tests.support.specimens import floats
from tests.tokens.reference import all_five, expected_five, expected_statistics, sample

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|divide by zero) encountered:RuntimeWarning")


def batch():
    logits, target = sample(2, 5, 12, scale=1.0)
    target[0, 1] = -100
    return logits, target


def right(logits, target):
    return pytest.approx(expected_five(logits, target), rel=1e-6)


@pytest.fixture
def passes(monkeypatch):
    """What each pass over logits was asked for."""
    asked, original = [], logits_dispatch._statistics
    monkeypatch.setattr(logits_dispatch, "_statistics", lambda *args: asked.append([*args[-1]]) or original(*args))
    return asked


ROUTES = {
    "update": lambda metrics, logits, target: metrics.update(logits, target),
    "keywords": lambda metrics, logits, target: metrics.update(logits, target=target),
    "call": lambda metrics, logits, target: metrics(preds=logits, target=target),
    "each": lambda metrics, logits, target: metrics.update_each(dict.fromkeys(metrics, (logits, target))),
    "each a view": lambda metrics, logits, target: metrics.update_each(
        {key: (logits[:], target[:]) for key in metrics}  # noqa: C420 - each gets views of its own
    ),
    "each by keyword": lambda metrics, logits, target: metrics.update_each(
        dict.fromkeys(metrics, logits), target=target
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_collection_reads_the_logits_once(backend, passes, route):
    metrics, inputs = all_five(), [backend.tensor(each) for each in batch()]
    with backend.no_sync(reads_on_cpu=not backend.uses_kernels):
        returned = ROUTES[route](metrics, *inputs)
    assert passes == [["losses", "entropy", "label_rank"]]
    assert floats(metrics.compute()) == right(*batch())
    assert route != "call" or floats(returned) == right(*batch())


@pytest.mark.sweep
def test_a_compiled_collection_reads_them_once_a_step(passes):
    torch._dynamo.reset()
    metrics = all_five()
    step = torch.compile(lambda logits, target: metrics(logits, target), backend="aot_eager", fullgraph=True)
    assert [floats(step(*batch())) for _ in range(2)] == [right(*batch())] * 2
    assert len(passes) == 2


@pytest.mark.parametrize(
    ("names", "wanted"),
    [(["loss", "perplexity"], ["losses"]), (["top1", "top5"], ["label_rank"]), (["entropy"], ["entropy"])],
)
def test_only_what_the_members_need_is_worked_out(passes, names, wanted):
    MetricCollection({name: all_five()[name] for name in names}).update(*batch())
    all_five().update_each(dict.fromkeys(names, batch()))
    assert passes == [wanted] * 2


def test_other_logits_or_labels_get_a_pass_of_their_own(passes):
    logits, target = sample(3, 3, 12)
    inputs = {
        "first": (logits[:2], target[:2]),
        "offset": (logits[1:], target[:2]),
        "labels": (logits[:2], target[1:]),
        "strides": (logits.transpose(0, 1)[:2], target[:2]),
        "memory": ((2 * logits)[:2], target[:2]),
    }
    metrics = MetricCollection({**{key: TokenLoss() for key in inputs}, "other": MeanLoss()})
    metrics.update_each({**inputs, "other": 2.0})
    expected = {key: expected_five(*each)["loss"] for key, each in inputs.items()}
    assert (floats(metrics.compute()), len(passes)) == (pytest.approx({**expected, "other": 2}), 5)


def test_logits_that_change_in_place_are_read_again():
    metrics, (logits, target) = all_five(), batch()
    metrics.update(logits, target)
    assert floats(metrics(logits.neg_(), target)) == right(logits, target)


def test_members_that_ignore_different_labels_share_a_pass(backend, passes):
    logits, target = sample(4, 3)[0], torch.tensor([0, 1, 2, 1])
    metrics = MetricCollection({str(index): TokenLoss(index) for index in (0, 1, None)})
    metrics.update(backend.tensor(logits), backend.tensor(target))
    losses = expected_statistics(logits, target).losses
    expected = {"0": losses[1:].mean().item(), "1": losses[::2].mean().item(), "None": losses.mean().item()}
    assert (floats(metrics.compute()), len(passes)) == (pytest.approx(expected, abs=1e-6), 1)


def test_a_label_that_only_one_member_ignores(backend):
    metrics = MetricCollection({"a": TokenLoss(), "b": TokenEntropy(ignore_index=0)})
    inputs = backend.tensor(torch.zeros(2, 3)), backend.tensor([1, -100])
    if backend.device == "cpu":
        with pytest.raises(ValueError, match=r"Member 'b': .*label -100.*ignore_index=0"):
            metrics.update(*inputs)
        assert [each.update_count for each in metrics.values()] == [0, 0]
    else:
        assert floats(metrics(*inputs)) == pytest.approx({"a": log(3), "b": nan}, nan_ok=True)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((torch.zeros(1, 3), torch.tensor([3])), {}, ValueError, "label 3"),
        ((torch.zeros(1, 3), torch.tensor([0, 0])), {}, ValueError, "do not fit"),
        ((torch.zeros(1, 3),), {}, TypeError, "missing .* 'target'"),
        ((torch.zeros(1, 3),), {"preds": torch.zeros(1, 3)}, TypeError, "multiple values"),
    ],
)
def test_bad_input_changes_no_member(args, kwargs, error, message):
    metrics = all_five()
    metrics.update(*batch())
    with pytest.raises(error, match=f"Member 'entropy': .*{message}"):
        metrics.update(*args, **kwargs)
    assert floats(metrics.compute()) == right(*batch())


def test_beside_a_stock_metric_and_a_subclass_with_its_own_update():
    from torchmetrics.text import Perplexity

    class Shifted(TokenLoss):
        def update(self, preds, target):
            super().update(preds[:, :-1], target[:, 1:])

    logits, target = batch()
    metrics = MetricCollection({"stock": Perplexity(ignore_index=-100), "loss": TokenLoss(), "shifted": Shifted()})
    plain, shifted = expected_five(logits, target), expected_five(logits[:, :-1], target[:, 1:])
    expected = {"stock": plain["perplexity"], "loss": plain["loss"], "shifted": shifted["loss"]}
    assert floats(metrics(logits, target)) == pytest.approx(expected, rel=1e-6)


def test_accuracy_is_that_of_argmax_also_in_ties(backend):
    logits, target = sample(30, 4, scale=0.7)
    logits = logits.round()
    logits[0, 2], logits[1] = inf, -inf
    found = TokenAccuracy()(backend.tensor(logits), backend.tensor(target))
    assert found.item() == (logits.argmax(-1) == target).double().mean().item()


def test_more_guesses_than_classes_always_hit():
    assert TokenAccuracy(top_k=13)(*batch()) == 1


@pytest.mark.parametrize(("kind", "healthy"), [(TokenAccuracy, 1), (TokenEntropy, log(2)), (TokenLoss, log(2))])
def test_skip_hides_a_diverged_token_but_no_bad_label(backend, kind, healthy):
    logits, target = backend.tensor([[0.0, 0.0], [0.0, nan]]), backend.tensor([0, 0])
    assert isnan(kind()(logits, target))
    metric = kind(nonfinite="skip")
    assert (metric(logits, target).item(), metric.totals().nonfinite) == (pytest.approx(healthy), 1)
    if backend.uses_kernels or backend.device != "cpu":
        assert isnan(metric(logits, backend.tensor([0, 2])))


@pytest.mark.parametrize(("top_k", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError), (None, TypeError)])
def test_a_bad_top_k(top_k, error):
    with pytest.raises(error, match="top_k"):
        TokenAccuracy(top_k)


def test_the_hits_of_another_top_k_are_refused():
    with pytest.raises(ValueError, match="top_k"):
        TokenAccuracy(5).load_global_state_dict(TokenAccuracy(1).global_state_dict())


def test_a_perplexity_from_an_old_pickle_joins_the_pass(passes):
    old = pickle.loads((Path(__file__).parents[1] / "fixtures/version_1/pickles/LogitsPerplexity.pkl").read_bytes())
    metrics, expected = MetricCollection({"perplexity": old, "top1": TokenAccuracy()}), expected_five(*batch())
    assert floats(metrics(*batch())) == pytest.approx({key: expected[key] for key in metrics}, rel=1e-6)
    assert passes == [["losses", "label_rank"]]
