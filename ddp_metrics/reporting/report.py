"""What a report holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `on_report` and `on_synced` get, on every rank at the same step. What is unknown is None.

    Args:
        step: The number of optimizer steps done when the values were taken.
        epoch: The epoch, in a report of Lightning's.
        values: One float for each name.
        is_main: Whether this is global rank 0.
        steps_per_second: The speed since the last report.
        tokens_per_second: The same over all ranks, if the `Reporter` was told which member counts tokens.

    >>> Report(step=50, values={"loss": 2.5}, is_main=True).values["loss"]
    2.5
    """

    step: int
    epoch: int | None = None
    values: dict[str, float]
    is_main: bool
    steps_per_second: float | None = None
    tokens_per_second: float | None = None


def flat_values(results: Mapping[str, object]) -> dict[str, float]:
    """One float for each name. The parts of a dict or a vector become ``name/key`` and ``name/0``."""
    flat: dict[str, float] = {}
    owners: dict[str, str] = {}
    for name, result in results.items():
        value = result.tolist() if isinstance(result, (Tensor, np.ndarray)) else result
        if isinstance(value, (Mapping, list, tuple)):
            parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            found = flat_values({f"{name}/{key}": part for key, part in parts})
        else:
            found = {name: float(value)} if isinstance(value, Real) else {}
        if clashes := found.keys() & owners.keys():
            clash = min(clashes)
            raise ValueError(
                f"The results {owners[clash]!r} and {name!r} would both be reported as {clash!r}. Rename one."
            )
        flat.update(found)
        owners.update(dict.fromkeys(found, name))
    return flat
