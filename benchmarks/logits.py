"""Perplexity and token statistics from logits: time, bytes per second and peak memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from math import exp

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.profiler import ProfilerActivity, profile
from torchmetrics.text import Perplexity

from benchmarks.measure import OURS, STOCK, Setting, race, require_value
from benchmarks.results import Table, Target
from ddp_metrics import LogitsPerplexity, MetricCollection, TokenAccuracy, TokenEntropy, TokenLoss

SHIFTED = f"{OURS}, logits[:, :-1]"
COMPILED = "compiled cross_entropy"
COPY = "a copy of the logits"
LOSS_ALONE = f"{OURS}, the loss alone"
BY_HAND = "log_softmax, argmax and topk"


def run(setting: Setting) -> Iterator[Table]:
    if setting.on_gpu:
        for vocabulary in (32_000, 128_000, 256_000):
            yield _table(setting, 8192, setting.size(vocabulary, vocabulary // 100), torch.bfloat16)
        # Rows that are not aligned, for which there is no target.
        yield replace(_table(setting, 8192, setting.size(50_257, 503), torch.bfloat16), targets=[])
        yield _statistics_table(setting, 8192, setting.size(128_000, 1280), torch.bfloat16)
    else:
        yield _table(setting, 1024, 50_257, torch.float32)
        yield _statistics_table(setting, 1024, 50_257, torch.float32)


def _summed_loss(logits: Tensor, target: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1).float(), target.flatten(), reduction="sum")


def _table(setting: Setting, tokens: int, vocabulary: int, dtype: torch.dtype) -> Table:
    tokens = setting.size(tokens, 8 if setting.on_gpu else 32)
    logits = torch.randn(4, tokens // 4, vocabulary, dtype=dtype, device=setting.device)
    target = torch.randint(vocabulary, logits.shape[:2], device=setting.device)

    def metric_on(metric: LogitsPerplexity | Perplexity, *inputs: Tensor) -> tuple[Callable[[], object], float]:
        metric.to(setting.device).update(*inputs)
        return lambda: metric.update(*inputs), metric.compute().log().item()

    shifted = logits[:, :-1], target[:, 1:]
    contenders = {
        OURS: metric_on(LogitsPerplexity(sync_on_compute=False), logits, target),
        SHIFTED: metric_on(LogitsPerplexity(sync_on_compute=False), *shifted),
        STOCK: metric_on(Perplexity(ignore_index=-100, sync_on_compute=False), logits, target),
    }
    plain = torch.compile(_summed_loss, dynamic=False) if setting.on_gpu else _summed_loss
    name = COMPILED if setting.on_gpu else "cross_entropy"
    contenders[name] = lambda: plain(logits, target), plain(logits, target).item() / tokens
    expected, expected_shifted = _mean_in_float64(logits, target), _mean_in_float64(*shifted)
    for name, (_, found) in contenders.items():
        # torchmetrics adds up in the dtype of the logits.
        tolerance = 1e-2 if name == STOCK and dtype is torch.bfloat16 else 1e-5
        require_value(name, found, expected_shifted if name == SHIFTED else expected, tolerance)

    work = {name: update for name, (update, _) in contenders.items()}
    memory = {name: 100 * peak_bytes(update, setting) / logits.nbytes for name, update in work.items()}
    spare = torch.empty_like(logits)
    timings = race({**work, COPY: lambda: spare.copy_(logits)}, setting, rounds=11, calls=10 if setting.on_gpu else 1)
    # A copy reads and writes each byte.
    moved = {SHIFTED: shifted[0].numel() * logits.element_size(), COPY: 2 * logits.nbytes}
    speed = {name: moved.get(name, logits.nbytes) / timing.median / 1e9 for name, timing in timings.items()}

    ours = timings[OURS].median
    targets = [
        Target("speed-up over torchmetrics", timings[STOCK].median / ours, "at least", 3 if setting.on_gpu else 2.2),
        Target("extra memory in % of the logits", max(memory[OURS], memory[SHIFTED]), "under", 10),
    ]
    if setting.on_gpu:
        targets += [
            Target("% of the copy bandwidth", 100 * speed[OURS] / speed[COPY], "at least", 80, goal=90),
            Target("speed-up over compiled cross_entropy", timings[COMPILED].median / ours, "at least", 1),
        ]
    title = f"Perplexity from logits, {tokens:,} x {vocabulary:,}, {str(dtype).removeprefix('torch.')}"
    return Table(title, timings, {"GB/s": speed, "extra memory, %": memory}, targets)


def all_five(**options: object) -> MetricCollection:
    members = {"loss": TokenLoss(**options), "perplexity": LogitsPerplexity(**options)}
    members |= {"top1": TokenAccuracy(1, **options), "top5": TokenAccuracy(5, **options)}
    return MetricCollection({**members, "entropy": TokenEntropy(**options)})


def _by_hand(logits: Tensor, target: Tensor) -> dict[str, Tensor]:
    log_probabilities = logits.float().log_softmax(-1)
    loss = -log_probabilities.gather(-1, target.unsqueeze(-1)).mean()
    return {
        "loss": loss,
        "perplexity": loss.exp(),
        "top1": (logits.argmax(-1) == target).float().mean(),
        "top5": (logits.topk(5).indices == target.unsqueeze(-1)).any(-1).float().mean(),
        "entropy": -(log_probabilities.exp() * log_probabilities).sum(-1).mean(),
    }


def _statistics_table(setting: Setting, tokens: int, vocabulary: int, dtype: torch.dtype) -> Table:
    tokens = setting.size(tokens, 8 if setting.on_gpu else 32)
    logits = torch.randn(tokens, vocabulary, dtype=dtype, device=setting.device)
    target = torch.randint(3, vocabulary, (tokens,), device=setting.device)
    # The labels come first, third and nowhere near, with no tie: `topk` breaks those as it likes.
    places = torch.arange(4, device=setting.device).repeat(tokens // 4)
    logits[:, :2] = torch.tensor([9.0, 8.0])
    logits.scatter_(-1, target[:, None], torch.tensor([10.0, 7.0, 0.0, -1.0]).to(logits)[places, None])
    sums = [
        torch.stack([cross_entropy(rows, labels, reduction="sum"), torch.special.entr(rows.softmax(-1)).sum()])
        for rows, labels in zip(map(Tensor.double, logits.split(64)), target.split(64), strict=True)
    ]
    loss, entropy = (sum(sums) / tokens).tolist()
    expected = {"loss": loss, "perplexity": exp(loss), "top1": 0.25, "top5": 0.5, "entropy": entropy}

    five, alone = all_five(sync_on_compute=False).to(setting.device), TokenLoss(sync_on_compute=False)
    rival = f"compiled {BY_HAND}" if setting.on_gpu else BY_HAND
    by_hand = torch.compile(_by_hand, dynamic=False) if setting.on_gpu else _by_hand
    for name, found in {OURS: five(logits, target), rival: by_hand(logits, target)}.items():
        for key, value in expected.items():
            # `log_softmax` keeps a running sum in float32.
            require_value(f"The {key} of {name}", found[key], value, 1e-5 if name == OURS else 1e-3)
    require_value(LOSS_ALONE, alone(logits, target), loss)

    functions = {OURS: five.update, LOSS_ALONE: alone.update, rival: by_hand}
    work = {name: partial(function, logits, target) for name, function in functions.items()}
    memory = {name: 100 * peak_bytes(update, setting) / logits.nbytes for name, update in work.items()}
    spare = torch.empty_like(logits)
    timings = race({**work, COPY: lambda: spare.copy_(logits)}, setting, rounds=11, calls=5 if setting.on_gpu else 1)
    speed = {name: logits.nbytes * (1 + (name == COPY)) / timing.median / 1e9 for name, timing in timings.items()}

    ours = timings[OURS].median
    if setting.on_gpu:
        targets = [
            Target("% of the copy bandwidth", 100 * speed[OURS] / speed[COPY], "at least", 60),
            Target("speed-up over the same by hand, compiled", timings[rival].median / ours, "at least", 1),
        ]
    else:
        targets = [
            Target("speed-up over the same by hand", timings[rival].median / ours, "at least", 4, goal=8),
            Target("time over that of the loss alone", ours / timings[LOSS_ALONE].median, "at most", 2.5),
        ]
    targets.append(Target("extra memory in % of the logits", memory[OURS], "under", 10))
    size = f"{tokens:,} x {vocabulary:,}, {str(dtype).removeprefix('torch.')}"
    title = f"Loss, perplexity, top-1, top-5 and entropy, {size}"
    return Table(title, timings, {"GB/s": speed, "extra memory, %": memory}, targets)


def _mean_in_float64(logits: Tensor, target: Tensor) -> float:
    chunks = (
        pair for row in zip(logits, target, strict=True) for pair in zip(*(each.split(64) for each in row), strict=True)
    )
    return sum(cross_entropy(rows.double(), labels, reduction="sum") for rows, labels in chunks).item() / target.numel()


def peak_bytes(work: Callable[[], object], setting: Setting) -> int:
    if setting.on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
