"""Before a collective, the ranks agree that all are there and computing the same thing."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from hashlib import blake2b
from itertools import zip_longest
from typing import Final, NamedTuple

from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.groups import Peers
from ddp_metrics.sync.rendezvous import Absent, Decide

WARN_AFTER_SECONDS = 30.0

_SAME: Final = "same"
_LIKELY_CAUSE: Final = (
    "Every rank of the group must compute the metric. The usual cause is a compute() under `if rank == 0:` or in a "
    "hook that only one rank runs; there, use `last_computed` or `compute_local()`. Otherwise those ranks are slow, "
    "stuck in another collective, or dead."
)

_log = logging.getLogger("ddp_metrics")

OpenKeys = dict[str, list[str]]
"""For each member whose keys come with the data, those keys."""


class Subject(NamedTuple):
    """What a rank is about to reduce: a title for messages, then a line for each member. All must match."""

    title: str
    members: Sequence[str] = ()

    def digest(self) -> bytes:
        return _digest("\n".join((self.title, *self.members)))


def _digest(text: str) -> bytes:
    return blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()


def agree(peers: Peers, subject: Subject, keys: OpenKeys, timeout: float | None) -> OpenKeys:
    """Raise `SyncError` unless all ranks arrive with this subject. Returns the union of their keys, sorted."""
    if len(peers.ranks) == 1:
        return keys
    summary = subject.digest().hex() + (_digest(json.dumps(keys, sort_keys=True)).hex() if keys else "")
    if _meet(peers, subject, summary, _all_same, timeout) == _SAME:
        return keys
    # The details travel only when the digests differ.
    details = json.dumps([subject.title, subject.members, keys])
    verdict = json.loads(_meet(peers, subject, details, lambda lines: json.dumps(_compare(lines, peers)), timeout))
    if isinstance(verdict, str):
        raise SyncError(verdict)
    return dict(verdict)


def _meet(peers: Peers, subject: Subject, line: str, decide: Decide, timeout: float | None) -> str:
    seconds = peers.timeout if timeout is None else timeout

    def waiting(absent: list[int], waited: float) -> str:
        names = _name_ranks([peers.ranks[rank] for rank in absent])
        return f"{subject.title} has waited {waited:g} s for {names}. {_LIKELY_CAUSE}"

    def warn(absent: list[int]) -> None:
        _log.warning("%s Still waiting, for up to %g s in all.", waiting(absent, WARN_AFTER_SECONDS), seconds)

    try:
        return peers.rendezvous.meet(line, decide, seconds, WARN_AFTER_SECONDS, warn)
    except Absent as absent:
        raise SyncError(
            f"{waiting(absent.ranks, seconds)} The metric and the process group are still usable."
        ) from None
    except RuntimeError as error:
        raise SyncError(
            f"{subject.title} lost the process group's store. The process that hosts it, usually rank 0 or its "
            f"launcher, has probably died: see its log, and restart the job. Cause: {error}"
        ) from error


def _all_same(lines: dict[int, str]) -> str:
    return _SAME if len(set(lines.values())) == 1 else "different"


def _compare(lines: dict[int, str], peers: Peers) -> str | OpenKeys:
    """A message that names two sides that differ, or else the union of the keys."""
    sides: dict[tuple[str, ...], list[int]] = {}
    union: dict[str, set[str]] = {}
    for rank, line in sorted(lines.items()):
        title, members, keys = json.loads(line)
        sides.setdefault((title, *members), []).append(peers.ranks[rank])
        for member, names in keys.items():
            union.setdefault(member, set()).update(names)
    if len(sides) == 1:
        return {member: sorted(names) for member, names in union.items()}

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
