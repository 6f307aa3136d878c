"""Counting optimizer steps."""

from collections.abc import Sized

from ddp_metrics.inputs import whole_number


def optimizer_steps(batches: Sized | int, accumulation: int = 1, epochs: int = 1) -> int:
    """The number of optimizer steps, from this rank's loader or its length. Each epoch's short last window counts.

    Args:
        batches: This rank's loader, or its number of batches.
        accumulation: The micro-batches in one optimizer step.
        epochs: The number of passes over the loader.

    >>> optimizer_steps(389_946, accumulation=64)
    6093
    """
    if isinstance(batches, Sized) and not isinstance(batches, str):
        try:
            batches = len(batches)
        except TypeError as error:
            raise TypeError(f"`batches` has no length, so pass its number of batches. Cause: {error}") from None
    length = whole_number(batches, "batches", least=0)
    windows = -(-length // whole_number(accumulation, "accumulation", least=1))
    return windows * whole_number(epochs, "epochs", least=0)
