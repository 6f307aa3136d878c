"""`check_metric`, which tells whether a metric gives on several ranks what it gives on one process."""

import dataclasses
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from enum import Enum
from functools import partial
from itertools import accumulate, pairwise
from numbers import Integral, Real
from time import monotonic
from typing import Any, Final

import numpy as np
import torch
import torchmetrics
from torch import Tensor

from ddp_metrics._fresh_ranks import FreshRanks, RankFailure, portable_pickle
from ddp_metrics.core.collection import MetricCollection
from ddp_metrics.core.metric import ExactMetric

__all__ = ["check_metric"]

_ONE_PROCESS_SECONDS: Final = 300
# Ranks count as hung after this long, and ten times what one process took.
_HANG_SECONDS: Final = 30

_AnyMetric = torchmetrics.Metric | torchmetrics.MetricCollection
_Split = list[range]
"""The numbers of each rank's batches."""
_Batches = Mapping[int, bytes]
"""Pickled batches by number. Each use opens a copy of its own, which `update` is free to change."""


def check_metric(
    make: Callable[[], _AnyMetric],
    batches: Iterable[tuple[Any, ...]],
    *,
    ranks: int = 3,
    rtol: float = 1e-5,
    atol: float = 1e-8,
) -> None:
    """Check that a metric whose result does not depend on the order of its data is safe under DDP.

    On real gloo ranks, every rank's value must be that of one process: for even, uneven and idle-rank splits of the
    batches, after a reset, and for an `ExactMetric` that can be saved, after a resume on fewer ranks. The ranks are
    fresh processes on this machine, so it needs no launcher and takes some seconds.

    Args:
        make: Builds the metric, or a collection. It may be a lambda, and is called in the ranks only.
        batches: The arguments of `update`, a tuple for each call. Give at least two; best are more than `ranks`, of
            unequal sizes and with unequal results.
        ranks: The number of processes, at least 2.
        rtol: The relative tolerance, as in `torch.allclose`. NaN equals NaN.
        atol: The absolute tolerance.

    Raises:
        AssertionError: A rank gave another value, raised, died or hung. The message has the split, and both values or
            the cause.
        ValueError: The metric fails on one process already, or an argument is out of range.
        TypeError: An argument is of the wrong type, or cannot be pickled.
        RuntimeError: The ranks could not be started.

    >>> from ddp_metrics import MeanLoss
    >>> check_metric(MeanLoss, [(1.0, 100), (3.0, 300), (2.0, 50)], ranks=2)
    """
    _check_arguments(make, ranks, rtol, atol)
    pickled_make, pickled_batches = _pickled(make, "`make`"), _pickled_batches(batches)
    with FreshRanks(int(ranks)) as processes:
        _Check(processes, pickled_make, pickled_batches, int(ranks), float(rtol), float(atol)).run()


def _check_arguments(make: object, ranks: object, rtol: object, atol: object) -> None:
    if isinstance(make, _AnyMetric) or not callable(make):
        raise TypeError(f"`make` must build the metric, as a class or a lambda does, got a {type(make).__name__}.")
    if isinstance(ranks, bool) or not isinstance(ranks, Integral):
        raise TypeError(f"`ranks` must be an integer, got {ranks!r}.")
    if ranks < 2:
        raise ValueError(f"`ranks` must be at least 2, got {ranks}.")
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not isinstance(tolerance, Real):
            raise TypeError(f"`{name}` must be a number, got {tolerance!r}.")
        if not 0 <= float(tolerance) < math.inf:
            raise ValueError(f"`{name}` must be finite and not negative, got {tolerance}.")


def _pickled_batches(batches: object) -> list[bytes]:
    if not isinstance(batches, Iterable):
        raise TypeError(f"`batches` must be a list of tuples, got a {type(batches).__name__}.")
    pickled = []
    for number, batch in enumerate(batches):
        if not isinstance(batch, tuple):
            raise TypeError(
                f"Batch {number} must be a tuple of the arguments of `update`, got a {type(batch).__name__}. Write "
                "`(x,)` for one argument, and `tuple(batch)` for a loader's list."
            )
        pickled.append(_pickled(batch, f"Batch {number}"))
    if len(pickled) < 2:
        raise ValueError(f"`batches` must hold at least 2 batches, to be split among ranks, got {len(pickled)}.")
    return pickled


