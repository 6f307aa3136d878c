"""scripts/gpu, and through it a rehearsal of all GPU tests and benchmarks on the simulated device."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from time import monotonic, sleep

import pytest

from scripts.gpu_run import __main__ as runner
from scripts.gpu_run import jobs, parts
from scripts.gpu_run.jobs import Job
from tests.support.programs import ROOT, finish, python
from tests.support.simulated_cuda import DEVICE_NAME
from tests.support.simulated_cuda.child import simulation

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")

# It finds a race, and runs the program for any other tool.
SANITIZER = """#!/bin/sh
echo "caching off: $PYTORCH_NO_CUDA_MEMORY_CACHING, arguments: $*"
while [ "${1#--}" != "$1" ]; do
    case $1 in --tool) tool=$2 ;; --error-exitcode) on_error=$2 ;; esac
    shift 2
done
[ "$tool" = racecheck ] && echo "RACECHECK SUMMARY: 1 hazard displayed" && exit "${on_error:-0}"
exec "$@"
"""


def script(*arguments, status, cwd=ROOT, **variables):
    command, environment = [ROOT / "scripts/gpu", *arguments], {**os.environ, "PYTHON": sys.executable, **variables}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen(command, cwd=cwd, env=environment, text=True, start_new_session=True, **streams)
    return finish(process, deadline=1860, status=status)


def verdicts_in(folder):
    return dict(re.findall(r"^(.+?) +\d+ s  (.*)", (folder / "summary.txt").read_text(), re.M))


@pytest.mark.sweep
def test_a_rehearsal_of_all_gpu_tests_and_benchmarks(tmp_path):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    path, folder = f"{tmp_path}{os.pathsep}{os.environ['PATH']}", tmp_path / "new folder"
    # The simulation runs on the CPU, with every kernel in the interpreter, so a GPU's time limit is no measure for it.
    output = script(folder.name, "--seconds", "1800", cwd=tmp_path, status=1, PATH=path, **simulation()).stdout

    verdicts, texts = verdicts_in(folder), {file.name: file.read_text() for file in folder.glob("*.txt")}
    assert {name: each for name, each in verdicts.items() if each != "passed"} == {
        "racecheck": "FAILED: exit status 86"
    }, output
    assert sorted(list(verdicts)[:5]) == sorted(f"quick {check}" for check in parts.QUICK_CHECKS)
    assert {name.split()[0] for name in verdicts} == {*parts.PARTS, "plot"}
    assert sum(map(int, re.findall(r"^(\d+) passed", texts["tests.txt"], re.M))) >= 250
    assert "caching off: 1, arguments: --tool memcheck" in texts["sanitizer.txt"]
    assert "token_losses of" in texts["sanitizer.txt"]

    results = json.loads((folder / "results.json").read_text())
    targets = [(each["bound"], each["goal"]) for table in results["tables"] for each in table["targets"]]
    assert {(5, 10), (80, 90), (60, None), (20, None), (0.5, None)} <= set(targets)
    assert "compute() of 16 on a one-rank nccl group" in texts["benchmarks.txt"]
    assert (folder / "results.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(folder.rglob("*"))) == 7
    for first_line in (text.splitlines()[0] for text in (output, results["machine"]["GPU"], *texts.values())):
        assert DEVICE_NAME in first_line


@pytest.mark.sweep
def test_the_quick_pass_fails_if_plain_torch_stands_in():
    environment = {**simulation(), "DDP_METRICS_PLAIN_TORCH": "1"}
    assert "plain torch stood in" in python(*parts.QUICK[1:], "kernels", env=environment, status=1).stderr


@pytest.mark.sweep
def test_mistakes_get_one_line_and_spare_earlier_results(tmp_path):
    (tmp_path / "summary.txt").write_text("earlier")
    assert "there is no part 'qiuck'" in script(tmp_path, "qiuck", status=2).stderr
    assert "cannot make the folder" in script(tmp_path / "summary.txt", status=2).stderr
    assert script(tmp_path, status=1, CUDA_VISIBLE_DEVICES="").stderr == "torch sees no CUDA device.\n"
    assert (tmp_path / "summary.txt").read_text() == "earlier"


def test_on_hardware_each_benchmark_runs_alone_and_is_checked(tmp_path):
    quick, checks, *timed = parts.stages(parts.PARTS, tmp_path, is_rehearsal=False)
    assert quick.most_seconds == 120
    assert {job.log for job in checks.jobs} == {"tests.txt", "sanitizer.txt"}
    assert [[job.name for job in stage.jobs] for stage in timed] == [["update"], ["logits"], ["sync"], ["training"]]
    assert all("--check" in stage.jobs[0].command and "--tiny" not in stage.jobs[0].command for stage in timed)


@pytest.mark.sweep
def test_the_shards_run_each_test_once(tmp_path):
    (tmp_path / "test_five.py").write_text("".join(f"def test_{n}(): pass\n" for n in range(5)))
    pytest_with = ["-m", "pytest", "-v", "-p", "scripts.gpu_run.shard"]
    outputs = [python(*pytest_with, f"--shard={n}/2", cwd=tmp_path).stdout for n in (1, 2)]
    assert [re.findall(r"test_(\d) PASSED", output) for output in outputs] == [["0", "2", "4"], ["1", "3"]]


def program(name, source):
    return Job(name, "tests.txt", [sys.executable, "-S", "-c", f"import os, signal, subprocess, time\n{source}"])


@pytest.fixture
def run_stages(monkeypatch, tmp_path):
    """The real runner, on the given jobs, each in a stage of its own, and on a machine with no sanitizer."""

    def run(*programs, arguments):
        monkeypatch.setattr(parts, "stages", lambda *_, **__: [parts.Stage([each], 100) for each in programs])
        monkeypatch.setattr(sys, "argv", ["gpu", str(tmp_path), *arguments])
        with pytest.raises(SystemExit) as caught:
            runner.main()
        return caught.value.code, verdicts_in(tmp_path)

    monkeypatch.setattr(runner, "PROBE", "print('a made-up machine')")
    monkeypatch.setattr(parts, "find_sanitizer", lambda: None)
    monkeypatch.setattr(jobs, "GRACE_SECONDS", 0.3)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def is_running(process):
    sleep(0.2)
    stat = Path(f"/proc/{process}/stat")
    return stat.exists() and ") Z " not in stat.read_text()


@pytest.mark.sweep
def test_it_goes_on_after_a_crash_and_a_hang_and_ends_in_time(run_stages, tmp_path):
    hang = """
