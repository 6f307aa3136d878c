"""One pass over a batch's logits, for all the members of a collection that were given them."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.kernels.logit_moments import STATISTICS, Columns, marked, mask_of, out_of_range
from ddp_metrics.tokens.checks import checked_tokens
from ddp_metrics.tokens.statistics import read


class SharedPass:
    """Members first say what they want. The first of them to ask for its result sets off the pass."""

    def __init__(self, logits: Tensor, target: Tensor) -> None:
        self._logits, self._target = logits, target
        self._tokens = checked_tokens(logits, target)
        self._wanted: list[str] = []
        self._ignored: list[int | None] = []
        self._found: Columns | None = None

    def is_over(self, logits: Tensor, target: Tensor) -> bool:
        if logits is self._logits and target is self._target:
            return True
        if is_compiling():
            return False
        # Each member of `update_each` may have been given a `logits[:, :-1]` of its own.
        mine, other = self._tokens, checked_tokens(logits, target)
        return mine.shard == other.shard and _is_same(mine.logits, other.logits) and _is_same(mine.target, other.target)

    def want(self, statistic: str, ignore_index: int | None) -> None:
        self._wanted.append(statistic)
        if ignore_index not in self._ignored:
            self._ignored.append(ignore_index)

    def result(self, statistic: str, ignore_index: int | None) -> tuple[Tensor, Tensor]:
        """The values, and the mask of those that count."""
        tokens, wanted = self._tokens, [name for name in STATISTICS if name in self._wanted]
        if len(self._ignored) == 1:
            if self._found is None:
                self._found = read(tokens, ignore_index, wanted)
            return self._found[statistic], self._found["mask"]
        # Members ignore different labels. So the pass scores every position, and each member judges the labels.
        is_bad = out_of_range(tokens.target, tokens.vocabulary, ignore_index)
        if self._found is None:
            self._found = read(
                tokens._replace(target=tokens.target.long().clamp(0, tokens.vocabulary - 1)), None, wanted
            )
        return marked(self._found[statistic], is_bad), mask_of(tokens.target, ignore_index)


def _is_same(first: Tensor, second: Tensor) -> bool:
    """Compare by storage and not by address: all empty shards have one address, and every rank must decide alike."""
    if type(first) is not torch.Tensor or type(second) is not torch.Tensor:
        return False
    layouts = [(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()) for tensor in (first, second)]
    return first.untyped_storage() is second.untyped_storage() and layouts[0] == layouts[1]
