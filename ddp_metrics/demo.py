"""Trains a tiny byte-level language model with DDP, and compares four ways to log its loss."""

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

from ddp_metrics import LastValue, MeanLoss, MetricCollection, Perplexity, Reporter, global_mean
from ddp_metrics.sync.collectives import gather_objects
from ddp_metrics.sync.loopback import host_store, init_group

STEPS: Final = 300
LINES_PER_BATCH: Final = 4
LINE_BYTES: Final = 80
LEAST_BYTES: Final = 256
MOST_BYTES: Final = 1 << 20
MOST_RANKS: Final = 64
PADDING: Final = -100
ROWS: Final = ("loss", "perplexity", "last-step loss")


class ByteModel(nn.Module):
    def __init__(self, width: int = 64, context: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.mix = nn.Sequential(nn.ConstantPad1d((context - 1, 0), 0), nn.Conv1d(width, 2 * width, context), nn.GELU())
        self.head = nn.Conv1d(2 * width, 256, 1)

    def forward(self, text: Tensor) -> Tensor:
        """Logits of the next byte, as ``[batch, 256, position]``."""
        logits: Tensor = self.head(self.mix(self.embedding(text).transpose(1, 2)))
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


def train(lines: list[bytes], device: torch.device) -> tuple[list[float], list[list[float]]]:
    """The run's values by this package, and for comparison this rank's token losses at each step."""
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(ByteModel().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    run = MetricCollection(dict(zip(ROWS, [MeanLoss(), Perplexity(), LastValue()], strict=True)))
    recent = MetricCollection({"loss": MeanLoss(), "perplexity": Perplexity()})
    history = []
    with Reporter(recent, every=50, total=STEPS, tokens="loss") as reporter:
        for _ in range(STEPS):
            chosen = [torch.tensor(list(lines[index])) for index in torch.randint(len(lines), (LINES_PER_BATCH,))]
            batch = pad_sequence(chosen, batch_first=True, padding_value=PADDING).to(device)
            inputs, labels = batch[:, :-1].clamp(min=0), batch[:, 1:]
            losses, mask = nn.functional.cross_entropy(model(inputs), labels, reduction="none"), labels != PADDING
            optimizer.zero_grad()
            global_mean(losses, mask).backward()
            optimizer.step()
            run.update(losses, mask)
            recent.update(losses, mask)
            reporter.step()
            history.append((losses.detach(), mask))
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
    agree = all(isclose(*pair, rel_tol=1e-12) for pair in zip(ours, columns["one process"], strict=True))
    verdict = "agrees to 1e-12 with" if agree else "DIFFERS from"
    print(f"\nddp_metrics {verdict} one process that adds up every rank's token losses in float64.", flush=True)
    return agree


def run_rank(local_rank: int, local_size: int, lines: list[bytes], port: int | None) -> None:
    """Join the group, through the store at `port` or else as torchrun says, and run the demo."""
    torch.set_num_threads(1)
    has_gpus = dist.is_nccl_available() and torch.cuda.device_count() >= local_size
    backend, device = ("nccl", torch.device("cuda", local_rank)) if has_gpus else ("gloo", torch.device("cpu"))
    if has_gpus:
        torch.cuda.set_device(device)
    init_group(backend, local_rank, local_size, port)
    is_main = dist.get_rank() == 0
    if is_main:
        print(f"Training on {len(lines):,} lines. Ranks: {dist.get_world_size()}, on {backend}.", flush=True)
    ours, history = train(lines, device)
    ranks = gather_objects(history)
    dist.destroy_process_group()
    if is_main and not compare(ours, ranks):
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ddp_metrics.demo", description=__doc__)
    parser.add_argument(
        "--text", metavar="FILE", help="train on its first MiB, as bytes (default: Python's help texts)"
    )
    parser.add_argument("--ranks", metavar="N", type=int, default=2, help="processes to start, unless torchrun has")
    options = parser.parse_args()
    if not 1 <= options.ranks <= MOST_RANKS:
        parser.error(f"--ranks must be between 1 and {MOST_RANKS}, got {options.ranks}")
    lines = read_lines(options.text)
    if dist.is_torchelastic_launched():
        run_rank(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]), lines, None)
        return

    store = host_store()
    try:
        spawn(run_rank, (options.ranks, lines, store.port), options.ranks)
    except ProcessExitedException as error:
        sys.exit(f"The demo failed: {error}.")


if __name__ == "__main__":
    main()