def _pickled(thing: object, subject: str) -> bytes:
    try:
        return portable_pickle(thing)
    except Exception as error:
        raise TypeError(f"{subject} cannot be pickled for the ranks: {error}") from error


@dataclasses.dataclass
class _Check:
    processes: FreshRanks
    make: bytes
    batches: list[bytes]
    ranks: int
    rtol: float
    atol: float
    hang_seconds: float = dataclasses.field(init=False)

    def run(self) -> None:
        everything = range(len(self.batches))
        halves = first_half, second_half = _even(everything, 2)

        started = monotonic()
        expected, can_be_saved = self._on_one_process(_value_and_whether_saved, everything)
        self.hang_seconds = _HANG_SECONDS + 10 * (monotonic() - started)
        # Counting the same data again would hide what a reset leaves of a mean or a maximum, so each half is counted
        # too, if it has a value.
        recounts = [(half, *value) for half in halves if (value := self._on_one_process(_value_if_any, half))]
        recounts.append((everything, expected))

        self.processes.form_group(self.ranks)
        for name, split in _splits(everything, self.ranks).items():
            case = f"the {name} split ({_describe(split)})"
            self._compare(case, self._on_ranks(case, _value, split), expected)

        before = _even(everything, self.ranks)
        for numbers, value in recounts:
            after = _even(numbers, self.ranks)
            case = f"the count after a reset ({_describe(after)}; before it, all batches)"
            self._compare(case, self._on_ranks(case, _value_after_reset, before, after), value)

        if can_be_saved:
            before, after = _even(first_half, self.ranks), _even(second_half, self.ranks - 1)
            case = f"the resume on fewer ranks (saved with {_describe(before)}; resumed with {_describe(after)})"
            state = self._on_ranks(case, _saved_state, before)[0]
            self.processes.form_group(self.ranks - 1)
            self._compare(case, self._on_ranks(case, _resumed_value, after, state=state), expected)

    def _on_one_process(self, function: Callable[..., Any], numbers: range) -> Any:
        """Run in a rank that has no group yet: the caller may have a group, and its objects must stay as they are."""
        try:
            return self.processes.run(function, [(self.make, self._pick(numbers))], _ONE_PROCESS_SECONDS)[0]
        except RankFailure as failure:
            raise ValueError(f"The metric fails on one process, so there is nothing to compare. {failure}") from None

    def _on_ranks(self, case: str, function: Callable[..., Any], *splits: _Split, **keywords: bytes) -> list[Any]:
        arguments = [(self.make, *map(self._pick, shares)) for shares in zip(*splits, strict=True)]
        try:
            return self.processes.run(partial(function, **keywords), arguments, self.hang_seconds)
        except RankFailure as failure:
            raise AssertionError(f"The metric fails in {case}. {failure}") from None

    def _pick(self, numbers: range) -> _Batches:
        return {number: self.batches[number] for number in numbers}

    def _compare(self, case: str, values: Sequence[object], expected: object) -> None:
        for rank, value in enumerate(values):
            for place, found, right in _differences(value, expected, self.rtol, self.atol):
                raise AssertionError(
                    f"The metric is wrong in {case}. Its {place} is {_show(found)} on rank {rank}, and "
                    f"{_show(right)} on one process."
                )


# Splits. Each keeps the batches in order from rank to rank.


def _splits(numbers: range, ranks: int) -> dict[str, _Split]:
    lightly_loaded = min(ranks, len(numbers)) - 1
    uneven = [1] * lightly_loaded + [len(numbers) - lightly_loaded] + [0] * (ranks - lightly_loaded - 1)
    return {
        "even": _even(numbers, ranks),
        "uneven": _cut(numbers, uneven),
        "idle first rank": [range(0), *_even(numbers, ranks - 1)],
        "idle other ranks": [numbers, *[range(0)] * (ranks - 1)],
    }


def _even(numbers: range, ranks: int) -> _Split:
    base_size, left_over = divmod(len(numbers), ranks)
    return _cut(numbers, [base_size + (rank < left_over) for rank in range(ranks)])


