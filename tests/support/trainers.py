"""Real Trainers, on one process or on the ranks of the `ranks` fixture."""

import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_stack

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import ddp_metrics

PACKAGE = Path(ddp_metrics.__file__).parent
# Python's own modules, then those that hold the `rank_zero_warn` of Lightning and of torchmetrics.
WARNING_RELAYS = ("warnings", "_py_warnings", "rank_zero", "prints")


def trainer(package=pl, **options):
    size = dist.get_world_size() if dist.is_initialized() else 1
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    defaults = {"strategy": "ddp" if size > 1 else "auto", "max_epochs": 1, "num_sanity_val_steps": 0, **quiet}
    return package.Trainer(accelerator="cpu", devices=size, **{**defaults, **options})


def own_batches(batches):
    """A loader of exactly these batches, which Lightning does not shard."""
    return DataLoader(batches, batch_size=None, sampler=DistributedSampler(batches, 1, 0, False), collate_fn=unchanged)


def unchanged(batch):
    return batch


class Idle(pl.LightningModule):
    """Learns nothing. Subclasses look at each batch in `observe`."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.observe(batch)
        return self.weight * 0

    def observe(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@contextmanager
def our_warnings():
    """Yields a list of the warnings that any part of the package gives or is blamed for, whatever their stacklevel."""
    messages = []

    def record(message, category, filename, *_):
        callers = (Path(frame.f_code.co_filename) for frame, _ in walk_stack(sys._getframe(1)))
        origin = next(each for each in callers if each.stem not in WARNING_RELAYS)
        if origin.is_relative_to(PACKAGE) or Path(filename).is_relative_to(PACKAGE):
            messages.append(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = record
        yield messages
