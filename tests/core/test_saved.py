from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torchmetrics.classification import BinaryAccuracy

from ddp_metrics import GroupedMean, KeyedMean, MeanLoss, MetricCollection, Perplexity, Total, WindowedMean
from tests.support.specimens import RESUMABLE, SPECIMENS, floats

# Written once by the release that introduced the version, and never again: they stand for users' files.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version_1"


@pytest.mark.parametrize("kind", RESUMABLE)
def test_version_1_files_open(kind):
    metric = SPECIMENS[kind].build()
    metric.load_global_state_dict(torch.load(VERSION_1 / f"{kind}.pt", weights_only=True))
    assert floats(metric.compute()) == pytest.approx(SPECIMENS[kind].expected([[1, 2, 3]]), rel=1e-12)
    SPECIMENS[kind].feed(metric, [4])
    assert floats(metric.compute()) == pytest.approx(SPECIMENS[kind].expected([[1, 2, 3, 4]]), rel=1e-12)


def test_a_version_1_rank_spread_opens_as_empty():
    specimen = SPECIMENS["RankSpread"]
    metric = specimen.feed(specimen.build(), [9])
    metric.load_global_state_dict(torch.load(VERSION_1 / "RankSpread.pt", weights_only=True))
    assert floats(specimen.feed(metric, [4]).compute()) == pytest.approx(specimen.expected([[4]]), rel=1e-12)


def mixed():
    return MetricCollection({"loss": MeanLoss(), "accuracy": BinaryAccuracy(), "seen": torchmetrics.CatMetric()})


def add(metrics, loss, correct):
    metrics["loss"].update(loss)
    metrics["seen"].update(loss)
    metrics["accuracy"].update(torch.tensor([1]), torch.tensor([int(correct)]))


def test_a_version_1_collection_opens():
    metrics = mixed()
    metrics.load_global_state_dict(torch.load(VERSION_1 / "MetricCollection.pt", weights_only=True))
    assert floats(metrics.compute()) == {"loss": 2, "accuracy": 0.5, "seen": [1, 3]}


def save_mixed(rank, path):
    metrics = mixed()
    for loss in [[1.0], [3.0, 3.0]][rank]:
        add(metrics, loss, correct=rank)
    state = metrics.global_state_dict()
    if rank == 0:
        torch.save(state, path)


def resume_mixed(rank, path, adding):
    metrics = mixed()
    metrics.load_global_state_dict(torch.load(path, weights_only=True))
    if rank == adding:
        add(metrics, 5.0, correct=True)
    return metrics.compute(), metrics["loss"].totals().count


@pytest.mark.parametrize("size", [1, 3])
def test_totals_count_once_after_resuming(ranks, tmp_path, size):
    ranks(2, save_mixed, tmp_path / "state.pt")
    expected = {"loss": 3, "accuracy": 0.75, "seen": [1, 3, 3, 5]}, 4
    assert ranks(size, resume_mixed, tmp_path / "state.pt", size - 1) == [expected] * size


class Lengths(torchmetrics.Metric):
    """Its list keeps its tensors from travelling with those of other members."""

    def __init__(self):
        super().__init__()
        self.add_state("each", [], dist_reduce_fx="cat")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("longest", torch.tensor(0), dist_reduce_fx="max")

    def update(self, length):
        self.each.append(torch.tensor([length]))
        self.total, self.longest = self.total + length, self.longest.clamp(min=length)

    def compute(self):
        return self.total


def save_lengths(rank):
    metrics = MetricCollection([Lengths()])
    metrics.update([2, 7, 4][rank])
    return metrics.global_state_dict()["members"]["Lengths"]["states"]


def test_a_stock_member_with_a_list_saves_the_tensors_of_every_rank(ranks):
    assert ranks(3, save_lengths) == [{"each": [[2], [7], [4]], "total": 13, "longest": 7}] * 3


def resume_in_a_subgroup(rank):
    group = [dist.new_group(members) for members in ([0], [1, 2])][rank > 0]
    saved, resumed = (
        MetricCollection({"ours": Total(), "stock": torchmetrics.SumMetric()}, process_group=group) for _ in range(2)
    )
    saved.update(1.0 + rank)
    resumed.load_global_state_dict(saved.global_state_dict())
    return resumed.compute()


def test_the_first_rank_of_each_group_takes_the_totals(ranks):
    assert ranks(3, resume_in_a_subgroup) == [{"ours": total, "stock": total} for total in (1, 5, 5)]


def with_changes(metric, **changes):
    return {**metric.global_state_dict(), **changes}


@pytest.mark.parametrize(
    ("metric", "state", "message"),
    [
        (MeanLoss(), with_changes(Perplexity()), "saved by Perplexity, and cannot be loaded into MeanLoss"),
        (MeanLoss(), with_changes(MeanLoss(), version=2), "MeanLoss has format version 2"),
        (MeanLoss(), {"sum": torch.ones(1)}, "needs a dict from `global_state_dict"),
        (MeanLoss(), None, "got None"),
        (MeanLoss(), with_changes(MeanLoss(), states={"sum": torch.ones(1)}), "state 'count', got None"),
        (WindowedMean(2), with_changes(WindowedMean(3)), "WindowedMean has the shape {'window': 3}"),
        (GroupedMean(["a", "b"]), with_changes(GroupedMean(["b", "a"])), r"\['b', 'a'\]"),
        (KeyedMean(), with_changes(KeyedMean(), keys=["a"]), r"shape \[1\] as its state 'sum'"),
        (MetricCollection([Total()]), with_changes(Total()), "saved by Total"),
        (MetricCollection([Total()]), with_changes(MetricCollection([MeanLoss()])), r"members \['MeanLoss'\]"),
    ],
)
def test_refused_by_name(metric, state, message):
    with pytest.raises(ValueError, match=message):
        metric.load_global_state_dict(state)


def test_nothing_is_half_loaded():
    metrics = mixed()
    state = deepcopy(metrics.global_state_dict())
    state["members"]["seen"]["states"]["value"] = torch.ones(1)
    add(metrics, 2.0, correct=True)
    with pytest.raises(ValueError, match="Member 'seen': The saved CatMetric needs a list"):
        metrics.load_global_state_dict(state)
    assert floats(metrics.compute()) == {"loss": 2, "accuracy": 1, "seen": 2}


def test_a_member_that_cannot_be_restored_is_refused():
    with pytest.raises(ValueError, match=r"Member 'r' \(PearsonCorrCoef\)"):
        MetricCollection({"r": torchmetrics.PearsonCorrCoef()}).global_state_dict()


def through_distributed_checkpoint(rank, folder):
    import torch.distributed.checkpoint as checkpoint

    metric, resumed = MeanLoss(), MeanLoss()
    metric.update(1 + 2 * rank, 1 + 2 * rank)
    checkpoint.save({"metric": metric.global_state_dict()}, checkpoint_id=folder)
    state = {"metric": resumed.global_state_dict()}
    checkpoint.load(state, checkpoint_id=folder)
    resumed.load_global_state_dict(state["metric"])
    return resumed.totals()


def test_torch_distributed_checkpoint(ranks, tmp_path):
    assert ranks(2, through_distributed_checkpoint, tmp_path) == [(10, 4, 0)] * 2


@pytest.mark.parametrize("version", [0, -1])
def test_a_version_that_no_release_has_written_is_refused(version):
    with pytest.raises(ValueError, match='with a "version"'):
        MeanLoss().load_global_state_dict({**MeanLoss().global_state_dict(), "version": version})
