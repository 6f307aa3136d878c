"""Runs the GPU tests and benchmarks. It goes on after a failure, and writes each part's results as the part ends."""

import argparse
import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from scripts.gpu_run import jobs, parts
from scripts.gpu_run.folder import Folder
from scripts.gpu_run.jobs import Job, Outcome

PROBE = """
import sys, torch
torch.cuda.is_available() or sys.exit("torch sees no CUDA device.")
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
"""
PROBE_SECONDS, PLOT_SHARE = 60, 15


def main() -> None:
    options = _options()
    ends_at, stop = monotonic() + options.seconds, []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: stop.append(number))
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.update(PYTHONUNBUFFERED="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

    probe = Job("probe", "", [sys.executable, "-W", "ignore", "-c", PROBE])
    (found,) = jobs.run([probe], min(PROBE_SECONDS, options.seconds), 1, stop)
    if found.is_failure:
        sys.exit(found.output.strip() or f"Looking for a CUDA device: {found.verdict}")
    machine = found.output.splitlines()[-1]
    print(machine, flush=True)
    folder, chosen = Folder(options.folder, machine), set(options.parts or parts.PARTS)
    for tool in parts.SANITIZER_TOOLS:
        if tool in chosen and parts.find_sanitizer() is None:
            chosen.remove(tool)
            folder.add(Outcome(Job(tool, "sanitizer.txt", []), "skipped: compute-sanitizer is not installed"))

    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        stages = parts.stages(chosen, Path(scratch), is_rehearsal="SIMULATED" in machine)
        for position, stage in enumerate(stages):
            shares = PLOT_SHARE + sum(each.share for each in stages[position:])
            seconds = min(stage.most_seconds, (ends_at - monotonic()) * stage.share / shares)
            for outcome in jobs.run(stage.jobs, seconds, parts.cores(), stop):
                folder.add(outcome)
                folder.add_results(Path(scratch, outcome.job.name, "results.json"))
    if (folder.path / "results.json").exists() and find_spec("matplotlib"):
        plot = Job("plot", "benchmarks.txt", [sys.executable, "-m", "scripts.gpu_run.plot", folder.path])
        folder.add(*jobs.run([plot], ends_at - monotonic(), 1, stop))

    print("", (folder.path / "summary.txt").read_text(encoding="utf-8"), sep="\n", end="")
    sys.exit(any(outcome.is_failure for outcome in folder.outcomes))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=lambda path: Path(path).resolve(), help="for the results")
    parser.add_argument("parts", metavar="PART", nargs="*", help=f"any of {', '.join(parts.PARTS)}; by default all")
    parser.add_argument("--seconds", type=int, default=475, help="the time within which it ends (default %(default)s)")
    options = parser.parse_intermixed_args()
    if unknown := [part for part in options.parts if part not in parts.PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(parts.PARTS)}")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.folder}: {error.strerror}")
    return options


if __name__ == "__main__":
    main()
