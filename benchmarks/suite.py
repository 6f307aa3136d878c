"""Measures updates, collections, logits, launches, self.log, syncs and step time. It also runs under torchrun."""

import argparse
import json
import os
import platform
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from benchmarks import (
    core,
    fused,
    huggingface,
    launch,
    ledger,
    lightning,
    logits,
    long_runs,
    rank_check,
    samples,
    sharded,
    statistics,
    sync,
    training,
    update,
)
from benchmarks.measure import Setting
from benchmarks.results import Table, render
from ddp_metrics.sync.loopback import host_store, init_group

Benchmark = Callable[[Setting], Iterable[Table]]

ALONE: dict[str, Benchmark] = {
    "update": update.run,
    "core": core.run,
    "log": ledger.run,
    "long-runs": long_runs.run,
    "statistics": statistics.run,
    "memory": fused.memory_on_the_cpu,
    "logits": logits.run,
    "launch": launch.run,
    "lightning": lightning.run,
    "huggingface": huggingface.run,
}
ON_RANKS: dict[str, Benchmark] = {
    "sync": sync.run,
    "sharded": sharded.run,
    "training": training.run,
    "lockstep": training.lockstep_steps,
}
PARTS = [*ALONE, *ON_RANKS, "samples", "rank-check"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--output", required=True, type=Path, help="the folder for results.json and results.png")
    parser.add_argument("--check", action="store_true", help="exit with status 1 if a target is missed")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--tiny", action="store_true", help="only show that everything runs and is right")
    options = parser.parse_args()
    is_main = os.environ.get("RANK", "0") == "0"
    if is_main:
        try:
            options.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make the folder {options.output}: {error.strerror}")
    on_gpus = torch.cuda.is_available() and dist.is_nccl_available()
    setting = _setting(int(os.environ.get("LOCAL_RANK", 0)), on_gpus, options.tiny)

    machine, tables = _machine(), []
    caption = ", ".join(f"{key} {value}" for key, value in machine.items())
    if is_main:
        print(caption, *(f"{peer} is not installed, and is skipped." for peer in update.missing_peers()), sep="\n")
    for table in _tables(options.only, setting, is_main):
        tables.append(table)
        print(render(table, with_host=on_gpus), flush=True)
    if not is_main:
        return

    missed = [f"{table.title}: {each.what}" for table in tables for each in table.targets if not each.is_met]
    results = {"machine": machine, "tiny": options.tiny, "tables": list(map(asdict, tables)), "missed": missed}
    (options.output / "results.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
    if find_spec("matplotlib") is None:
        print("\nmatplotlib is not installed, so there is no plot.")
    elif tables:
        from benchmarks.plot import save_plot

        save_plot(tables, caption, options.output / "results.png")
    if options.check and missed:
        sys.exit("\nMissed:\n  " + "\n  ".join(missed))


def _tables(parts: Sequence[str], setting: Setting, is_main: bool) -> Iterator[Table]:
    """The main rank's results."""
    on_ranks = [benchmark for part, benchmark in ON_RANKS.items() if part in parts]
    under_torchrun = dist.is_torchelastic_launched()
    # First, so that no rank waits for the main one, and the main one then has the machine to itself.
    if under_torchrun:
        init_group(_backend(setting), 0, 0, None)
        yield from _run_in_group(on_ranks, setting)
    elif on_ranks:
        yield from _spawn(torch.cuda.device_count() if setting.on_gpu else 2, on_ranks, setting)
    for part, benchmark in ALONE.items():
        if is_main and part in parts:
            yield from benchmark(setting)
    on_cpu = Setting(torch.device("cpu"), setting.tiny)
    if "core" in parts and not under_torchrun:
        yield from _spawn(2, [core.on_ranks], on_cpu)
    if "statistics" in parts and not under_torchrun:
        yield from _spawn(2, [statistics.on_ranks], on_cpu)
    if "long-runs" in parts and not under_torchrun:
        yield from _spawn(2, [long_runs.on_ranks], on_cpu)
    if "samples" in parts and not under_torchrun:
        yield from _spawn(2, [samples.on_ranks], on_cpu)
    if "rank-check" in parts and not under_torchrun:
        for size in rank_check.GROUP_SIZES[: setting.size(len(rank_check.GROUP_SIZES))]:
            yield from _spawn(size, [rank_check.on_ranks], on_cpu)
        yield from rank_check.on_simulated_clients(on_cpu)


def _setting(local_rank: int, on_gpu: bool, tiny: bool) -> Setting:
    torch.set_num_threads(1)
    if on_gpu:
        torch.cuda.set_device(local_rank)
    return Setting(torch.device("cuda", local_rank) if on_gpu else torch.device("cpu"), tiny)


def _backend(setting: Setting) -> str:
    return "nccl" if setting.on_gpu else "gloo"


def _run_in_group(benchmarks: Sequence[Benchmark], setting: Setting) -> list[Table]:
    tables = [table for benchmark in benchmarks for table in benchmark(setting)]
    is_main = dist.get_rank() == 0
    dist.barrier()
    dist.destroy_process_group()
    return tables if is_main else []


def _spawn(size: int, benchmarks: Sequence[Benchmark], setting: Setting) -> list[Table]:
    store, results = host_store(), torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_spawned_rank, (size, store.port, benchmarks, setting, results), size)
    return results.get()


def _spawned_rank(rank: int, size: int, port: int, benchmarks: Sequence[Benchmark], like: Setting, results) -> None:
    setting = _setting(rank, like.on_gpu, like.tiny)
    init_group(_backend(setting), rank, size, port)
    tables = _run_in_group(benchmarks, setting)
    if rank == 0:
        results.put(tables)


def _machine() -> dict[str, str]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    machine = {"CPU": f"{processor} ({os.cpu_count()} cores, 1 thread a rank)"}
    if torch.cuda.is_available():
        machine["GPU"] = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    machine["Python"] = platform.python_version()
    for package in ("torch", "triton", "torchmetrics", "torcheval", "pytorch-ignite"):
        with suppress(metadata.PackageNotFoundError):
            machine[package] = metadata.version(package)
    return machine
