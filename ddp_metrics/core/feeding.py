"""How a collection's members take an input: each metric once, and ours only if none of them refuses it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from ddp_metrics.core.member import Member
from ddp_metrics.core.reduction import MemberSet, uncompiled
from ddp_metrics.core.shared_update import SharedUpdate, alike
from ddp_metrics.state.bundle import Bundle, commit_together
from ddp_metrics.state.tally import Commit


class KeyedMember(NamedTuple):
    """A metric to feed, and the key of the first member that it belongs to."""

    key: str
    member: Member


def _each_once(members: Mapping[str, Member]) -> tuple[list[KeyedMember], str | None]:
    """The metrics to feed, less those that a wrapper among them feeds; and why that cannot work, if it cannot."""
    fed: dict[int, KeyedMember] = {}
    for key, member in members.items():
        for fed_member in member.fed_members:
            if id(fed_member.metric) not in fed:
                fed[id(fed_member.metric)] = KeyedMember(key, fed_member)
    inner_of = {identity: keyed.member.inner_metrics for identity, keyed in fed.items()}
    wrapped = {id(metric) for inner in inner_of.values() for metric in inner}
    outermost = {identity: keyed for identity, keyed in fed.items() if identity not in wrapped}
    wrapped_by: dict[int, str] = {}
    obstacle = None
    for identity, (key, _) in outermost.items():
        for inner in inner_of[identity]:
            if id(inner) in wrapped_by:
                obstacle = (
                    f"The members {wrapped_by[id(inner)]!r} and {key!r} wrap the same {type(inner).__name__}, which "
                    "would count each update twice. Give one of them a `clone()` of it."
                )
            wrapped_by[id(inner)] = key
    return list(outermost.values()), obstacle


class Feeding:
    """The plan for updating a collection's members. It is made once, and holds while the members stay the same."""

    def __init__(self, members: Mapping[str, Member]) -> None:
        self._members = members
        fed, self._obstacle = _each_once(members)
        self._checked = [keyed for keyed in fed if keyed.member.checks_first]
        self._unchecked = [keyed for keyed in fed if not keyed.member.checks_first]
        self._bundled = [keyed for keyed in self._checked if keyed.member.bundled is not None]
        self._unbundled = [keyed for keyed in self._checked if keyed.member.bundled is None]
        tallies = [keyed.member.bundled for keyed in self._bundled if keyed.member.bundled is not None]
        self._bundle = Bundle(tallies) if tallies else None
        self._whole_bundle = self._bundle if len(tallies) == len(fed) else None
        self._confusion = _first_confusion(fed)
        self._shared: list[tuple[Member, Callable[..., Any] | None]] | None = None

    def update(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._whole_bundle is not None and not kwargs:
            try:
                return self._whole_bundle.add(*args)
            except (TypeError, ValueError) as error:
                raise _naming(self._bundled[0], error) from None
        commits = self._prepare(args, kwargs)
        for member, shared in self._with_shared_updates():
            (shared or member.metric.update)(*args, **member.keywords_among(kwargs))
        for commit in commits:
            commit()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], member_set: MemberSet) -> dict[str, Any]:
        """Update all, and return each member's value for this batch."""
        values: dict[int, Any] = {}
        if self._whole_bundle is not None:
            self.update(args, kwargs)
        else:
            commits = self._prepare(args, kwargs)
            values = {
                id(member.metric): member.call(args, member.keywords_among(kwargs)) for _, member in self._unchecked
            }
            for commit in commits:
                commit()
        # Members that sync on step do so together. Each remembers its value, so that it need not sync again below.
        if synced := {key: member for key, member in self._checked if member.metric.dist_sync_on_step}:
            uncompiled(lambda: member_set._replace(members=synced).remember_step_values())

        def value_of(member: Member) -> Any:
            return values[id(member.metric)] if id(member.metric) in values else member.step_value()

        return {key: member.step_from(value_of) for key, member in self._members.items()}

    def update_each(self, inputs: Mapping[str, Any], keywords: dict[str, Any]) -> None:
        _require_taken(keywords, [*self._checked, *self._unchecked])
        calls: dict[int, tuple[KeyedMember, tuple[Any, ...]]] = {}
        owners: dict[int, str] = {}
        for key, given in inputs.items():
            for member in self._members[key].fed_members:
                for metric in (member.metric, *member.inner_metrics):
                    if owners.setdefault(id(metric), key) != key:
                        raise ValueError(
                            f"The members {owners[id(metric)]!r} and {key!r} share a metric. Name only one."
                        )
                calls[id(member.metric)] = KeyedMember(key, member), given if isinstance(given, tuple) else (given,)
        commits = _prepared([(fed, args) for fed, args in calls.values() if fed.member.checks_first], keywords)
        for (_, member), args in calls.values():
            if not member.checks_first:
                _claim_loaded_totals(member)
                member.metric.update(*args, **member.keywords_among(keywords))
        commit_together(commits)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Commit]:
        if self._obstacle is not None:
            raise ValueError(self._obstacle)
        if self._confusion is not None and self._confusion[0] < len(args):
            raise TypeError(self._confusion[1])
        if kwargs:
            _require_taken(kwargs, [*self._bundled[:1], *self._unbundled, *self._unchecked])
        commits = _prepared([(keyed, args) for keyed in self._unbundled], kwargs)
        if self._bundle is not None:
            try:
                commits.append(self._bundle.prepare(*args, **self._bundled[0].member.keywords_among(kwargs)))
            except (TypeError, ValueError) as error:
                raise _naming(self._bundled[0], error) from None
        for _, member in self._unchecked:
            _claim_loaded_totals(member)
        return commits

    def _with_shared_updates(self) -> Sequence[tuple[Member, Callable[..., Any] | None]]:
        """The members whose own code checks the input. Of a group that shares an update, only the first is listed."""
        if is_compiling() or len(self._unchecked) < 2:
            return [(member, None) for _, member in self._unchecked]
        if self._shared is None or not all(update.is_still_right() for _, update in self._shared if update):  # type: ignore[attr-defined]
            members = [member for _, member in self._unchecked]
            self._shared = [
                (members[group[0]], SharedUpdate([members[at].metric for at in group]) if len(group) > 1 else None)
                for group in alike([member.metric for member in members])
            ]
        return self._shared


