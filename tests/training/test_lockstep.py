import gc
import time
from collections import UserDict
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from ddp_metrics import MeanLoss, Reporter, SyncError, accumulation_windows, global_mean, lockstep
from ddp_metrics.sync.rendezvous import Rendezvous
from tests.support import regression
from tests.support.watch import collectives, no_host_sync
from tests.training.test_global_mean import wrapped

KINDS = ["lists", "streams", "one stream"]


def as_kind(batches, kind, rank):
    return iter(batches) if kind == "streams" or (kind == "one stream" and rank == 1) else batches


def error_of(steps, kind=SyncError):
    """What was yielded before the error, and its message."""
    seen = []
    with pytest.raises(kind) as caught:
        seen.extend(steps)
    return seen, str(caught.value)


def steps_of(rank, words, kind, until):
    with collectives() as issued:
        steps = list(lockstep(as_kind(words[rank], kind, rank), until))
        assert issued() == 0
    return "".join(batch.upper() if is_real is True else batch for batch, is_real in steps)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("words", "until", "expected"),
    [
        (["ab", "cdef", "g"], "last", ["ABbb", "CDEF", "Gggg"]),
        (["ab", "cdef", "ghi"], "first", ["AB", "CD", "GH"]),
        (["ab", "cd"], "last", ["AB", "CD"]),
        (["ab", ""], "first", ["", ""]),
        (["", ""], "last", ["", ""]),
        (["ab"], "last", ["AB"]),
    ],
)
def test_every_rank_takes_equally_many_steps(ranks, kind, words, until, expected):
    assert ranks(len(words), steps_of, words, kind, until) == expected


def test_with_no_group_every_batch_is_real():
    assert list(lockstep(iter("ab"))) == [("a", True), ("b", True)]


def train(rank, wrapper, kind, lengths, steps):
    network = wrapped(wrapper)
    optimizer = torch.optim.SGD(network.parameters(), regression.RATE)
    batches = lockstep(as_kind(regression.batches(rank)[: lengths[rank]], kind, rank))
    if steps == 1:
        for batch, is_real in batches:
            global_mean(regression.losses(network, batch), batch[2] * is_real).backward()
            optimizer.step()
            optimizer.zero_grad()
        return regression.weights(network)
    windows = accumulation_windows(
        batches, steps, lambda step: regression.count(step[0]) * step[1], backward_divides=False
    )
    for (batch, is_real), scale, is_last in windows:
        with nullcontext() if is_last or wrapper == "fsdp" else network.no_sync():
            (regression.summed(network, batch) * scale * is_real).backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
    return regression.weights(network)


@pytest.mark.parametrize("steps", [1, 2], ids=["global_mean", "accumulation_windows"])
@pytest.mark.parametrize(
    ("wrapper", "kind", "lengths"), [("ddp", "streams", (7, 3)), ("ddp", "lists", (1, 4)), ("fsdp", "streams", (2, 7))]
)
def test_trains_as_one_process(ranks, wrapper, kind, lengths, steps):
    expected = pytest.approx(regression.one_process(steps, lengths=lengths), abs=1e-14)
    assert ranks(2, train, wrapper, kind, lengths, steps) == [expected] * 2


def three_batches_and_two(rank, kind):
    batches, loss = [[(1.0, 2)] * 3, [(2.0, 2)] * 2][rank], MeanLoss()
    plain = accumulation_windows(as_kind(batches, kind, rank), 2, lambda batch: batch[1], backward_divides=False)
    seen, message = error_of(plain)
    steps = lockstep(as_kind(batches, kind, rank))
    for ((value, count), is_real), _, _ in accumulation_windows(
        steps, 2, lambda step: step[0][1] * step[1], backward_divides=False
    ):
        loss.update(value, count * is_real)
    return len(seen), message, loss.compute()


@pytest.mark.parametrize("kind", KINDS)
def test_windows_raise_at_the_first_that_a_rank_lacks_and_lockstep_cures_it(ranks, kind):
    ((before, message, loss),) = set(ranks(2, three_batches_and_two, kind))
    assert (before, loss) == (2, 1.4)
    assert "window 2 on rank 1" in message
    assert "lockstep" in message


def scales_of(rank, kind):
    batches = as_kind([1] * (3 + rank), kind, rank)
    # Among frozen objects, the FSDP model of an earlier test could not be told from a live one.
    gc.unfreeze()
    try:
        return [each.scale for each in accumulation_windows(batches, 2, int, backward_divides=False) if each.is_last]
    finally:
        gc.freeze()


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_unequal_batches_in_equally_many_windows_are_no_error(ranks, kind):
    assert ranks(2, scales_of, kind) == [[2 / 4, 2 / 3]] * 2


def reports_of(rank):
    loss, reports = MeanLoss(name="loss"), []
    with Reporter(loss, every=3, on_report=reports.append) as reporter:
        for value, is_real in lockstep(iter([[10.0] * 4, [1.0] * 9][rank])):
            loss.update(value, is_real)
            reporter.step()
    return [(report.step, report.values["loss"]) for report in reports]


