"""Before a collective, the ranks agree that all are there and computing the same thing."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from hashlib import blake2b
from itertools import zip_longest
from typing import Final, NamedTuple

from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.groups import GroupRanks
from ddp_metrics.sync.rendezvous import Absent, Decide

WARN_AFTER_SECONDS = 30.0

_SAME: Final = "same"
_LIKELY_CAUSE: Final = (
    "Every rank of the group must compute the metric. The usual cause is a compute() under `if rank == 0:` or in a "
    "hook that only one rank runs; there, use `last_computed` or `compute_local()`. Otherwise those ranks are slow, "
    "stuck in another collective, or dead."
)

_log = logging.getLogger("ddp_metrics")

Notes = dict[str, list[str]]
"""What the ranks tell each other about some states, such as their keys or the shapes that they have grown to."""


class Agenda(NamedTuple):
    """What a rank is about to reduce: a title for messages, then a line for each member. All must match."""

    title: str
    members: Sequence[str] = ()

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
    # The details travel only when the digests differ.
    details = json.dumps([agenda.title, agenda.members, notes])
    verdict = json.loads(_meet(ranks, agenda, details, lambda lines: json.dumps(_compare(lines, ranks)), timeout))
    if isinstance(verdict, str):
        raise SyncError(verdict)
    return dict(verdict)


def _meet(ranks: GroupRanks, agenda: Agenda, line: str, decide: Decide, timeout: float | None) -> str:
    seconds = ranks.timeout if timeout is None else timeout

    def waiting(absent: list[int], waited: float) -> str:
        names = _name_ranks([ranks.global_ranks[rank] for rank in absent])
        return f"{agenda.title} has waited {waited:g} s for {names}. {_LIKELY_CAUSE}"

    def warn(absent: list[int]) -> None:
        _log.warning("%s Still waiting, for up to %g s in all.", waiting(absent, WARN_AFTER_SECONDS), seconds)

    try:
        return ranks.rendezvous.meet(line, decide, seconds, WARN_AFTER_SECONDS, warn)
    except Absent as absent:
        raise SyncError(
            f"{waiting(absent.ranks, seconds)} The metric and the process group are still usable."
        ) from None
    except RuntimeError as error:
        raise SyncError(
            f"{agenda.title} lost the process group's store. The process that hosts it, usually rank 0 or its "
            f"launcher, has probably died: see its log, and restart the job. Cause: {error}"
        ) from error


def _all_same(lines: dict[int, str]) -> str:
    return _SAME if len(set(lines.values())) == 1 else "different"


def _compare(lines: dict[int, str], ranks: GroupRanks) -> str | Notes:
    """A message that names two sides that differ, or else the union of the notes."""
    sides: dict[tuple[str, ...], list[int]] = {}
    union: dict[str, set[str]] = {}
    for rank, line in sorted(lines.items()):
        title, members, notes = json.loads(line)
        sides.setdefault((title, *members), []).append(ranks.global_ranks[rank])
        for state, texts in notes.items():
            union.setdefault(state, set()).update(texts)
    if len(sides) == 1:
        return {state: sorted(texts) for state, texts in union.items()}

    (first, first_ranks), (second, second_ranks), *others = sides.items()
    pairs = zip_longest(first[1:], second[1:], fillvalue="no further member") if first[1:] and second[1:] else ()
    difference = next((pair for pair in pairs if pair[0] != pair[1]), None)
    ours, theirs = (f", with {each}" for each in difference) if difference else ("", "")
    return (
        "The ranks are computing different metrics, so nothing was reduced.\n"
        f"  {_name_ranks(first_ranks)}: {first[0]}{ours}\n"
        f"  {_name_ranks(second_ranks)}: {second[0]}{theirs}\n"
        + (f"  and {len(others)} more\n" if others else "")
        + "Compute the same metrics in the same order on every rank. If these are one metric that the ranks build in "
        "different places, give it the same `name=` on each. Under Lightning, the progress bar computes logged metrics "
        "early on rank 0: add the `EpochReport` callback, or read `trainer.callback_metrics` on every rank before a "
        "manual compute()."
    )


def _name_ranks(ranks: Sequence[int], most: int = 16) -> str:
    listed = ", ".join(map(str, ranks[:most]))
    more = f" and {len(ranks) - most} more" if len(ranks) > most else ""
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}{more}"
