"""Gloo ranks in fresh processes on loopback, and pickles that such a process can open.

`multiprocessing` would not do: a fork hangs once torch has started threads, and a spawn runs the caller's script again.
"""

import faulthandler
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from types import FunctionType, ModuleType
from typing import Any, Final

import cloudpickle  # type: ignore[import-untyped]
import torch
import torch.distributed as dist

from ddp_metrics.sync.loopback import host_store, init_group

START_SECONDS: Final = 300
# Time for a stuck rank to write its stack, and for the death of a rank to be seen beside the errors that it causes.
GRACE_SECONDS: Final = 1
SHOWN_OUTPUT_BYTES: Final = 4000

_MARKER: Final = "DDP_METRICS_FRESH_RANK"
_LAUNCHER_VARIABLES: Final = ("TORCHELASTIC_", "MASTER_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_", "NODE_RANK")
_PROGRAM: Final = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


class RankFailure(Exception):
    """A rank raised, died or hung. The message says which, and where."""


class FreshRanks:
    """A context manager for `count` processes that run functions on request. They start in no process group."""

    def __init__(self, count: int) -> None:
        if _MARKER in os.environ:
            raise RuntimeError(
                "A rank of `check_metric` tried to start ranks of its own. If a module calls `check_metric` when it is "
                "imported, move that call into a function."
            )
        self._count = count
        self._ranks: list[_Rank] = []

    def __enter__(self) -> "FreshRanks":
        with ExitStack() as cleanup:
            self._ranks = [_Rank(rank, self._count, cleanup) for rank in range(self._count)]
            try:
                self._answers(self._ranks, START_SECONDS)
            except RankFailure as failure:
                raise RuntimeError(f"The ranks could not be started. {failure}") from None
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def run(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]], seconds: float) -> list[Any]:
        """``function(*arguments[rank])`` from the first ``len(arguments)`` ranks, or `RankFailure`."""
        ranks = self._ranks[: len(arguments)]
        for rank, own in zip(ranks, arguments, strict=True):
            # A rank that has died is reported when its answer is due.
            with suppress(ConnectionError):
                rank.pipe.send_bytes(pickle.dumps((function, own, seconds)))
        return self._answers(ranks, seconds)

    def form_group(self, size: int) -> None:
        """Make the first `size` ranks a new default process group."""
        try:
            self.leave_group()
            (address,) = self.run(_open_store, [()], START_SECONDS)
            self.run(_join_group, [(rank, size, *address) for rank in range(size)], START_SECONDS)
        except RankFailure as failure:
            raise RuntimeError(f"The ranks could not form a gloo group on loopback. {failure}") from None

    def leave_group(self) -> None:
        self.run(_leave_group, [()] * self._count, START_SECONDS)

    @staticmethod
    def _answers(ranks: "Sequence[_Rank]", seconds: float) -> list[Any]:
        waiting = {rank.pipe: rank for rank in ranks}
        results: dict[int, Any] = {}
        deaths: dict[int, str] = {}
        errors: dict[int, str] = {}
        deadline = monotonic() + seconds + GRACE_SECONDS
        while waiting and (ready := wait(list(waiting), max(0, deadline - monotonic()))):
            for rank in [waiting.pop(pipe) for pipe in list(waiting) if pipe in ready]:
                try:
                    result, error = pickle.loads(rank.pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    deaths[rank.number] = f"{rank.cause_of_death()}. The last output:\n{rank.last_output()}"
                    continue
                results[rank.number] = result
                if error is not None:
                    errors[rank.number] = f"raised:\n{error}"
            if deaths or errors:
                # The others may be waiting for the rank that failed.
                deadline = min(deadline, monotonic() + GRACE_SECONDS)
        hangs = {
            rank.number: f"hung: no answer within {seconds:.0f} s. The last output:\n{rank.last_output()}"
            for rank in waiting.values()
        }
        # Report the likeliest cause: a death leads to errors on other ranks, and an error leads to hangs.
        if failures := deaths or errors or hangs:
            raise RankFailure(_describe(failures))
        return [results[rank.number] for rank in ranks]


def _describe(failures: Mapping[int, str]) -> str:
    ranks_by_text: dict[str, list[str]] = {}
    for rank, text in sorted(failures.items()):
        ranks_by_text.setdefault(text.rstrip(), []).append(str(rank))
    return "\n".join(
        f"{'Ranks' if len(ranks) > 1 else 'Rank'} {', '.join(ranks)} {text}" for text, ranks in ranks_by_text.items()
    )


class _Rank:
    """The caller's side of one process."""

    def __init__(self, number: int, count: int, cleanup: ExitStack) -> None:
        self.number = number
        self._output = cleanup.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self.pipe, theirs = Pipe()
        cleanup.enter_context(self.pipe)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
        environment.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(number)))
        environment.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)))
        environment.update({_MARKER: "1", "OMP_NUM_THREADS": "1"})
        # The caller may have found this package through a working directory that it has since left.
        path = [*map(str, sys.path), str(Path(__file__).parents[1])]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno()), *path],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        cleanup.callback(self._kill)

    def _kill(self) -> int:
        if self._process.returncode is None:
            # Kill the whole session, since a metric may have started processes too. macOS refuses if the rank is dead.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()

    def cause_of_death(self) -> str:
        status = self._kill()
        return f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"died with status {status}"

    def last_output(self) -> str:
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - SHOWN_OUTPUT_BYTES))
        return self._output.read().decode(errors="replace") or "(none)"


