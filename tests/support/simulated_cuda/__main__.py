"""Runs a command, and all that it starts, on the simulated CUDA device."""

import argparse
import os
import sys

from tests.support.simulated_cuda import DEVICE_NAME, environment, obstacle

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="how many GPUs to pretend")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if problem := obstacle() or (not options.command and "give a command"):
        parser.error(problem)
    print(f"Rehearsal on a {DEVICE_NAME}", file=sys.stderr, flush=True)
    # So that `python`, `pytest` and `torchrun` are those of this environment.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    os.execvpe(options.command[0], options.command, {**os.environ, **environment(options.devices), "PATH": path})
