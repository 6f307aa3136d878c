"""What a report holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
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
        mfu: The share of the devices' peak FLOP/s that the model used, if the `Reporter` was told both figures.

    >>> Report(step=50, values={"loss": 2.5}, is_main=True).values["loss"]
    2.5
    """

    step: int
    epoch: int | None = None
    values: dict[str, float]
    is_main: bool
    steps_per_second: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None


def flat_values(results: Mapping[str, object]) -> dict[str, float]:
    """One float for each name. The parts of a dict or a vector become ``name/key`` and ``name/0``."""
    return joined({name: numbers_in(name, result) for name, result in results.items()})


def joined(numbers_by_result: Mapping[str, dict[str, float]]) -> dict[str, float]:
    """The numbers of several results in one dict. Two of one name are an error."""
    if len(numbers_by_result) == 1:
        return next(iter(numbers_by_result.values()))
    flat: dict[str, float] = {}
    for numbers in numbers_by_result.values():
        flat.update(numbers)
    if len(flat) < sum(map(len, numbers_by_result.values())):
        owners: dict[str, str] = {}
        for result, name in ((result, name) for result, numbers in numbers_by_result.items() for name in numbers):
            if owners.setdefault(name, result) != result:
                raise ValueError(
                    f"The results {owners[name]!r} and {result!r} would both be reported as {name!r}. Rename one."
                )
    return flat


def numbers_in(name: str, result: object) -> dict[str, float]:
    """The floats of one result, by their names."""
    value = result.tolist() if isinstance(result, (Tensor, np.ndarray)) else result
    if isinstance(value, (list, tuple)):
        # A row of a large matrix is taken whole.
        if set(map(type, value)) <= {float, int}:
            return dict(zip(map(f"{name}/".__add__, _places(len(value))), map(float, value), strict=True))
        return flat_values({f"{name}/{index}": part for index, part in enumerate(value)})
    if isinstance(value, Mapping):
        return flat_values({f"{name}/{key}": part for key, part in value.items()})
    return {name: float(value)} if isinstance(value, Real) else {}


@lru_cache(maxsize=1)
def _places(length: int) -> list[str]:
    return list(map(str, range(length)))
