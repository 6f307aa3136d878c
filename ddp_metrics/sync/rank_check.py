"""Before a collective, the ranks agree that all are there and computing the same thing."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from itertools import zip_longest
from os.path import commonprefix
from typing import Final, NamedTuple

from ddp_metrics.sync import waiting
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.groups import GroupRanks
from ddp_metrics.sync.rendezvous import Absent, Decide

_SAME, _DIFFERENT = "same", "different"
_LONGEST_SIDE: Final = 1000
_OTHER_CAUSES: Final = "Otherwise those ranks are slow, stuck in another collective, or dead."
_ABSENT_FROM_COMPUTE: Final = (
    "Every rank of the group must compute the metric. The usual cause is a compute() under `if rank == 0:` or in a "
    f"hook that only one rank runs; there, use `last_computed` or `compute_local()`. {waiting.UNEVEN_RANKS} "
    f"{_OTHER_CAUSES}"
)
_RULE_OF_LOOPS: Final = (
    "Every rank of the group must run the loop, and leave it at the same step. To stop where one rank runs out of "
    "batches, use `lockstep(batches, until='first')` rather than `break`."
)

Notes = dict[str, list[str]]
"""What the ranks tell each other about some states, such as their keys or the shapes that they have grown to."""


class Agenda(NamedTuple):
    """What a rank is about to do: a title for messages, then a line for each member. All must match."""

    title: str
    members: Sequence[str] = ()
    is_loop: bool = False
    """Whether it is a step of a loop over batches, and no reduction. That decides what a message advises."""
    advice: str = ""
    """What to say of absent ranks, if it is neither a loop nor a metric."""

    def digest(self) -> bytes:
        return _digest("\n".join((self.title, *self.members)))


def _digest(text: str) -> bytes:
    return blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()


def agree(ranks: GroupRanks, agenda: Agenda, notes: Notes, timeout: float | None) -> Notes:
    """Raise `SyncError` unless all ranks arrive with this agenda. Returns the union of their notes, sorted."""
    if len(ranks.global_ranks) == 1:
        return notes
    summary = agenda.digest().hex() + (_digest(json.dumps(notes, sort_keys=True)).hex() if notes else "")
    if _meet(ranks, agenda, summary, _all_same, timeout) == _SAME:
        return notes
    return _agree_in_detail(ranks, agenda, notes, timeout)


def call_the_roll(ranks: GroupRanks, agenda: Agenda, answer: int) -> list[int]:
    """Every rank's answer. Only the hosts meet, so none waits for its GPU."""
    verdict = _meet(ranks, agenda, f"{agenda.digest().hex()} {answer}", _all_answers, None)
    if verdict == _DIFFERENT:
        # The agendas differ, so this raises.
        _agree_in_detail(ranks, agenda, {}, None)
    return [answer] * len(ranks.global_ranks) if verdict == _SAME else list(map(int, verdict.split()))


def leave(ranks: GroupRanks, agenda: Agenda) -> None:
    """Call it on every rank after a meeting that no collective follows."""
    with store_errors(agenda.title):
        ranks.rendezvous.leave()


