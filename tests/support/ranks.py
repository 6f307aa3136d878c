"""Real gloo ranks on loopback, started once and shared between tests."""

import gc
import multiprocessing
import os
import socket
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from time import monotonic

import pytest
import torch
import torch.distributed as dist

from ddp_metrics.sync.loopback import LOOPBACK, host_store

DEADLINE_SECONDS = 90
needs_list_keys = pytest.mark.skipif(
    not hasattr(dist.Store, "list_keys"), reason="this torch cannot list a store's keys"
)


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _serve(pipe, rank, port):
    torch.set_num_threads(1)
    # One connection for all tasks. torch looks up the host's name for each new one, which now and then takes seconds.
    connection = dist.TCPStore(LOOPBACK, port)
    # Garbage may hold a process group, and a forked loader worker crashes if it frees that.
    os.register_at_fork(before=gc.collect)
    while task := pipe.recv():
        function, args, size, prefix, backend = task
        environment = dict(os.environ)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port))
        try:
            store = dist.PrefixStore(prefix, connection)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60))
            pipe.send((True, _plain(function(rank, *args))))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
        # The group stays up until all have answered, or a quick rank would cut off a slow one.
        pipe.recv()
        # DDP must go before its group. If it frees the group, torch can deadlock: it keeps Python's lock while it
        # waits for gloo's threads, which need that lock.
        gc.collect()
        dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)
        # What this task has imported need not be walked through at each later collection.
        gc.collect()
        gc.freeze()


def _plain(result):
    """Tensors as floats and lists, which compare with `==` and need no shared memory."""
    if isinstance(result, torch.Tensor):
        return result.tolist()
    if isinstance(result, dict):
        return {key: _plain(each) for key, each in result.items()}
    if isinstance(result, (list, tuple)):
        return (list if isinstance(result, list) else tuple)(map(_plain, result))
    return result


class Ranks:
    """Each call gets a new process group on the same processes. After a failure, they are replaced."""

    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["pytest", "tests.support.warm_start"])
        self._store = host_store()
        self._workers = []
        self._calls = 0

    def __call__(self, size, function, *args, dying=(), backend="gloo", deadline=DEADLINE_SECONDS):
        """Return ``function(rank, *args)`` of each rank. Those in `dying` may end without an answer, and give None."""
        while len(self._workers) < size:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs, len(self._workers), self._store.port))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        self._calls += 1
        pipes = [pipe for _, pipe in self._workers[:size]]
        try:
            for pipe in pipes:
                pipe.send((function, args, size, f"test{self._calls}", backend))
            results = self._collect(pipes, dying, monotonic() + deadline)
        except BaseException:
            self.close()
            raise
        if dying:
            self.close()
        else:
            for pipe in pipes:
                pipe.send("all have answered")
        return results

    def _collect(self, pipes, dying, deadline):
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - monotonic()))
            assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} missed the deadline"
            for pipe in ready:
                try:
                    succeeded, results[pipe] = pipe.recv()
                except EOFError:
                    succeeded, results[pipe] = pipes.index(pipe) in dying, None
                assert succeeded, f"rank {pipes.index(pipe)} failed:\n{results[pipe]}"
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []
