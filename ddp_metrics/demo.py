"""Trains a tiny byte-level language model with DDP, and compares four ways to log its loss.

It uses GPUs where there are any. Without one, TRITON_INTERPRET=1 runs the GPU kernels in Triton's slow interpreter.
"""

import argparse
import os
import sys
from math import exp, fsum, isclose
from pydoc_data.topics import topics
from statistics import fmean
from typing import Final

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import ProcessExitedException, spawn
from torch.nn.utils.rnn import pad_sequence

from ddp_metrics import (
    BitsPerByte,
    GroupedMean,
    LastValue,
    MeanLoss,
    MetricCollection,
    Perplexity,
    Quantiles,
    Reporter,
    StandardDeviation,
    StandardError,
    TokenAccuracy,
    WindowedMean,
    global_mean,
    token_losses,
)
from ddp_metrics.kernels import paths
from ddp_metrics.sync.collectives import gather_objects
from ddp_metrics.sync.loopback import host_store, init_group

STEPS: Final = 300
LINES_PER_BATCH: Final = 4
LINE_BYTES: Final = 80
LEAST_BYTES: Final = 256
MOST_BYTES: Final = 1 << 20
MOST_RANKS: Final = 64
# Every token's loss is kept, for the comparison.
MOST_STEPS: Final = 10_000
TOLERANCE: Final = 1e-5
PADDING: Final = -100
ROWS: Final = ("loss", "perplexity", "last-step loss")
WHY_PLAIN_TORCH: Final = (
    "If a kernel failed, a warning above says why. Otherwise Triton is not installed, DDP_METRICS_PLAIN_TORCH is set, "
    "or the card is older than compute capability 7.0."
)


