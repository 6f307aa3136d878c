"""The protocol by itself, with threads as ranks on real stores."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch.distributed as dist

from ddp_metrics.sync.long_values import MISSING
from ddp_metrics.sync.loopback import LOOPBACK, host_store
from ddp_metrics.sync.rendezvous import Absent, Rendezvous


def joined(lines):
    return ",".join(line for _, line in sorted(lines.items()))


def meet(rendezvous, line, timeout=30):
    return rendezvous.meet(line, joined, timeout, timeout, print)


def in_threads(size, function):
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(function, range(size), timeout=60))


@pytest.fixture(autouse=True, params=["few ranks", "many ranks"])
def counts_arrivals(request, monkeypatch):
    """Small and large groups find their last rank and wait for it in different ways, and both must hold at any size."""
    is_many = request.param == "many ranks"
    monkeypatch.setattr("ddp_metrics.sync.rendezvous._FEW_RANKS", 0 if is_many else 32)
    monkeypatch.setattr("ddp_metrics.sync.rendezvous._MOST_RANKS_THAT_POLL", 0 if is_many else 32)
    return is_many


@pytest.fixture(params=["tcp", "file", "hash"])
def connect(request, tmp_path):
    server = host_store() if request.param == "tcp" else dist.HashStore()
    return {
        "tcp": lambda: dist.TCPStore(LOOPBACK, server.port),
        "file": lambda: dist.FileStore(str(tmp_path / "store")),
        "hash": lambda: server,
    }[request.param]


@pytest.mark.sweep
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


class Killed(BaseException):
    pass


class Dying:
    """A connection whose process is killed after so many requests, and so cleans nothing up."""

    def __init__(self, store, requests):
        self.store, self.requests = store, requests

    def __getattr__(self, name):
        self.requests -= 1
        if self.requests < 0:
            raise Killed
        return getattr(self.store, name)


@pytest.mark.sweep
def test_a_new_group_meets_wherever_a_rank_of_the_last_was_killed():
    server, deaths = host_store(), 0
    stores = [dist.TCPStore(LOOPBACK, server.port) for _ in range(2)]

    def old_job(rank, requests):
        rendezvous = Rendezvous(Dying(stores[rank], requests if rank == requests % 2 else 1000), rank, 2)
        try:
            for _ in range(3):
                meet(rendezvous, "old", timeout=0.03)
        except (Killed, Absent) as error:
            return isinstance(error, Killed)
        return False

    def new_job(rank):
        rendezvous = Rendezvous(stores[rank], rank, 2)
        return [meet(rendezvous, f"{number}{'ab'[rank]}") for number in range(5)]

    for requests in range(36):
        deaths += sum(in_threads(2, partial(old_job, requests=requests)))
        assert in_threads(2, new_job) == [[f"{number}a,{number}b" for number in range(5)]] * 2
    assert deaths >= 10


def test_lines_and_verdicts_of_more_than_a_store_takes_at_once(connect):
    stores, lines = [connect() for _ in range(2)], ["a" * 9_000_000, "b"]

    def run(rank):
        rendezvous = Rendezvous(stores[rank], rank, 2)
        return meet(rendezvous, lines[rank]) == ",".join(lines), meet(rendezvous, "short")

    assert in_threads(2, run) == [(True, "short,short")] * 2


class Counting:
    """Counts the requests, and apart from them the looks for a value that is not there yet."""

    def __init__(self, store):
        self.store, self.requests, self.looks = store, 0, 0

    def compare_set(self, *arguments):
        value = self.store.compare_set(*arguments)
        self.looks += value == MISSING
        self.requests += value != MISSING
        return value

    def __getattr__(self, name):
        self.requests += 1
        return getattr(self.store, name)


@pytest.mark.sweep
@pytest.mark.parametrize("size", [2, 32])
def test_requests_per_rank_do_not_depend_on_the_number_of_ranks(size, counts_arrivals):
    server = host_store()

    def run(rank):
        store = Counting(dist.TCPStore(LOOPBACK, server.port))
        rendezvous = Rendezvous(store, rank, size)
        meet(rendezvous, "x")
        first, store.requests = store.requests, 0
        meet(rendezvous, "x")
        return first, store.requests

    firsts, seconds = zip(*in_threads(size, run), strict=True)
    # The first to arrive clears a slot, with two more.
    assert sorted(seconds) == ([4] * (size - 1) + [6] if counts_arrivals else [3] * (size - 1) + [5])
    # The first meeting also clears away what an earlier group has left.
    assert max(firsts) <= 30


def test_a_long_wait_asks_the_store_ever_less_often_and_holds_up_no_other_thread(counts_arrivals):
    if counts_arrivals:
        pytest.skip("a large group waits in the store")
    server = host_store()
    shared = dist.TCPStore(LOOPBACK, server.port)
    store = Counting(shared)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(meet, Rendezvous(store, 0, 2), "a")
        time.sleep(0.5)
        before, began = store.looks, time.monotonic()
        time.sleep(0.5)
        assert (store.looks - before) / (time.monotonic() - began) < 30
        # On the very connection that the other rank waits on.
        assert meet(Rendezvous(shared, 1, 2), "b", timeout=5) == waiting.result() == "a,b"


def test_a_dead_store_is_not_mistaken_for_a_slow_rank():
    server = host_store()
    rendezvous = Rendezvous(dist.TCPStore(LOOPBACK, server.port, timeout=timedelta(seconds=5)), 0, 2)
    del server
    with pytest.raises(dist.DistError):
        meet(rendezvous, "x")
