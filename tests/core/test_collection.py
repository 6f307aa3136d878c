from math import e, isnan, nan

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torchmetrics import classification

from ddp_metrics import GroupedMean, LastValue, MeanLoss, MetricCollection, Perplexity, Total, WindowedMean
from tests.support.specimens import floats
from tests.support.watch import collectives


def test_one_input_feeds_members_of_every_kind():
    metrics = MetricCollection(
        {
            "loss": MeanLoss(),
            "finite": MeanLoss(nonfinite="skip"),
            "recent": WindowedMean(1),
            "domain": GroupedMean(["code", "web"]),
            "stock": torchmetrics.SumMetric(nan_strategy="ignore"),
        },
        prefix="val/",
    )
    metrics.update(torch.tensor([nan, 1.0]), group=0)
    step = metrics(value=torch.tensor([3.0]), weight=torch.tensor([3]), group=1)
    assert floats(step) == pytest.approx(dict.fromkeys(step, 3) | {"val/domain/code": nan}, nan_ok=True)
    expected = {"loss": nan, "finite": 2.5, "recent": 3, "domain/code": nan, "domain/web": 3, "stock": 4}
    for result in (metrics.compute(), metrics.compute_local(), metrics.last_computed):
        assert floats(result) == pytest.approx({f"val/{key}": each for key, each in expected.items()}, nan_ok=True)


def test_members_fed_one_by_one_and_together():
    metrics = MetricCollection({"loss": MeanLoss(), "name": Total()})
    metrics["name"].update(10)
    metrics.update(2.0)
    assert metrics.last_computed is None
    metrics["loss"].compute()
    metrics.reset()
    assert floats(metrics.last_computed) == {"loss": 2}
    assert metrics.compute()["name"] == 0


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"group": 7}, ValueError, "Member 'z': `group` must be between"),
        ({}, TypeError, r"Member 'z': GroupedMean.update\(\) missing .* 'group'"),
        ({"group": 0, "mask": 0}, TypeError, "No member .* takes the argument 'mask'"),
    ],
)
def test_a_refused_update_changes_no_member(kwargs, error, message):
    metrics = MetricCollection({"a": WindowedMean(1), "b": torchmetrics.SumMetric(), "z": GroupedMean(2)})
    metrics.update(1.0, group=0)
    with pytest.raises(error, match=message):
        metrics.update(5.0, **kwargs)
    assert (metrics["a"].compute(), metrics["b"].compute()) == (1, 1)


def test_nesting_cloning_and_plotting():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    inner = MetricCollection([Perplexity()], prefix="lm_")
    metrics = MetricCollection({"in": inner, "by": GroupedMean(["a", "b"])}).clone(prefix="val/", postfix="!")
    metrics.update(1.0, group="b")
    expected = {"val/by/a!": nan, "val/by/b!": 1, "val/in_lm_Perplexity!": e}
    assert floats(metrics.compute()) == pytest.approx(expected, nan_ok=True)
    assert isnan(inner.compute()["lm_Perplexity"])
    (_, bars), (_, point) = metrics.plot()
    assert [label.get_text() for label in bars.get_yticklabels()] == ["a", "b"]
    assert point.lines[0].get_ydata().item() == pytest.approx(e)
    pyplot.close("all")


def labelled(rank):
    generator = torch.Generator().manual_seed(rank)
    size = [40, 7, 0][rank]
    return torch.rand(size, 4, generator=generator).softmax(1), torch.randint(0, 4, (size,), generator=generator)


def classify(rank, with_lists):
    scores = {
        name: getattr(classification, f"Multiclass{name}")(4, average="micro" if name == "Accuracy" else "macro")
        for name in ("Precision", "Recall", "F1Score", "Accuracy", *["AUROC"] * with_lists)
    }
    metrics = MetricCollection({**scores, "loss": MeanLoss()})
    if rank < 2:
        metrics["loss"].update(rank)
        for score in scores.values():
            score.update(*labelled(rank))
    with collectives() as issued:
        pending = metrics.compute_async()
        count = issued()
        blocking = metrics.compute()
        metrics.reset()
        before = issued()
        return blocking, pending.result(), count, issued() - before


