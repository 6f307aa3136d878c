"""An instrument that sees nothing would let every test that uses it pass."""

import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_warn

from tests.support.trainers import PACKAGE, our_warnings
from tests.support.watch import no_host_sync

READS = {
    "item": lambda values: values[0].item(),
    "branch": lambda values: bool(values.any()),
    "tolist": lambda values: values.tolist(),
    "numpy": np.asarray,
    "cpu": lambda values: values.cpu(),
    "mask": lambda values: values[values > 0],
    "nonzero": torch.nonzero,
    "unique": torch.unique,
    "equal": lambda values: torch.equal(values, values),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_is_seen_on_the_cpu(read):
    with pytest.raises(AssertionError, match=f"would wait .* at {__name__}:"), no_host_sync("cpu"):
        READS[read](torch.ones(2))


def test_selecting_on_the_device_is_no_read():
    values = torch.tensor([-1.0, 2.0])
    with no_host_sync("cpu"):
        selected = torch.where(values > 0, values, 0.0)[torch.tensor([1, 0])]
    assert selected.tolist() == [2, 0]


@pytest.mark.parametrize("warn", [warnings.warn, rank_zero_warn])
@pytest.mark.parametrize("stacklevel", [1, 2])
def test_warnings_from_anywhere_in_the_package_are_seen_and_no_others(warn, stacklevel):
    with our_warnings() as messages:
        for path in (PACKAGE / "anywhere.py", PACKAGE.parent / "train.py"):
            exec(compile(f"warn({path.stem!r}, stacklevel={stacklevel})", path, "exec"), {"warn": warn})
    assert messages == ["anywhere"]
