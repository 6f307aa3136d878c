"""Each built-in update with per-token values and a mask: its launches on the stub driver, and its CPU memory."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import ddp_metrics as dm
from benchmarks.logits import peak_bytes
from benchmarks.measure import Setting, race
from benchmarks.results import Table, Target
from benchmarks.stub_driver import StubDriver

Update = Callable[[], object]
PLAIN_KINDS = (
    *(dm.MeanLoss, dm.Perplexity, dm.LastValue, dm.Total, dm.Maximum, dm.Minimum, dm.RankSpread),
    *(dm.StandardDeviation, dm.StandardError, dm.ConfidenceInterval, dm.Quantiles),
)


def _plain(build: Callable[[], dm.ExactMetric], losses: Tensor, mask: Tensor) -> Update:
    return partial(build().update, losses, mask)


def _grouped(build: Callable[[], dm.ExactMetric], by_token: bool, losses: Tensor, mask: Tensor) -> Update:
    ids = (
        torch.arange(losses.numel() if by_token else len(losses), device=losses.device)
        .remainder(8)
        .view(len(losses), -1)
    )
    return partial(build().update, losses, mask, group=ids)


def _keyed(keys: int, losses: Tensor, mask: Tensor) -> Update:
    return partial(dm.KeyedMean().update, {f"key{index}": losses for index in range(keys)}, mask)


def _with_bytes(losses: Tensor, mask: Tensor) -> Update:
    return partial(dm.BitsPerByte().update, losses, mask, num_bytes=torch.full_like(losses, 4, dtype=torch.long))


# Each makes a metric, and returns its update with the given losses and mask.
PER_TOKEN: dict[str, Callable[[Tensor, Tensor], Update]] = {
    **{kind.__name__: partial(_plain, kind) for kind in PLAIN_KINDS},
    "WindowedMean": partial(_plain, partial(dm.WindowedMean, 100)),
    "MovingAverage": partial(_plain, partial(dm.MovingAverage, 0.9)),
    "BitsPerByte": _with_bytes,
    "GroupedMean, by sample": partial(_grouped, partial(dm.GroupedMean, 8), False),
    "GroupedMean, by token": partial(_grouped, partial(dm.GroupedMean, 8), True),
    "StandardDeviation, by sample": partial(_grouped, partial(dm.StandardDeviation, groups=8), False),
    "StandardDeviation, by token": partial(_grouped, partial(dm.StandardDeviation, groups=8), True),
    **{f"KeyedMean of {keys}": partial(_keyed, keys) for keys in (1, 4, 100)},
}
# These are given several inputs, each as large as the others' one.
SEVERAL_INPUTS = ("KeyedMean of 4", "KeyedMean of 100")


def per_token_input(rows: int, length: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    losses = torch.empty(rows, length).exponential_(0.3, generator=generator)
    return losses, torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1), generator=generator)


class _Operations(TorchDispatchMode):
    """Counts allocations too, but no views, which cost the device nothing."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **(kwargs or {}))


def launches_and_operations(driver: StubDriver, update: Update) -> int:
    with driver.recording() as launches, _Operations() as operations:
        update()
    return len(launches) + operations.count


def on_the_stub(driver: StubDriver, setting: Setting, label: str) -> Iterator[Table]:
    updates = {name: build(*per_token_input(8, 2048)) for name, build in PER_TOKEN.items()}
    timings = race(updates, setting, rounds=21, calls=200)
    counts = {name: launches_and_operations(driver, update) for name, update in updates.items()}
    ratios = {name: timing.median / timings["MeanLoss"].median for name, timing in timings.items()}
    slowest = max(ratio for name, ratio in ratios.items() if name not in SEVERAL_INPUTS)
    targets = [
        Target("launches and operations of any update", max(counts.values()), "at most", 3),
        Target("time of the slowest with one input over that of MeanLoss", slowest, "at most", 2),
    ]
    columns = {"times MeanLoss": ratios, "launches and operations": counts}
    yield Table(f"{label}: update with 8 x 2,048 losses and a mask", timings, columns, targets)

    logits, labels = torch.empty(2, 128_000, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.long)
    first_uses = {
        "a scalar": partial(dm.MeanLoss().update, torch.ones(()), 3),
        **{name: updates[name] for name in ("MeanLoss", "Quantiles", "StandardError", "StandardDeviation, by token")},
        "token_losses": partial(dm.token_losses, logits, labels),
    }
    work = {}
    for name, update in first_uses.items():
        work[f"{name}, compiled and checked"] = partial(_within, driver.nothing_compiled, update)
        work[f"{name}, checked"] = partial(_within, driver.nothing_checked, update)
    timings = race(work, setting, rounds=5, calls=1)
    shares = {}
    for name in first_uses:
        check = timings[f"{name}, checked"].median
        shares[f"{name}, checked"] = check / (timings[f"{name}, compiled and checked"].median - check)
    target = Target("time of the dearest check over that of its compilation", max(shares.values()), "under", 0.2)
    yield Table(f"{label}: the first use of a variant", timings, {"share of compiling": shares}, [target])


def _within(context: Callable, update: Update) -> None:
    with context():
        update()


def memory_on_the_cpu(setting: Setting) -> Iterator[Table]:
    setting = Setting(torch.device("cpu"), setting.tiny)
    losses, mask = per_token_input(setting.size(4864, 256), 2048)
    with_nans = losses.masked_fill(~mask, torch.nan)
    updates = {name: build(losses, mask) for name, build in PER_TOKEN.items() if name not in SEVERAL_INPUTS}
    updates |= {
        f"{name}, NaN under the mask": PER_TOKEN[name](with_nans, mask) for name in ("MeanLoss", "StandardError")
    }
    extra = {name: peak_bytes(update, setting) / 2**20 for name, update in updates.items()}
    target = Target(
        "extra memory of any update over the input's", max(extra.values()) * 2**20 / losses.nbytes, "under", 1
    )
    title = f"update on the CPU with {losses.nbytes / 2**20:.0f} MiB of losses and a mask"
    yield Table(title, race(updates, setting, rounds=5, calls=1), {"extra MiB": extra}, [target])
