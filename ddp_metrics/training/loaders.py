"""Recognises the loaders and samplers of Accelerate, Lightning and Fabric, without importing those."""

from typing import Any, Final

from torch.utils.data import BatchSampler, DataLoader

from ddp_metrics.inputs import describe

_FILLED_PASS: Final = "_ddp_metrics_filled_pass"


class UnknownPadding(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The padding of this loader cannot be known: {reason}. Use a DataLoader with a `batch_size` on torch's "
            "DistributedSampler or on EvalSampler, or one that Accelerate has prepared."
        )


def is_defined_by(instance: object, package: str, *names: str) -> bool:
    """Whether `instance` is of exactly one of these classes, from a package with `package` in its name."""
    return type(instance).__name__ in names and package in type(instance).__module__.partition(".")[0]


def plain_loader(loader: Any) -> DataLoader[Any]:
    """The loader itself, or the one inside Fabric's."""
    if is_defined_by(loader, "lightning", "_FabricDataLoader"):
        loader = vars(loader)["_dataloader"]
    if not isinstance(loader, DataLoader):
        raise TypeError(f"`loader` must be one DataLoader, got {describe(loader)}. Of several, pass the batch's own.")
    return loader


def source_of_batches(loader: DataLoader[Any]) -> Any:
    """The loader's batch sampler, or None. With `batch_size=None`, its `sampler` may be a batch sampler."""
    if loader.batch_sampler is None and isinstance(loader.sampler, BatchSampler):
        return loader.sampler
    # `trainer.predict` wraps it, to record the indices.
    if is_defined_by(loader.batch_sampler, "lightning", "_IndexBatchSamplerWrapper"):
        return vars(loader.batch_sampler)["_batch_sampler"]
    return loader.batch_sampler


def note_filled_pass(loader: Any, real: int, steps: int) -> None:
    """Record that this pass has had that many steps, of which all after the `real` ones repeated a batch."""
    if isinstance(loader, DataLoader):
        vars(loader)[_FILLED_PASS] = real, steps


def real_steps(loader: DataLoader[Any], steps: int) -> int:
    """How many of the steps of its latest pass had a batch of their own."""
    real, noted = vars(loader).get(_FILLED_PASS, (steps, steps))
    return real if noted == steps else steps