@contextmanager
def store_errors(title: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _lost_store(title, error) from error


def _lost_store(title: str, error: RuntimeError) -> SyncError:
    return SyncError(
        f"{excerpt(title)} lost the process group's store. The process that hosts it, usually rank 0 or its launcher, "
        f"has ended. {waiting.UNEVEN_RANKS} Otherwise see its log, and restart the job. Cause: {error}"
    )


def _agree_in_detail(ranks: GroupRanks, agenda: Agenda, notes: Notes, timeout: float | None) -> Notes:
    """The details travel only when the digests differ."""
    details = json.dumps([*agenda, notes])
    verdict = json.loads(_meet(ranks, agenda, details, lambda lines: json.dumps(_compare(lines, ranks)), timeout))
    if isinstance(verdict, str):
        leave(ranks, agenda)
        raise SyncError(verdict)
    return dict(verdict)


def _meet(ranks: GroupRanks, agenda: Agenda, line: str, decide: Decide, timeout: float | None) -> str:
    seconds, patience = ranks.timeout if timeout is None else timeout, waiting.WARN_AFTER_SECONDS

    def has_waited(absent: list[int], waited: float) -> str:
        # After a restart, a rank that was killed while it waited may still seem to be there.
        names = name_ranks([ranks.global_ranks[rank] for rank in absent]) if absent else "the other ranks"
        rule = _RULE_OF_LOOPS if agenda.is_loop else agenda.advice
        causes = f"{rule} {_OTHER_CAUSES}" if rule else _ABSENT_FROM_COMPUTE
        return f"{excerpt(agenda.title)} has waited {waited:g} s for {names}. {causes}"

    def warn(absent: list[int]) -> None:
        waiting.log.warning("%s Still waiting, for up to %g s in all.", has_waited(absent, patience), seconds)

    try:
        return ranks.rendezvous.meet(line, decide, seconds, patience, warn)
    except Absent as absent:
        usable = "The process group is" if agenda.is_loop or agenda.advice else "The metric and the process group are"
        raise SyncError(f"{has_waited(absent.ranks, seconds)} {usable} still usable.") from None
    except RuntimeError as error:
        raise _lost_store(agenda.title, error) from error


def _all_same(lines: dict[int, str]) -> str:
    return _SAME if len(set(lines.values())) == 1 else _DIFFERENT


def _all_answers(lines: dict[int, str]) -> str:
    if _all_same(lines) == _SAME:
        return _SAME
    digests, _, answers = zip(*(line.partition(" ") for _, line in sorted(lines.items())), strict=True)
    return " ".join(answers) if len(set(digests)) == 1 else _DIFFERENT


def _compare(lines: dict[int, str], ranks: GroupRanks) -> str | Notes:
    """A message that names two sides that differ, or else the union of the notes."""
    sides: dict[tuple[str, ...], list[int]] = {}
    union: dict[str, set[str]] = {}
    has_loop = False
    for rank, line in sorted(lines.items()):
        title, members, is_loop, _, notes = json.loads(line)
        sides.setdefault((title, *members), []).append(ranks.global_ranks[rank])
        has_loop |= is_loop
        for state, texts in notes.items():
            union.setdefault(state, set()).update(texts)
    if len(sides) == 1:
        return {state: sorted(texts) for state, texts in union.items()}

    (first, first_ranks), (second, second_ranks), *others = sides.items()
    pairs = zip_longest(first[1:], second[1:], fillvalue="no further member") if first[1:] and second[1:] else ()
    difference = next((pair for pair in pairs if pair[0] != pair[1]), None)
    ours, theirs = (f", with {member}" for member in difference) if difference else ("", "")
    ours, theirs = first[0] + ours, second[0] + theirs
    alike = len(commonprefix([ours, theirs]))  # noqa: RUF071 - these are no paths
    both_sides = (
        f"  {name_ranks(first_ranks)}: {excerpt(ours, alike)}\n  {name_ranks(second_ranks)}: {excerpt(theirs, alike)}\n"
    ) + (f"  and {len(others)} more\n" if others else "")
    if has_loop:
        return f"The ranks are at different places in the program.\n{both_sides}{_RULE_OF_LOOPS}"
    return (
        f"The ranks are computing different metrics, so nothing was reduced.\n{both_sides}"
        "Compute the same metrics in the same order on every rank. If these are one metric that the ranks build in "
        "different places, give it the same `name=` on each. Under Lightning, the progress bar computes logged metrics "
        "early on rank 0: add the `EpochReport` callback, or read `trainer.callback_metrics` on every rank before a "
        f"manual compute(). {waiting.UNEVEN_RANKS}"
    )


def excerpt(text: str, place: int = 0) -> str:
    """Shorten a long text, such as a million groups' names, to its start and its end or the part around `place`."""
    if len(text) <= _LONGEST_SIDE:
        return text
    reach = _LONGEST_SIDE // 5
    if place < 2 * reach:
        return f"{text[: 3 * reach]} ... {text[-reach:]}"
    return f"{text[:reach]} ... {text[place - reach : place + reach]}" + " ..." * (place + reach < len(text))


def name_ranks(ranks: Sequence[int], most: int = 16) -> str:
    listed = ", ".join(map(str, ranks[:most]))
    more = f" and {len(ranks) - most} more" if len(ranks) > most else ""
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}{more}"
