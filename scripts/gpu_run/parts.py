"""The jobs of each part, and the share of the time that they get."""

import os
import shutil
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from scripts.gpu_run.jobs import Job

QUICK_SECONDS = 120
QUICK_CHECKS = ("kernels", "nccl", "graph", "compile", "demo")
SANITIZER_TOOLS = ("memcheck", "racecheck")
BENCHMARK_SHARES = {"update": 30, "logits": 70, "sync": 30, "training": 110}
PARTS = ("quick", "tests", *SANITIZER_TOOLS, *BENCHMARK_SHARES)
QUICK = (sys.executable, "-m", "scripts.gpu_run.quick")


@dataclass(frozen=True)
class Stage:
    """Jobs that run side by side. The time that a stage leaves over goes to the later ones, by their shares."""

    jobs: list[Job]
    share: float
    most_seconds: float = float("inf")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def stages(parts: Collection[str], scratch: Path, *, is_rehearsal: bool) -> list[Stage]:
    quick = [Job(f"quick {check}", "quick.txt", [*QUICK, check]) for check in QUICK_CHECKS if "quick" in parts]
    checks = _tests(scratch) if "tests" in parts else []
    checks += [_sanitized(tool) for tool in SANITIZER_TOOLS if tool in parts]
    size = "--tiny" if is_rehearsal else "--check"
    benchmarks = [_benchmark(part, scratch, size) for part in BENCHMARK_SHARES if part in parts]
    if is_rehearsal:
        # Nothing is timed, so the benchmarks need not have the machine to themselves.
        checks, benchmarks = checks + benchmarks, []
    planned = [Stage(quick, QUICK_SECONDS, float("inf") if is_rehearsal else QUICK_SECONDS)]
    planned.append(Stage(checks, 480 if is_rehearsal else 120))
    planned += [Stage([job], BENCHMARK_SHARES[job.name]) for job in benchmarks]
    return [stage for stage in planned if stage.jobs]


def _tests(scratch: Path) -> list[Job]:
    """In several processes, for most of their time goes to compiling kernels."""
    shards = max(1, min(6, cores() // 2))
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors"]
    pytest += ["--durations=5", "-p", "no:cacheprovider", "-p", "scripts.gpu_run.shard"]
    return [
        Job(f"tests {n}/{shards}", "tests.txt", [*pytest, f"--shard={n}/{shards}", f"--basetemp={scratch}/tests{n}"])
        for n in range(1, shards + 1)
    ]


def _sanitized(tool: str) -> Job:
    # Only Triton's kernels, whose names are not mangled. Libraries probe the driver with calls that may well fail.
    options = ["--kernel-name-exclude", "regex=^_Z", "--report-api-errors", "no", "--launch-timeout", "0"]
    options += ["--error-exitcode", "86", "--print-limit", "20", *["--padding", "256"] * (tool == "memcheck")]
    # With the caching allocator, an access beyond a tensor still lands in a block that the process owns.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Job(tool, "sanitizer.txt", [find_sanitizer(), "--tool", tool, *options, *QUICK, "kernels"], environment)


def _benchmark(part: str, scratch: Path, size: str) -> Job:
    return Job(
        part, "benchmarks.txt", [sys.executable, "-m", "benchmarks", "--only", part, size, "--output", scratch / part]
    )
