"""The sums behind one log, and their entry in a checkpoint. See docs/reference.md before changing that."""

from collections.abc import Mapping
from typing import Any, Final

import torch

from ddp_metrics.core import saved
from ddp_metrics.core.member import route_through
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.ledger.ledger import Ledger
from ddp_metrics.sync.groups import global_rank
from ddp_metrics.sync.payload import Route
from ddp_metrics.warn_once import WarnOnce

LOSS, ACCURACY, ENTROPY = "token_loss", "token_accuracy", "token_entropy"
PERPLEXITY, TOKENS = "perplexity", "target_tokens"
BUILT_IN: Final = (LOSS, PERPLEXITY, ACCURACY, ENTROPY, TOKENS)
SAMPLE_LOSS, SAMPLE_ACCURACY, SAMPLES = "sample_loss", "sample_accuracy", "samples"
SAMPLE_KEYS: Final = (SAMPLE_LOSS, SAMPLE_ACCURACY, SAMPLES)
OF_SAMPLES: Final = (f"ddp_metrics/{SAMPLE_LOSS}", f"ddp_metrics/{SAMPLE_ACCURACY}")
"""What a classifier's sums go by, since users may log values of their own under the plain names."""
LOWER_IS_BETTER: Final = (PERPLEXITY, ENTROPY)
"""The Trainer knows that of the names that end in "loss", so there a higher one is the user's choice."""

_SAVED_CLASS: Final = "Tracker"
_VERSION: Final = 2


class Means:
    """The token metrics and the user's own values, by name. A rank may lack some, or all."""

    def __init__(self, of: str, *, over_ranks: bool) -> None:
        self.ledger, self._title, self._is_over_ranks = Ledger(), f"The log of {of} from track()", over_ranks

    def _route(self) -> Route | None:
        return route_through(None, None) if self._is_over_ranks else None

    def take(self, warn_once: WarnOnce) -> dict[str, float]:
        """The values over all ranks, and start anew. What has no data is left out."""
        sheet = self.ledger.reduced(self._route(), self._title)
        self.ledger.clear()
        values, _, counts, left_out = self.ledger.values_in(sheet, self._route(), may_wait=True)
        for name in left_out:
            warn_once(("transform", name), f"{name!r} is left out of this log: it has a `transform` that is not saved.")
        if LOSS in values:
            values[PERPLEXITY] = torch.tensor(values[LOSS], dtype=torch.float64, device=CPU).exp().item()
        if LOSS in counts:
            values[TOKENS] = int(counts[LOSS])
        for name in (ACCURACY, ENTROPY):
            # If some batches had no logits, it would be the mean of other tokens than the loss.
            if name in values and counts[name] != counts[LOSS]:
                del values[name]
        if OF_SAMPLES[0] in counts:
            of_samples = [*(values.pop(name, None) for name in OF_SAMPLES), int(counts[OF_SAMPLES[0]])]
            for name, value in zip(SAMPLE_KEYS, of_samples, strict=True):
                if value is not None and name not in values and name not in counts:
                    values[name] = value
        return {name: values[name] for name in (*BUILT_IN, *values) if name in values}

    def checkpoint_entry(self, step: int) -> dict[str, Any]:
        """The sums over all ranks, as JSON can hold them."""
        keys = self.ledger.saved(self.ledger.reduced(self._route(), self._title))
        return {**saved.header(_SAVED_CLASS, _VERSION), "step": step, "keys": keys}

    def start_from(self, entry: Any, step: int) -> None:
        """Start with a checkpoint's sums, or empty if `entry` is None."""
        self.ledger = Ledger()
        if entry is None:
            return
        try:
            saved.check_header(entry, _SAVED_CLASS, _VERSION)
            # A Trainer that is not tracked copies the entry that it resumed with into its later checkpoints.
            if entry["step"] == step:
                # Every rank reads it, so that all raise alike. Only the first keeps the sums.
                self.ledger.restore(_keys_of_version_1(entry["means"]) if entry["version"] == 1 else entry["keys"])
                if self._route() is not None and global_rank() != 0:
                    self.ledger.clear()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                'The entry "ddp_metrics" in the checkpoint\'s trainer_state.json cannot be read. Remove it to resume '
                f"with an empty interval. Cause: {type(error).__name__}: {error}"
            ) from error


def _keys_of_version_1(means: Mapping[str, Any]) -> list[dict[str, Any]]:
    """That version held the dict of a `KeyedMean`."""
    plain = {"reduction": "mean", "has_transform": False, "group": None, "peak": None}
    rows = zip(means["keys"], means["states"]["sum"], means["states"]["count"], strict=True)
    return [{"name": name, "total": total, "count": count, **plain} for name, total, count in rows]
