"""Runs Python programs as a user would, with a deadline."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.ranks import LOOPBACK, free_port

ROOT = Path(__file__).parents[2]


def start(*arguments, cwd=ROOT, env=None, **streams):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    environment.pop("TRITON_INTERPRET", None)
    environment.update(env or {})
    streams = streams or {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, env=environment, text=True, start_new_session=True, **streams)


def finish(process, *, deadline=180, status=0):
    try:
        out, err = process.communicate(timeout=deadline)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    assert process.returncode == status, f"{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def python(*arguments, deadline=180, status=0, **options):
    return finish(start(*arguments, **options), deadline=deadline, status=status)


def torchrun(ranks, port=None):
    """Arguments for `python` that launch `ranks` processes on loopback."""
    address = [f"--master-addr={LOOPBACK}", f"--master-port={port or free_port()}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]
