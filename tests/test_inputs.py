from fractions import Fraction
from math import inf, nan

import numpy as np
import pytest
import torch

from ddp_metrics import MeanLoss

ones = torch.ones


@pytest.mark.parametrize(
    ("value", "weight", "total", "count"),
    [
        (2, None, 2, 1),
        (True, 3, 3, 3),
        ([1.0, 3], (1, 2), 7, 3),
        (np.float32(2), np.int64(3), 6, 3),
        (Fraction(1, 2), np.True_, 0.5, 1),
        (np.array(2.0), np.array([1, 0, 1]), 4, 2),
        (np.array([3.0, 1.0])[::-1], np.array([3, 1]), 6, 4),
        (torch.nn.Parameter(torch.tensor(2.0)), 3, 6, 3),
        (torch.tensor([[2.0]]), ones(5), 10, 5),
        (torch.tensor([[1.0, 3.0]]), ones(1, 1), 4, 2),
    ],
)
def test_accepted(value, weight, total, count):
    metric = MeanLoss()
    metric.update(value, weight)
    assert metric.totals() == (total, count, 0)


@pytest.mark.parametrize(
    ("value", "weight", "error", "message"),
    [
        (torch.tensor([1.0, 3.0]), 2, ValueError, "Pass the mean .* or drop the count"),
        (torch.tensor([1.0, 3.0]), torch.tensor(2), ValueError, "Pass the mean .* or drop the count"),
        (ones(2, 2), ones(2), ValueError, r"weight\[:, None\]"),
        (ones(2, 3, 4), ones(2), ValueError, r"weight\[:, None, None\]"),
        (ones(2, 3), ones(3), ValueError, r"`weight` has shape \[3\].*\[2, 3\]"),
        (ones(2, 1), ones(2, 3), ValueError, r"`weight` has shape \[2, 3\]"),
        (1.0, -1, ValueError, "`weight` .* got -1"),
        (1.0, nan, ValueError, "`weight` .* got nan"),
        (1.0, np.float32(inf), ValueError, "`weight` .*inf"),
        (None, None, TypeError, "`value` .* got None"),
        ("1.5", None, TypeError, "`value` .* got str '1.5'"),
        (1.0, "2", TypeError, "`weight` .* got str '2'"),
        (["1.0"], None, TypeError, "`value` .* got list"),
        (1j, None, TypeError, "`value` .* got complex"),
        (np.array([1j]), None, TypeError, "`value` .* complex128"),
        (torch.tensor(1j), None, TypeError, "`value` .* torch.complex64"),
        (1.0, torch.tensor(1j), TypeError, "`weight` .* torch.complex64"),
        (ones(2).to_sparse(), None, TypeError, "`value` .*sparse"),
    ],
)
@pytest.mark.parametrize("call", ["update", "forward"])
def test_refused_and_nothing_lost(value, weight, error, message, call):
    metric = MeanLoss()
    metric.update(2.0, 3)
    with pytest.raises(error, match=message):
        getattr(metric, call)(value, weight)
    assert metric.totals() == (6, 3, 0)
    assert metric.update_count == 1
