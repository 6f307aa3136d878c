"""Times contenders against each other, fairly."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import isclose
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


def require_value(contender: str, found: object, expected: float, tolerance: float = 1e-5) -> None:
    if not isclose(float(found), expected, rel_tol=tolerance):
        raise RuntimeError(
            f"{contender} gave {float(found)} where {expected} is right, so its time would mean nothing."
        )


def race(
    contenders: Mapping[str, Callable[[], object]], setting: Setting, *, rounds: int, calls: int, together: bool = False
) -> dict[str, Timing]:
    """After a round to warm up, time `calls` calls of each in turn. `together` means that all ranks take part."""
    rounds, calls = setting.size(rounds), setting.size(calls)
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
    timings = {}
    for name, pairs in samples.items():
        whole, host = zip(*pairs[1:], strict=True)
        timings[name] = Timing(*np.percentile(whole, [50, 25, 75]).tolist(), float(np.median(host)))
    return timings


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
