"""Times contenders against each other, fairly."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from math import comb, isclose
from time import perf_counter

import numpy as np
import torch
import torch.distributed as dist

OURS = "ddp_metrics"
STOCK = "torchmetrics"


@dataclass(frozen=True)
class Setting:
    device: torch.device
    tiny: bool
    """Only shows that everything runs and is right. The times mean nothing."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def size(self, full: int, tiny: int = 1) -> int:
        return tiny if self.tiny else full


@dataclass(frozen=True)
class Timing:
    """Seconds for one call: the median and quartiles of the rounds, and the median until the host was free again."""

    median: float
    low: float
    high: float
    host: float


@dataclass(frozen=True)
class Overhead:
    """In percent: the median of the rounds, and the ends of its 95% confidence interval."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, rounds: list[float]) -> "Overhead":
        """By the sign test, which assumes nothing about the noise. Fewer than 6 rounds give only their range."""
        ordered, count = sorted(rounds), len(rounds)
        chances = accumulate(comb(count, below) / 2**count for below in range(count))
        dropped = max(0, sum(chance <= 0.025 for chance in chances) - 1)
        return cls(float(np.median(ordered)), ordered[dropped], ordered[-1 - dropped])


def require_value(contender: str, found: object, expected: float, tolerance: float = 1e-5) -> None:
    if not isclose(float(found), expected, rel_tol=tolerance):
        raise RuntimeError(
            f"{contender} gave {float(found)} where {expected} is right, so its time would mean nothing."
        )


def race(
    contenders: Mapping[str, Callable[[], object]], setting: Setting, *, rounds: int, calls: int, together: bool = False
) -> dict[str, Timing]:
    """After a round to warm up, time `calls` calls of each in turn. `together` means that all ranks take part."""
    samples = _take_turns(contenders, setting, setting.size(rounds), setting.size(calls), together)
    return {name: _timing(pairs) for name, pairs in samples.items()}


def duel(
    contenders: Mapping[str, Callable[[], object]], setting: Setting, *, rounds: int, calls: int
) -> tuple[dict[str, Timing], Overhead]:
    """A race of two on all ranks, and what the second costs over the first.

    Each round is compared with its neighbour, so a clock speed that drifts by more than the difference cancels out.
    """
    samples = _take_turns(contenders, setting, rounds, calls, together=True)
    ratios = [100 * (second / first - 1) for (first, _), (second, _) in zip(*samples.values(), strict=True)]
    return {name: _timing(pairs) for name, pairs in samples.items()}, Overhead.of(ratios)


def _take_turns(
    contenders: Mapping[str, Callable[[], object]], setting: Setting, rounds: int, calls: int, together: bool
) -> dict[str, list[tuple[float, float]]]:
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    order = list(contenders)
    gc.collect()
    gc.disable()
    try:
        for _ in range(1 + rounds):
            for name in order:
                if together:
                    dist.barrier()
                samples[name].append(_time(contenders[name], calls, setting))
            # So that none always inherits the same rival's caches.
            order.reverse()
    finally:
        gc.enable()
    return {name: pairs[1:] for name, pairs in samples.items()}


def _timing(pairs: list[tuple[float, float]]) -> Timing:
    whole, host = zip(*pairs, strict=True)
    return Timing(*np.percentile(whole, [50, 25, 75]).tolist(), float(np.median(host)))


def _time(work: Callable[[], object], calls: int, setting: Setting) -> tuple[float, float]:
    if setting.on_gpu:
        torch.cuda.synchronize()
    start = perf_counter()
    for _ in range(calls):
        work()
    host = perf_counter() - start
    if setting.on_gpu:
        torch.cuda.synchronize()
    return (perf_counter() - start) / calls, host / calls
