"""`group=` as a list of names, one for each sample."""

import pytest
import torch
from torch.utils.data import default_collate

from ddp_metrics import GroupedMean, MeanLoss, MetricCollection
from tests.support.specimens import floats

LOSSES = [[1.0, 3.0, 50.0], [5.0, 7.0, 9.0], [8.0, 50.0, 50.0]]
NAMES = ["web", "code", "web"]


@pytest.mark.parametrize("column", [list, tuple, default_collate])
def test_a_value_for_each_sample(column):
    assert floats(GroupedMean(["code", "web"])(torch.tensor([1.0, 7.0, 3.0]), group=column(NAMES))) == {
        "code": 7,
        "web": 2,
    }


def test_a_name_covers_its_row_even_in_a_square_batch(backend):
    metric, losses = GroupedMean(["code", "web"]), backend.tensor(LOSSES)
    mask = losses < 50
    with backend.no_sync(reads_on_cpu=True):
        metric.update(losses, mask, group=NAMES)
    assert floats(metric.compute()) == {"code": 7, "web": 4}


def test_through_a_collection():
    metrics, losses = MetricCollection({"all": MeanLoss(), "by": GroupedMean(["code", "web"])}), torch.tensor(LOSSES)
    metrics.update(losses, losses < 50, group=NAMES)
    metrics.update_each({"by": torch.tensor([9.0])}, group=["web"])
    assert floats(metrics.compute()) == {"all": 5.5, "by/code": 7, "by/web": 5.25}


@pytest.mark.parametrize(
    ("names", "message"),
    [(["web", "maths", "web"], "maths"), (["web", "code"], "group"), (["web"], "group"), ([], "group")],
)
def test_a_bad_list_changes_nothing(names, message):
    metric = GroupedMean(["code", "web"])
    metric.update(torch.tensor([1.0, 2.0]), group=["code", "web"])
    with pytest.raises(ValueError, match=message):
        metric.update(torch.tensor(LOSSES), group=names)
    assert floats(metric.compute()) == {"code": 1, "web": 2}


def test_numbered_groups_have_no_names():
    with pytest.raises((TypeError, ValueError), match="group"):
        GroupedMean(2).update(torch.ones(3), group=NAMES)
