"""What a user pays: the step time of a small transformer under each way to log its loss, and a step of `lockstep`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from math import ceil

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import MeanMetric

from benchmarks.measure import OURS, STOCK, Setting, duel, race, require_value
from benchmarks.reporting import quiet_reporter
from benchmarks.results import Table, Target
from benchmarks.sync import group_label
from ddp_metrics import MeanLoss, lockstep

VOCABULARY, INTERVAL = 256, 50
LEAST_STEP_SECONDS = 0.02
NONE = "no metrics"

Logger = Callable[[Tensor, Tensor], None]


def _with_item(every: int, logged: list[float], setting: Setting, _: ExitStack) -> Logger:
    steps: list[tuple[float, float]] = []

    def log(loss: Tensor, count: Tensor) -> None:
        steps.append((loss.item() * (tokens := count.item()), tokens))
        if len(steps) == every:
            sums = torch.tensor(steps, dtype=torch.float64).sum(0).to(setting.device)
            dist.all_reduce(sums)
            logged.append((sums[0] / sums[1]).item())
            steps.clear()

    return log


def _with_stock(every: int, logged: list[float], setting: Setting, _: ExitStack) -> Logger:
    mean = MeanMetric().to(setting.device)

    def log(loss: Tensor, count: Tensor) -> None:
        mean.update(loss.detach(), count)
        if mean.update_count == every:
            logged.append(mean.compute().item())
            mean.reset()

    return log


def _with_ours(every: int, logged: list[float], setting: Setting, stack: ExitStack) -> Logger:
    mean = MeanLoss(name="loss").to(setting.device)
    reporter = stack.enter_context(
        quiet_reporter(mean, every=every, on_report=lambda report: logged.append(report.values["loss"]))
    )

    def log(loss: Tensor, count: Tensor) -> None:
        mean.update(loss, count)
        reporter.step()

    return log


LOGGERS = {".item()": _with_item, STOCK: _with_stock, OURS: _with_ours}


class _Training:
    def __init__(self, setting: Setting) -> None:
        is_large = setting.on_gpu and not setting.tiny
        width, layers, batch, self._length = (512, 4, 16, 256) if is_large else (64, 2, 4, 32)
        torch.manual_seed(dist.get_rank())
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        network = nn.Sequential(nn.Embedding(VOCABULARY, width), encoder, nn.Linear(width, VOCABULARY))
        self._model = nn.parallel.DistributedDataParallel(network.to(setting.device))
        self._optimizer = torch.optim.SGD(self._model.parameters(), 1e-3)
        self._setting, self.name = setting, f"a {layers} x {width} transformer"
        self.draw_batch(batch)

    def draw_batch(self, size: int) -> None:
        self._inputs, self._labels = torch.randint(VOCABULARY, (2, size, self._length), device=self._setting.device)

    def step(self, log: Logger | None = None) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=self._setting.on_gpu):
            loss = nn.functional.cross_entropy(self._model(self._inputs).flatten(0, 1), self._labels.flatten())
        if log is not None:
            log(loss, (self._labels >= 0).sum())
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


def run(setting: Setting) -> Iterator[Table]:
    _check_values(setting)
    training = _Training(setting)
    with ExitStack() as stack:
        steps = {NONE: training.step}
        for every, label in [(1, "each step"), (INTERVAL, f"every {INTERVAL}")]:
            for name, build in LOGGERS.items():
                steps[f"{name}, {label}"] = partial(training.step, build(every, [], setting, stack))
        timings = race(steps, setting, rounds=7 if setting.on_gpu else 15, calls=INTERVAL, together=True)
    overhead = {name: 100 * (timing.median / timings[NONE].median - 1) for name, timing in timings.items()}
    yield Table(f"Step of {training.name} on {group_label()}", timings, {"overhead, %": overhead})
    if setting.on_gpu:
        yield _price_of_a_reporter(training, setting)


def batch_for_a_long_step(seconds_at: Callable[[int], float]) -> int:
    """A batch size whose step is safely over the least, but not much: a longer step would make the target easier."""
    batch = 1
    while (seconds := seconds_at(batch)) < 1.1 * LEAST_STEP_SECONDS:
        batch = ceil(batch * 1.2 * LEAST_STEP_SECONDS / seconds)
    return batch


def _price_of_a_reporter(training: _Training, setting: Setting) -> Table:
    def seconds_at(batch: int) -> float:
        training.draw_batch(batch)
        timing = race({NONE: training.step}, setting, rounds=3, calls=3, together=True)[NONE]
        # One figure for all ranks, so that they settle on one size.
        seconds = torch.tensor(timing.median, device=setting.device)
        dist.all_reduce(seconds, dist.ReduceOp.MIN)
        return seconds.item()

    batch, every = batch_for_a_long_step(seconds_at), setting.size(INTERVAL, 2)
    ours = f"{OURS}, every {every}"
    with ExitStack() as stack:
        logged_step = partial(training.step, _with_ours(every, [], setting, stack))
        # A round ends with a synchronize, which would hide any stall of a report that fell on its last step.
        for _ in range(every // 2):
            logged_step()
        timings, overhead = duel(
            {NONE: training.step, ours: logged_step}, setting, rounds=setting.size(17), calls=every
        )
    figures = {"overhead, %": overhead.median, "95% from": overhead.low, "to": overhead.high}
    targets = [
        Target("step with no metrics in ms", 1e3 * timings[NONE].median, "at least", 1e3 * LEAST_STEP_SECONDS),
        Target("overhead in %, at the top of its 95% interval", overhead.high, "under", 0.5),
    ]
    title = f"A Reporter beside {training.name}, batches of {batch}, on {group_label()}"
    return Table(title, timings, {heading: {ours: figure} for heading, figure in figures.items()}, targets)


def lockstep_steps(setting: Setting) -> Iterator[Table]:
    """The loop alone, with no training in it. Its rival is the flag that a loop would otherwise all-reduce and read."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if size == 1:
        return
    for batches in (range(rank + 1), iter(range(rank + 1))):
        are_real = [is_real for _, is_real in lockstep(batches)]
        require_value("lockstep's number of steps", len(are_real), size)
        require_value("lockstep's number of real steps", sum(are_real), rank + 1)

    rounds, calls, flag = 21, 200, torch.ones(1, device=setting.device)
    batch, enough = {"inputs": flag, "labels": flag}, (rounds + 1) * calls

    def all_reduce() -> None:
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        # NCCL's call only queues the work.
        if setting.on_gpu:
            flag.item()

    known, repeated, streams, bare = "known lengths", "known lengths, repeating", "streams", "bare all-reduce"
    contenders = {
        known: lockstep([batch] * enough).__next__,
        repeated: lockstep([batch] * (enough if rank else 1)).__next__,
        streams: lockstep(repeat(batch)).__next__,
        bare: all_reduce,
    }
    timings = race(contenders, setting, rounds=rounds, calls=calls, together=True)
    slowest = max(timings[known].median, timings[repeated].median)
    targets = [
        Target("a step with known lengths in us", 1e6 * slowest, "under", 5),
        Target("a step with streams in bare all-reduces", timings[streams].median / timings[bare].median, "at most", 1),
    ]
    yield Table(f"A step of lockstep on {group_label()}", timings, targets=targets)


def _check_values(setting: Setting) -> None:
    size, number = dist.get_world_size(), torch.tensor(dist.get_rank() + 1.0, device=setting.device)
    for name, build in LOGGERS.items():
        logged: list[float] = []
        with ExitStack() as stack:
            log = build(2, logged, setting, stack)
            log(number, number)
            log(number + 4, 3 * number)
        require_value(name, logged[0], (2 * size + 1) / 3 + 3)
