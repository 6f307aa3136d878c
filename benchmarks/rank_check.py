"""How the rank check scales, on this machine's CPU alone."""

import resource
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from benchmarks import sync
from benchmarks.measure import OURS, Setting, race, require_value
from benchmarks.results import Table
from ddp_metrics.sync.loopback import LOOPBACK, host_store
from ddp_metrics.sync.rendezvous import Rendezvous

GROUP_SIZES = (2, 4, 8)


def on_ranks(setting: Setting) -> Iterator[Table]:
    table = sync.measure(setting, 16, with_stock=False)
    table.title = f"Rank check: {table.title}"
    yield table


def on_simulated_clients(setting: Setting) -> Table:
    """Threads that each have a connection to one real store. They share an interpreter, which real ranks do not."""
    clients = setting.size(1024, 8)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * clients), hard))
    server = host_store()
    ranks = [Rendezvous(dist.TCPStore(LOOPBACK, server.port), rank, clients) for rank in range(clients)]

    def meet(rendezvous: Rendezvous) -> str:
        return rendezvous.meet("0123456789abcdef", lambda lines: str(len(lines)), 120, 120, print)

    with ThreadPoolExecutor(clients) as threads:
        for verdict in threads.map(meet, ranks):
            require_value(OURS, verdict, clients)
        timings = race({OURS: lambda: list(threads.map(meet, ranks))}, setting, rounds=11, calls=1)
    return Table(f"Rank check: one round of {clients:,} simulated clients of a TCPStore", timings)
