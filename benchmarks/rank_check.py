"""How the rank check scales, on this machine's CPU alone."""

import multiprocessing
import os
import resource
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from threading import Barrier
from time import process_time

import numpy as np
import torch.distributed as dist

from benchmarks import sync
from benchmarks.measure import OURS, Setting, Timing, require_value
from benchmarks.results import Table
from ddp_metrics.sync.loopback import LOOPBACK, host_store
from ddp_metrics.sync.rendezvous import Rendezvous

GROUP_SIZES = (2, 4, 8)
# A gloo group has a socket for each pair of ranks, and here one process holds them all.
MOST_IN_A_SIDE_GROUP = 64


def on_ranks(setting: Setting) -> Iterator[Table]:
    table = sync.measure(setting, 16, with_stock=False)
    table.title = f"Rank check: {table.title}"
    yield table


def on_simulated_clients(setting: Setting) -> Iterator[Table]:
    """Threads stand for the ranks, each with its own connection to a real store in another process."""
    sizes = (4, 12) if setting.tiny else (16, 64, 1024)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(16 * sizes[-1], hard)), hard))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server:
        port = server.submit(_host).result()
        os.environ["GLOO_SOCKET_IFNAME"] = server.submit(os.getenv, "GLOO_SOCKET_IFNAME").result()

        def work_of_the_store(work: Callable[[int], object], size: int, rounds: int) -> Timing:
            seconds = []
            with ThreadPoolExecutor(size) as threads:
                for _ in range(1 + setting.size(rounds)):
                    before = server.submit(process_time).result()
                    list(threads.map(work, range(size)))
                    seconds.append(server.submit(process_time).result() - before)
            return Timing(*np.percentile(seconds[1:], [50, 25, 75, 50]).tolist())

        timings, per_rank = {}, {}
        for size in sizes:
            stores = [dist.PrefixStore(str(size), dist.TCPStore(LOOPBACK, port)) for _ in range(size)]
            ranks = [Rendezvous(store, rank, size) for rank, store in enumerate(stores)]
            contenders = {OURS: partial(_meet, ranks), "one request a rank": partial(_least, stores)}
            if size <= MOST_IN_A_SIDE_GROUP:
                contenders["setting up a gloo group"] = partial(_side_group, stores, Barrier(size), Counter())
            for name, work in contenders.items():
                timings[label := f"{name}, {size:,} ranks"] = work_of_the_store(work, size, 7)
                per_rank[label] = timings[label].median / size * 1e6
    yield Table("Rank check: processor time of a TCPStore's server", timings, {"us for each rank": per_rank})


@cache
def _store() -> dist.TCPStore:
    return host_store()


def _host() -> int:
    return _store().port


def _meet(ranks: list[Rendezvous], rank: int) -> None:
    verdict = ranks[rank].meet("0123456789abcdef", lambda lines: str(len(lines)), 120, 120, print)
    require_value(OURS, verdict, len(ranks))


def _least(stores: list[dist.Store], rank: int) -> None:
    """No meeting through one server can do with less: each rank must at least say that it is there."""
    stores[rank].add("arrivals", 1)


def _side_group(stores: list[dist.Store], all_connected: Barrier, rounds: Counter[int], rank: int) -> None:
    """The ranks could meet in a gloo group with no server. But to connect it, each asks the store about all others."""
    rounds[rank] += 1
    group = dist.ProcessGroupGloo(dist.PrefixStore(str(rounds[rank]), stores[rank]), rank, len(stores))
    all_connected.wait()
    del group
