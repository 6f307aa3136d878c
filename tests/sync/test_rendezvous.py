"""The protocol by itself, with threads as ranks on real stores."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from ddp_metrics.sync.loopback import LOOPBACK, host_store
from ddp_metrics.sync.rendezvous import Absent, Rendezvous


def joined(lines):
    return ",".join(line for _, line in sorted(lines.items()))


def meet(rendezvous, line, timeout=30):
    return rendezvous.meet(line, joined, timeout, timeout, print)


def in_threads(size, function):
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(function, range(size), timeout=60))


@pytest.fixture(params=["tcp", "file", "hash"])
def connect(request, tmp_path):
    server = host_store() if request.param == "tcp" else dist.HashStore()
    return {
        "tcp": lambda: dist.TCPStore(LOOPBACK, server.port),
        "file": lambda: dist.FileStore(str(tmp_path / "store")),
        "hash": lambda: server,
    }[request.param]


def test_timeouts_that_race_with_arrivals_never_split_the_ranks(connect):
    stores = [connect() for _ in range(3)]

    def run(rank):
        rendezvous, delays, verdicts = Rendezvous(stores[rank], rank, 3), random.Random(rank), []
        while len(verdicts) < 30:
            time.sleep(delays.random() * 0.004)
            try:
                verdicts.append(meet(rendezvous, str(len(verdicts)), timeout=0.003))
            except Absent:
                continue
        return verdicts

    assert in_threads(3, run) == [[f"{index},{index},{index}" for index in range(30)]] * 3


def test_a_restarted_job_goes_on_in_the_same_store(connect):
    stores = [connect() for _ in range(2)]
    for attempt in "abc":
        assert (
            in_threads(2, lambda rank, line=attempt: meet(Rendezvous(stores[rank], rank, 2), line))
            == [f"{attempt},{attempt}"] * 2
        )


class Counting:
    def __init__(self, store):
        self.store, self.requests = store, 0

    def clone(self):
        return self

    def __getattr__(self, name):
        self.requests += 1
        return getattr(self.store, name)


@pytest.mark.parametrize("size", [2, 32])
def test_requests_per_rank_do_not_depend_on_the_number_of_ranks(size):
    server = host_store()

    def run(rank):
        store = Counting(dist.TCPStore(LOOPBACK, server.port))
        rendezvous = Rendezvous(store, rank, size)
        store.requests = 0
        meet(rendezvous, "x")
        return store.requests

    assert sorted(in_threads(size, run)) == [5] * (size - 1) + [7]


def test_a_dead_store_is_not_mistaken_for_a_slow_rank():
    server = host_store()
    rendezvous = Rendezvous(dist.TCPStore(LOOPBACK, server.port, timeout=timedelta(seconds=5)), 0, 2)
    del server
    with pytest.raises(dist.DistError):
        meet(rendezvous, "x")
