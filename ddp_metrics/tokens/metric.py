"""What the metrics that take logits have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.core.built_in import BuiltInMember, BuiltInMetric, checked_first
from ddp_metrics.core.exact_member import ExactMember
from ddp_metrics.core.results import Snapshot
from ddp_metrics.state.tally import Commit, Tally
from ddp_metrics.sync.groups import global_ranks_of
from ddp_metrics.tokens.checks import checked_ignore_index, ranks_with_these_tokens
from ddp_metrics.tokens.shared_pass import SharedPass


class TokenTally(Tally):
    """Adds up one of the `TokenStatistics`, by its name."""

    def __init__(self, statistic: str) -> None:
        self.statistic = statistic
        super().__init__()


class HitTally(TokenTally):
    """Counts the labels that are among the `top_k` classes."""

    def __init__(self, top_k: int) -> None:
        self._top_k = top_k
        super().__init__("label_rank")

    @property
    def shape(self) -> dict[str, Any]:
        return {"top_k": self._top_k}

    def prepare(self, ranks: Tensor, mask: Tensor) -> Commit:
        self.pass_gate()
        return partial(self.add, ranks, mask, "hits", float(self._top_k))


class TokenMember(BuiltInMember):
    tally: TokenTally
    _ranks_with_its_tokens: Sequence[Sequence[int]] = ()

    def plan_update(self, args: Sequence[Any], kwargs: Mapping[str, Any], shared: list[Any]) -> Callable[[], Commit]:
        given = {**dict(zip(("preds", "target"), args, strict=False)), **kwargs}
        if len(given) != 2 or len(args) + len(kwargs) != 2:
            # The ordinary call lets Python say what is wrong with the arguments.
            return super().plan_update(args, kwargs, shared)
        return self.plan(given["preds"], given["target"], shared)

    def plan(self, logits: Tensor, target: Tensor, shared: list[Any]) -> Callable[[], Commit]:
        joined = None
        for work in shared:
            if joined is None and isinstance(work, SharedPass) and work.is_over(logits, target):
                joined = work
        if joined is None:
            shared.append(joined := SharedPass(logits, target))
        statistic, ignore_index = self.tally.statistic, checked_ignore_index(self.metric.ignore_index)
        joined.want(statistic, ignore_index)
        if ranks := ranks_with_these_tokens(logits):
            self._ranks_with_its_tokens = ranks

        def prepare() -> Commit:
            taker = self.tally if isinstance(self.tally, HitTally) else self.bundle
            return taker.prepare(*joined.result(statistic, ignore_index))

        return prepare

    def snapshot(self) -> Snapshot:
        # Warn here and not in the update, which may be compiled, and after which the group may change.
        if not is_compiling() and self._ranks_with_its_tokens and "copies" not in self.warn_once:
            self._warn_of_copies()
        return super().snapshot()

    def _warn_of_copies(self) -> None:
        if (route := self.route()) is None or route.gather is not None:
            return
        reduced = set(global_ranks_of(route.group))
        if (
            copies := prod(max(1, len(reduced.intersection(neighbours))) for neighbours in self._ranks_with_its_tokens)
        ) > 1:
            self.warn_once(
                "copies",
                f"{type(self.metric).__name__} adds up over ranks that share its logits, so its totals count each "
                f"token {copies} times. Give it the data-parallel `process_group`, such as `mesh.get_group('dp')`, or "
                "`sync_on_compute=False` if there is no data parallelism.",
                on_any_rank=True,
            )


class TokenMetric(BuiltInMetric):
    """A metric that takes logits and labels. A collection reads them once for all its members of this kind."""

    _exact_member_class: ClassVar[type[ExactMember]] = TokenMember

    if TYPE_CHECKING:
        _exact_member: TokenMember

    @checked_first
    def update(self, preds: Tensor, target: Tensor) -> Commit:
        """Add the tokens of `target`, given logits with one more dimension. Labels are not shifted."""
        return self._exact_member.plan(preds, target, [])()
