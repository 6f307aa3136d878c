"""What a user pays: the step time of a small transformer under each way to log its loss."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import MeanMetric

from benchmarks.measure import OURS, STOCK, Setting, race, require_value
from benchmarks.reporting import quiet_reporter
from benchmarks.results import Table
from benchmarks.sync import group_label
from ddp_metrics import MeanLoss

VOCABULARY, INTERVAL = 256, 50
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


def run(setting: Setting) -> Iterator[Table]:
    _check_values(setting)
    width, layers, batch, length = (512, 4, 16, 256) if setting.on_gpu else (64, 2, 4, 32)
    torch.manual_seed(dist.get_rank())
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    network = nn.Sequential(nn.Embedding(VOCABULARY, width), encoder, nn.Linear(width, VOCABULARY))
    model = nn.parallel.DistributedDataParallel(network.to(setting.device))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    inputs, labels = torch.randint(VOCABULARY, (2, batch, length), device=setting.device)

    def stepper(log: Logger | None) -> Callable[[], None]:
        def step() -> None:
            with torch.autocast("cuda", torch.bfloat16, enabled=setting.on_gpu):
                loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())
            if log is not None:
                log(loss, (labels >= 0).sum())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    with ExitStack() as stack:
        steps = {NONE: stepper(None)}
        for every, label in [(1, "each step"), (INTERVAL, f"every {INTERVAL}")]:
            for name, build in LOGGERS.items():
                steps[f"{name}, {label}"] = stepper(build(every, [], setting, stack))
        timings = race(steps, setting, rounds=15, calls=INTERVAL, together=True)
    overhead = {name: 100 * (timing.median / timings[NONE].median - 1) for name, timing in timings.items()}
    yield Table(f"Step of a {layers} x {width} transformer on {group_label()}", timings, {"overhead, %": overhead})


def _check_values(setting: Setting) -> None:
    size, number = dist.get_world_size(), torch.tensor(dist.get_rank() + 1.0, device=setting.device)
    for name, build in LOGGERS.items():
        logged: list[float] = []
        with ExitStack() as stack:
            log = build(2, logged, setting, stack)
            log(number, number)
            log(number + 4, 3 * number)
        require_value(name, logged[0], (2 * size + 1) / 3 + 3)