def test_reports_count_no_repeat(ranks):
    assert ranks(2, reports_of) == [[(3, 33 / 6), (6, 13 / 4), (9, 1)]] * 2


def in_a_subgroup(rank, kind):
    pair = dist.new_group([1, 2])
    if rank == 0:
        return None
    seen, message = error_of(lockstep(as_kind("ab" * (rank == 1), kind, rank), process_group=pair))
    return seen, message, list(lockstep(as_kind("ab"[:rank], kind, rank), process_group=pair))


@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_with_nothing_to_repeat_is_named_on_all_and_the_group_stays_usable(ranks, kind):
    _, first, second = ranks(3, in_a_subgroup, kind)
    assert first[:2] == second[:2]
    assert first[0] == []
    assert "no batch to repeat on rank 2," in first[1]
    assert (first[2], second[2]) == ([("a", True), ("a", False)], [("a", True), ("b", True)])


def astray(rank):
    _, other_end = error_of(lockstep("ab", ["first", "last"][rank]))
    steps = lockstep(iter("abc"))
    next(steps)
    _, left_early = error_of(steps if rank else (metric.compute() for metric in [MeanLoss()]))
    return other_end, left_early


def test_ranks_that_do_not_run_the_same_loop_are_told_so(ranks):
    ((other_end, left_early),) = set(ranks(2, astray))
    assert "rank 0: lockstep(until='first') at its start" in other_end
    assert "rank 1: lockstep(until='last') at step 2" in left_early
    assert "rather than `break`" in left_early


class Estimated(IterableDataset):
    def __init__(self, number):
        self.number = number

    def __len__(self):
        return 2

    def __iter__(self):
        return iter(range(self.number))


class Miscounted(list):
    def __len__(self):
        return 2


def wrong_lengths(rank):
    _, message = error_of(lockstep(Miscounted(range(1 + 2 * rank))), ValueError)
    return message, [is_real for _, is_real in lockstep(DataLoader(Estimated(1 + 2 * rank)))]


def test_a_wrong_length_is_an_error_and_that_of_a_stream_is_not_trusted(ranks):
    (short, first), (long, second) = ranks(2, wrong_lengths)
    assert "there were 1 batches" in short
    assert "there were more batches" in long
    assert (first, second) == ([True, False, False], [True] * 3)


def labels_popped(rank, kind):
    batches = [{"labels": label} for label in range(1 + 2 * rank)]
    return [batch.pop("labels") for batch, _ in lockstep(as_kind(batches, kind, rank))]


@pytest.mark.parametrize("kind", ["lists", "streams"])
def test_a_batch_that_the_loop_takes_apart_is_repeated_whole(ranks, kind):
    assert ranks(2, labels_popped, kind) == [[0, 0, 0], [0, 1, 2]]


class Pair(NamedTuple):
    inputs: dict
    source: str


def inner_labels_popped(rank, kind):
    popped = []
    for pack, key in [(list, 0), (tuple, 0), (Pair._make, 0), (lambda parts: {"inputs": parts[0]}, "inputs")]:
        batches = [pack([UserDict(labels=label), "web"]) for label in range(1 + 2 * rank)]
        steps = lockstep(as_kind(batches, kind, rank))
        popped.append([batch[key].pop("labels") for batch, _ in steps if type(batch) is type(batches[0])])
    return popped


@pytest.mark.parametrize("kind", ["lists", "streams"])
def test_so_is_a_dict_inside_a_batch(ranks, kind):
    assert ranks(2, inner_labels_popped, kind) == [[[0, 0, 0]] * 4, [[0, 1, 2]] * 4]


def drawn_at_each_step(rank):
    drawn = []
    stream = (drawn.append(None) or torch.ones(1, device="meta") for _ in range(2 + rank))
    with no_host_sync("cpu"):
        return [len(drawn) for _ in lockstep(stream)]


def test_it_neither_reads_ahead_nor_reads_a_tensor(ranks):
    assert ranks(2, drawn_at_each_step) == [[1, 2, 2], [1, 2, 3]]


def one_rank_first(rank):
    """Rank 1 takes its second step only after rank 0 has taken its last."""
    steps = lockstep(range(3 + rank))
    taken = [next(steps), *(steps if rank == 0 else ())]
    dist.barrier()
    return len([*taken, *steps])


def is_slow_to_hear_the_lengths(rank):
    store, meet = dist.distributed_c10d._get_default_store(), Rendezvous.meet

    def meet_slowly(*arguments):
        verdict = meet(*arguments)
        time.sleep(0.3 * rank)
        store.set(f"rank {rank} has heard", "")
        return verdict

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rendezvous, "meet", meet_slowly)
        list(lockstep(range(2)))
    return store.check(["rank 1 has heard"])


def test_rank_0_which_may_host_the_store_does_not_end_before_all_know_the_lengths(ranks):
    assert ranks(2, is_slow_to_hear_the_lengths) == [True, True]


def test_with_known_lengths_the_ranks_meet_only_at_the_start(ranks):
    assert ranks(2, one_rank_first) == [4, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((5,), "must be an iterable"), (([], "longest"), '"first" or "last"'), (([], None), '"last", got None')],
)
def test_bad_arguments_raise_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lockstep(*arguments)