def _cut(numbers: range, sizes: Sequence[int]) -> _Split:
    return [numbers[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def _describe(split: _Split) -> str:
    def share(numbers: range) -> str:
        if not numbers:
            return "idle"
        return f"batch {numbers[0]}" if len(numbers) == 1 else f"batches {numbers[0]} to {numbers[-1]}"

    return ", ".join(f"rank {rank}: {share(numbers)}" for rank, numbers in enumerate(split))


# What runs in a rank.


def _build(make: bytes) -> Any:
    # A metric with random weights must be the same one everywhere.
    torch.manual_seed(0)
    metric = pickle.loads(make)()
    if not isinstance(metric, _AnyMetric):
        raise TypeError(f"`make` must return a torchmetrics metric or collection, got a {type(metric).__name__}.")
    return metric


def _feed(metric: Any, batches: _Batches) -> Any:
    for number, batch in batches.items():
        try:
            metric.update(*pickle.loads(batch))
        except Exception as error:
            raise RuntimeError(f"The update with batch {number} failed.") from error
    return metric


def _value(make: bytes, batches: _Batches) -> object:
    return _plain(_feed(_build(make), batches).compute())


def _value_if_any(make: bytes, batches: _Batches) -> list[object]:
    """The value in a list, or an empty list if the metric refuses so little data."""
    try:
        return [_value(make, batches)]
    except Exception:
        return []


def _value_and_whether_saved(make: bytes, batches: _Batches) -> tuple[object, bool]:
    metric = _feed(_build(make), batches)
    value = _plain(metric.compute())
    if not isinstance(metric, (ExactMetric, MetricCollection)):
        return value, False
    try:
        metric.global_state_dict()
    except ValueError:
        return value, False
    return value, True


def _value_after_reset(make: bytes, before: _Batches, after: _Batches) -> object:
    metric = _feed(_build(make), before)
    metric.compute()
    metric.reset()
    return _plain(_feed(metric, after).compute())


def _saved_state(make: bytes, batches: _Batches) -> bytes:
    return portable_pickle(_feed(_build(make), batches).global_state_dict())


def _resumed_value(make: bytes, batches: _Batches, state: bytes) -> object:
    metric = _build(make)
    metric.load_global_state_dict(pickle.loads(state))
    return _plain(_feed(metric, batches).compute())


# Results.


def _plain(value: object) -> object:
    """A copy in dicts, lists, CPU tensors, strings and None, so that no class of the user's travels back."""
    if isinstance(value, (np.ndarray, np.generic)):
        return _plain(torch.from_numpy(np.array(value)) if value.dtype.kind in "biufc" else value.tolist())
    if isinstance(value, Tensor):
        return value.detach().to_dense().as_subclass(Tensor).to("cpu", copy=True)
    if isinstance(value, (Enum, bytes)):
        return repr(value)
    if isinstance(value, (int, float, complex)):
        return _plain(np.array(value if isinstance(value, complex) else float(value)))
    if value is None or isinstance(value, str):
        return value if value is None else str(value)
    if dataclasses.is_dataclass(value):
        return _plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        return {key if type(key) in (str, int) else repr(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (Sequence, Set)):
        return [_plain(item) for item in (sorted(value, key=repr) if isinstance(value, Set) else value)]
    raise TypeError(f"A {type(value).__name__} in the result cannot be compared. Return tensors or numbers.")


def _differences(
    found: object, expected: object, rtol: float, atol: float, place: str = "result"
) -> Iterator[tuple[str, object, object]]:
    """Where two plain results differ, and what each holds there."""
    if isinstance(found, Tensor) and isinstance(expected, Tensor) and found.shape == expected.shape:
        wide = torch.complex128 if found.is_complex() or expected.is_complex() else torch.float64
        is_close = torch.isclose(found.to(wide), expected.to(wide), rtol, atol, equal_nan=True)
        for index in (~is_close).nonzero()[:1].tolist():
            yield f"{place}{index or ''}", found[tuple(index)], expected[tuple(index)]
    elif isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        for key in expected:
            yield from _differences(found[key], expected[key], rtol, atol, f"{place}[{key!r}]")
    elif isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        for position in range(len(expected)):
            yield from _differences(found[position], expected[position], rtol, atol, f"{place}[{position}]")
    elif not (isinstance(found, str | None) and isinstance(expected, str | None) and found == expected):
        yield place, found, expected


def _show(value: object) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    # Show a scalar in full, since torch prints four decimals and the two values may agree in those.
    return repr(value.item()) if value.ndim == 0 else f"{value} of shape {list(value.shape)}"