@pytest.mark.parametrize(("size", "with_lists"), [(3, False), (2, True)])
def test_stock_scores_match_scikit_learn(ranks, size, with_lists):
    sklearn = pytest.importorskip("sklearn.metrics")
    probabilities, target = (torch.cat(each).numpy() for each in zip(labelled(0), labelled(1), strict=True))
    predicted = probabilities.argmax(1)
    scores = sklearn.precision_recall_fscore_support(target, predicted, average="macro")[:3]
    expected = dict(zip(("Precision", "Recall", "F1Score"), scores, strict=True))
    expected |= {"Accuracy": sklearn.accuracy_score(target, predicted), "loss": 0.5}
    if with_lists:
        expected["AUROC"] = sklearn.roc_auc_score(target, probabilities, multi_class="ovr")
    for blocking, later, count, started_by_result in ranks(size, classify, with_lists):
        assert blocking == later == pytest.approx(expected, rel=1e-6)
        assert (count > 1, started_by_result) == (with_lists, 0)


class Counter(torchmetrics.Metric):
    def __init__(self, reduction):
        super().__init__()
        self.add_state("total", torch.tensor(0), dist_reduce_fx=reduction)

    def update(self, amount):
        self.total += amount

    def compute(self):
        return self.total


def stock_reductions(rank):
    members = {"sum": Counter("sum"), "own": Counter(lambda each: each.prod(0)), "all": torchmetrics.CatMetric()}
    members |= {"max": torchmetrics.MaxMetric(), "min": torchmetrics.MinMetric()}
    metrics = MetricCollection({**members, "wrapped": torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())})
    metrics.update(rank + 2)
    metrics["sum"].update([2**62 + 1, -7][rank])
    first = metrics.compute()
    # Only one rank has news, so the other would answer from its cache.
    if rank == 0:
        metrics["own"].update(2)
    return first, metrics.compute()["own"], metrics.compute_local()["wrapped/raw"]


def test_integers_are_exact_and_other_reductions_give_the_stock_result(ranks):
    expected = {"sum": 2**62 - 1, "own": 6, "all": [2, 3], "max": 3, "min": 2}
    expected |= dict.fromkeys(["wrapped/raw", "wrapped/min", "wrapped/max"], 2.5)
    assert ranks(2, stock_reductions) == [(expected, 12, 2), (expected, 12, 3)]


def synced_steps(rank):
    members = [MeanLoss(dist_sync_on_step=True), Total(dist_sync_on_step=True), LastValue()]
    metrics = MetricCollection(members[:: 1 - 2 * rank])
    with collectives() as issued:
        return metrics(1 + 2 * rank, 1 + 2 * rank), metrics["Total"]._forward_cache, issued()


def test_the_call_syncs_its_members_together_in_whatever_order_they_were_listed(ranks):
    assert ranks(2, synced_steps) == [({"MeanLoss": 2.5, "Total": 10, "LastValue": last}, 10, 1) for last in (1, 3)]


def mixed_scopes(rank):
    pair = [dist.new_group(members) for members in ([0, 1], [2])][rank // 2]
    members = {"world": Total(), "pair": Total(process_group=pair)}
    if rank == 0:
        members["mine"] = Total(sync_on_compute=False)
    metrics = MetricCollection(members)
    metrics.update(rank + 1)
    with pytest.raises(ValueError, match="Member 'Total' has another `process_group`"):
        MetricCollection([Total(process_group=pair)], process_group=dist.group.WORLD)
    return metrics.compute()


def test_members_keep_their_own_scope(ranks):
    shared = {"world": 6, "pair": 3}
    assert ranks(3, mixed_scopes) == [{**shared, "mine": 1}, shared, shared]


def rank_list_states(rank):
    metrics = MetricCollection({"auroc": torchmetrics.classification.MulticlassAUROC(2)})
    if rank == 1:
        metrics.update(torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.7, 0.3], [0.2, 0.8]]), torch.tensor([0, 0, 1, 1]))
    return metrics.compute()


def test_a_list_state_that_is_empty_on_one_rank(ranks):
    # Three of the four pairs of a positive and a negative are in order.
    assert ranks(2, rank_list_states) == [{"auroc": 0.75}] * 2


class Extremes(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("highest", torch.full((2,), -torch.inf), dist_reduce_fx="max")
        self.add_state("lowest", torch.full((2,), torch.inf), dist_reduce_fx="min")

    def update(self, values):
        self.highest, self.lowest = self.highest.maximum(values), self.lowest.minimum(values)

    def compute(self):
        return torch.cat([self.highest, self.lowest])


def one_nan_among_extremes(rank, holder):
    metrics = MetricCollection([Extremes()])
    metrics.update(torch.tensor([nan if rank == holder else 7.0, 1.0 + rank]))
    return metrics.compute()["Extremes"]


@pytest.mark.parametrize("holder", [0, 2])
def test_a_nan_among_stock_extremes_reaches_every_rank(ranks, holder):
    assert ranks(3, one_nan_among_extremes, holder) == [pytest.approx([nan, 3, nan, 1], nan_ok=True)] * 3