class ByteModel(nn.Module):
    def __init__(self, width: int = 64, context: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.mix = nn.Sequential(nn.ConstantPad1d((context - 1, 0), 0), nn.Conv1d(width, 2 * width, context), nn.GELU())
        self.head = nn.Linear(2 * width, 256)

    def forward(self, text: Tensor) -> Tensor:
        """Logits of the next byte, as ``[batch, position, 256]``."""
        logits: Tensor = self.head(self.mix(self.embedding(text).mT).mT)
        return logits


def read_lines(path: str | None) -> list[bytes]:
    """The text's lines, with long ones cut into pieces. Their ragged lengths are what makes naive averages wrong."""
    if path is None:
        text = "".join(topics.values()).encode()
    else:
        try:
            with open(path, "rb") as file:
                text = file.read(MOST_BYTES)
        except OSError as error:
            sys.exit(f"Cannot read {path!r}: {error.strerror}.")
    pieces = (line[at : at + LINE_BYTES] for line in text.splitlines() for at in range(0, len(line), LINE_BYTES))
    lines = [piece for piece in pieces if len(piece) > 1]
    if (size := sum(map(len, lines))) < LEAST_BYTES:
        sys.exit(f"{path!r} is too short: it has {size} bytes in lines of two or more, and needs {LEAST_BYTES}.")
    return lines


def train(lines: list[bytes], device: torch.device, steps: int) -> tuple[list[float], list[list[float]]]:
    """The run's values by this package, and for comparison this rank's token losses at each step, by plain torch."""
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(ByteModel().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    run = MetricCollection(dict(zip(ROWS, [MeanLoss(), Perplexity(), LastValue()], strict=True)))
    history = []
    with Reporter(every=50, total=steps, tokens="loss") as reporter:
        for _ in range(steps):
            chosen = [torch.tensor(list(lines[index])) for index in torch.randint(len(lines), (LINES_PER_BATCH,))]
            batch = pad_sequence(chosen, batch_first=True, padding_value=PADDING).to(device)
            inputs, labels = batch[:, :-1].clamp(min=0), batch[:, 1:]
            logits, is_real = model(inputs), labels != PADDING
            in_float64 = nn.functional.cross_entropy(logits.double().mT, labels, reduction="none")
            optimizer.zero_grad()
            global_mean(in_float64, is_real).backward()
            optimizer.step()
            history.append((in_float64.detach(), is_real))

            losses, mask = token_losses(logits, labels)
            run.update(losses, mask)
            reporter.log("loss", losses, weight=mask)
            reporter.log("perplexity", losses, weight=mask, transform=torch.exp)
            reporter.step()
    results = run.compute()
    return [results[row].item() for row in ROWS], [losses[mask].tolist() for losses, mask in history]


def averaged_by_batch(ranks: list[list[list[float]]]) -> list[float]:
    """What logging each batch's `loss` and `exp(loss)` gives."""
    means = [fmean(step) for rank in ranks for step in rank]
    return [fmean(means), fmean(map(exp, means)), fmean(fmean(rank[-1]) for rank in ranks)]


def averaged_by_token(ranks: list[list[list[float]]]) -> list[float]:
    losses = [loss for rank in ranks for step in rank for loss in step]
    mean = fsum(losses) / len(losses)
    return [mean, exp(mean), fmean(loss for rank in ranks for loss in rank[-1])]


def compare(ours: list[float], ranks: list[list[list[float]]]) -> bool:
    """Print the table, and say whether this package got what one process does."""
    columns = {
        "rank 0 alone": averaged_by_batch(ranks[:1]),
        "mean of means": averaged_by_batch(ranks),
        "ddp_metrics": ours,
        "one process": averaged_by_token(ranks),
    }
    print(f"\n{'':14}" + "".join(f"{heading:>16}" for heading in columns))
    for index, row in enumerate(ROWS):
        print(f"{row:14}" + "".join(f"{column[index]:16.6f}" for column in columns.values()))
    agree = all(
        isclose(*pair, rel_tol=TOLERANCE, abs_tol=TOLERANCE) for pair in zip(ours, columns["one process"], strict=True)
    )
    verdict = "agrees with" if agree else "DIFFERS from"
    print(f"\nddp_metrics {verdict} one process that scores and adds up every rank's tokens in float64.")
    print(f"The tolerance is {TOLERANCE:g}, because token_losses sums its exponentials in float32.", flush=True)
    return agree


def place(local_rank: int, local_size: int) -> tuple[torch.device, str]:
    """This rank's device and backend. NCCL refuses two ranks on one GPU, so those share it over gloo."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus:
        return torch.device("cpu"), "gloo"
    has_own_gpu = dist.is_nccl_available() and gpus >= local_size
    return torch.device("cuda", local_rank % gpus), "nccl" if has_own_gpu else "gloo"


def update_path(device: torch.device) -> str:
    """What runs the updates. It uses every kernel, since only that shows whether each can be built and is right."""
    logits, labels = torch.zeros(2, 256, device=device), torch.zeros(2, dtype=torch.long, device=device)
    losses, mask = token_losses(logits, labels)
    for metric in (WindowedMean(2), Quantiles(), StandardDeviation(), StandardError()):
        metric.update(losses, mask)
    MeanLoss().update(losses[0])
    TokenAccuracy().update(logits, labels)
    BitsPerByte().update(losses, mask, num_bytes=2)
    for grouped in (GroupedMean(1), StandardDeviation(groups=1)):
        grouped.update(losses, mask, group=labels)
    path = paths.describe_path(device)
    return f"{path} in the interpreter" if path == paths.KERNELS and is_interpreting() else path


def describe_versions(device: torch.device) -> str:
    """All that decides which code the kernels are compiled to."""
    versions = {"torch": torch.__version__, "CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    versions["Triton"] = getattr(sys.modules.get("triton"), "__version__", None)
    if device.type == "cuda":
        versions["compute capability"] = "{}.{}".format(*torch.cuda.get_device_capability(device))
    return "Versions: " + ", ".join(f"{name} {number}" for name, number in versions.items() if number) + "."


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def run_rank(local_rank: int, local_size: int, lines: list[bytes], steps: int, port: int | None) -> None:
    """Join the group, through the store at `port` or else as torchrun says, and run the demo."""
    torch.set_num_threads(1)
    device, backend = place(local_rank, local_size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif is_interpreting():
        paths.treat_cpu_as_accelerator()
    init_group(backend, local_rank, local_size, port)
    is_main, path = dist.get_rank() == 0, update_path(device)
    if is_main:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        print(f"Device: {name}. Backend: {backend}. Updates: {path}. Ranks: {dist.get_world_size()}.")
        print(describe_versions(device))
        print(f"Training for {steps:,} steps on {len(lines):,} lines.", flush=True)
    ours, history = train(lines, device, steps)
    ranks, paths_at_end = zip(*gather_objects((history, update_path(device))), strict=True)
    dist.destroy_process_group()
    if is_main and not compare(ours, list(ranks)):
        sys.exit(1)
    if is_main and (set(paths_at_end) != {path} or (is_interpreting() and paths.KERNELS not in path)):
        sys.exit(f"Plain torch stood in for the Triton kernels. {WHY_PLAIN_TORCH}")
    if is_main and device.type == "cuda" and paths.KERNELS not in path:
        print(f"The Triton kernels did not run. {WHY_PLAIN_TORCH}")
    if is_main and paths.KERNELS in path:
        print("The Triton kernels ran on every rank, and each passed its check against plain torch.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ddp_metrics.demo", description=__doc__)
    parser.add_argument(
        "--text", metavar="FILE", help="train on its first MiB, as bytes (default: Python's help texts)"
    )
    parser.add_argument("--ranks", metavar="N", type=int, default=2, help="processes to start, unless torchrun has")
    parser.add_argument("--steps", metavar="N", type=int, default=STEPS, help=f"optimizer steps (default: {STEPS})")
    options = parser.parse_args()
    for flag, given, most in [("--ranks", options.ranks, MOST_RANKS), ("--steps", options.steps, MOST_STEPS)]:
        if not 1 <= given <= most:
            parser.error(f"{flag} must be between 1 and {most:,}, got {given}")
    lines = read_lines(options.text)
    if dist.is_torchelastic_launched():
        run_rank(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]), lines, options.steps, None)
        return

    store = host_store()
    try:
        spawn(run_rank, (options.ranks, lines, options.steps, store.port), options.ranks)
    except ProcessExitedException as error:
        sys.exit(f"The demo failed: {error}.")


if __name__ == "__main__":
    main()