def _claim_loaded_totals(member: Member) -> None:
    if not is_compiling() and member.loaded_alone_at is not None:
        member.claim_loaded_totals()


def _first_confusion(fed: Sequence[KeyedMember]) -> tuple[int, str] | None:
    """The first position that is a `weight` to one member and a `target` to another, with the error for it."""
    takers: dict[tuple[int, str], str] = {}
    for key, member in fed:
        for position, name in enumerate(member.positionals):
            takers.setdefault((position, name), key)
    for position in sorted(at for at, name in takers if name == "weight"):
        if (position, "target") in takers:
            return position, (
                f"Argument {position + 1} would be a `weight` to the member {takers[position, 'weight']!r} and a "
                f"`target` to {takers[position, 'target']!r}. Give each member its own arguments with `update_each`."
            )
    return None


def _require_taken(keywords: dict[str, Any], fed: Sequence[KeyedMember]) -> None:
    taken = {name for _, member in fed for name in member.keywords_among(keywords)} if keywords else ()
    if unused := [name for name in keywords if name not in taken]:
        raise TypeError(f"No member of the collection takes the argument {unused[0]!r}.")


def _prepared(calls: Sequence[tuple[KeyedMember, Sequence[Any]]], kwargs: dict[str, Any]) -> list[Commit]:
    shared: list[Any] = []
    plans, commits = [], []
    try:
        for fed, args in calls:
            plans.append((fed, fed.member.plan_update(args, fed.member.keywords_among(kwargs), shared)))
        for fed, prepare in plans:  # noqa: B007 - the handler below reads `fed`
            commits.append(prepare())
    except (TypeError, ValueError) as error:
        raise _naming(fed, error) from None
    return commits


def _naming(fed: KeyedMember, error: Exception) -> Exception:
    text = str(error)
    # Python's message for a wrong number of arguments would name a method of `Bundle`, which the user never called.
    for stand_in in (Bundle.add, Bundle.prepare):
        text = text.replace(f"{stand_in.__qualname__}()", f"{type(fed.member.metric).__name__}.update()")
    return type(error)(f"Member {fed.key!r}: {text}")
