"""The keyword options that all metrics share, and their checks."""

from collections.abc import Callable
from math import inf
from numbers import Real
from typing import Any, Literal, TypedDict

from torch import Tensor

from ddp_metrics.inputs import describe


class Options(TypedDict, total=False):
    """See `BuiltInMetric`."""

    nonfinite: Literal["propagate", "skip"]
    transform: Callable[[Tensor], Tensor] | None
    check_ranks: bool
    sync_timeout: float | None
    name: str | None
    process_group: Any
    sync_on_compute: bool
    dist_sync_on_step: bool
    compute_with_cache: bool
    compute_on_cpu: bool
    dist_sync_fn: Callable[..., list[Tensor]] | None
    distributed_available_fn: Callable[[], bool] | None


def check_sync_options(check_ranks: object, sync_timeout: object, name: object) -> None:
    if not isinstance(check_ranks, bool):
        raise TypeError(f"`check_ranks` must be True or False, got {describe(check_ranks)}.")
    if sync_timeout is not None:
        if isinstance(sync_timeout, bool) or not isinstance(sync_timeout, (int, float)):
            raise TypeError(f"`sync_timeout` must be a number of seconds or None, got {describe(sync_timeout)}.")
        if not 0 < sync_timeout < inf:
            raise ValueError(f"`sync_timeout` must be a positive, finite number of seconds, got {sync_timeout}.")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"`name` must be a string or None, got {describe(name)}.")


def real_number(given: object, name: str) -> float:
    if isinstance(given, bool) or not isinstance(given, Real):
        raise TypeError(f"`{name}` must be a number, got {describe(given)}.")
    return float(given)