# What runs in a rank.

_open_stores: list[object] = []


def serve(descriptor: int) -> None:
    """Answer requests until the caller ends this process."""
    os.set_inheritable(descriptor, False)
    faulthandler.enable(all_threads=False)
    pipe = Connection(descriptor)
    requests: SimpleQueue[bytes] = SimpleQueue()
    Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    answer = pickle.dumps((None, None))
    while True:
        pipe.send_bytes(answer)
        function, arguments, seconds = pickle.loads(requests.get())
        faulthandler.dump_traceback_later(seconds)
        try:
            answer = pickle.dumps((function(*arguments), None))
        except BaseException:
            answer = pickle.dumps((None, traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()


def _listen(pipe: Connection, requests: SimpleQueue[bytes]) -> None:
    """Queue the requests. This runs in a thread, so that even a stuck rank ends when its caller is killed."""
    with suppress(EOFError, OSError):
        while True:
            requests.put(pipe.recv_bytes())
    os.killpg(os.getpid(), signal.SIGKILL)


def _open_store() -> tuple[int, str]:
    """Host the store. A rank does this, because hosting changes the environment of the process."""
    _open_stores.append(store := host_store())
    return store.port, os.environ["GLOO_SOCKET_IFNAME"]


def _join_group(rank: int, size: int, port: int, interface: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME=interface, WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    init_group("gloo", rank, size, port)


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


# Pickles for a rank.


def portable_pickle(thing: object) -> bytes:
    """Pickle with cloudpickle, including the code of anything from a module that a rank must not or cannot import."""
    with io.BytesIO() as file, ExitStack() as cleanup:
        _PortablePickler(file, cleanup).dump(thing)
        return file.getvalue()


class _PortablePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, cleanup: ExitStack) -> None:
        super().__init__(file)
        self._cleanup = cleanup
        self._settled_modules = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, thing: object) -> Any:
        if type(thing) is torch.Tensor and _is_slice(thing):
            # Copy the slice, or each batch would carry the whole data set that it was cut from.
            return thing.detach().clone().requires_grad_(thing.requires_grad).__reduce_ex__(self.proto)
        if isinstance(thing, (type, FunctionType)) and thing.__module__ not in self._settled_modules:
            self._settled_modules.add(thing.__module__)
            module = sys.modules.get(thing.__module__)
            if module is not None and (_is_being_imported(module) or not _is_on_path(module)):
                cloudpickle.register_pickle_by_value(module)
                self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(thing)


def _is_slice(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.untyped_storage().nbytes() > tensor.nbytes


def _is_being_imported(module: ModuleType) -> bool:
    """Importing such a module in a rank would repeat the very call that is starting the ranks."""
    return any(
        frame.f_code.co_name == "<module>" and frame.f_globals is vars(module)
        for frame, _ in traceback.walk_stack(None)
    )


def _is_on_path(module: ModuleType) -> bool:
    """False for a module that was loaded from a file's path, as pytest's `importlib` mode loads tests."""
    package = module.__name__.partition(".")[0]
    spec = next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)
    file = getattr(module, "__file__", None)
    if spec is None or file is None or spec.origin in ("built-in", "frozen"):
        return spec is not None
    places = spec.submodule_search_locations or ([spec.origin] if spec.origin else [])
    return any(Path(os.path.abspath(file)).is_relative_to(os.path.abspath(place)) for place in places)