signal.signal(signal.SIGINT, signal.SIG_IGN)
print("its rank is", subprocess.Popen(["sleep", "60"], start_new_session=True).pid, flush=True)
time.sleep(60)
"""
    look = f"assert 'its rank is' in open({str(tmp_path / 'tests.txt')!r}).read()"
    crash, absent = (
        program("crash", "os.kill(os.getpid(), signal.SIGKILL)"),
        Job("absent", "tests.txt", [tmp_path / "x"]),
    )
    started_at = monotonic()
    status, verdicts = run_stages(
        crash, absent, program("hang", hang), program("look", look), arguments=["tests", "--seconds", "5"]
    )
    assert monotonic() - started_at < 5
    found = {name: verdict.split(":")[0] for name, verdict in verdicts.items()}
    assert (status, found) == (1, {"crash": "FAILED", "absent": "FAILED", "hang": "OVERRAN", "look": "passed"})
    assert not is_running(re.search(r"its rank is (\d+)", (tmp_path / "tests.txt").read_text())[1])


def test_when_it_is_told_to_end_it_keeps_what_was_printed(run_stages, tmp_path):
    stopper = program("stopper", "print('so far', flush=True); os.kill(os.getppid(), signal.SIGTERM); time.sleep(60)")
    result = run_stages(stopper, program("later", ""), arguments=["tests"])
    assert result == (1, {"stopper": "STOPPED", "later": "NOT STARTED: stopped"})
    assert "so far" in (tmp_path / "tests.txt").read_text()


def test_a_missing_sanitizer_is_named_and_old_results_go(run_stages, tmp_path):
    (tmp_path / "results.json").write_text("{}")
    assert run_stages(arguments=["memcheck"]) == (0, {"memcheck": "skipped: compute-sanitizer is not installed"})
    assert not (tmp_path / "results.json").exists()
