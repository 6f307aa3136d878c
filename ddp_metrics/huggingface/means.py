"""The sums behind one log, and their entry in a checkpoint. See docs/saved-format.md before changing that."""

from collections.abc import Mapping
from typing import Any, Final

import torch

from ddp_metrics.core import saved
from ddp_metrics.inputs import Value
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.metrics.keyed_mean import KeyedMean

LOSS, ACCURACY, ENTROPY = "token_loss", "token_accuracy", "token_entropy"
PERPLEXITY, TOKENS = "perplexity", "target_tokens"
BUILT_IN: Final = (LOSS, PERPLEXITY, ACCURACY, ENTROPY, TOKENS)

_SAVED_CLASS: Final = "Tracker"


class Means:
    """The token metrics and the user's own values, by name. A rank may lack some, or all."""

    def __init__(self, of: str, *, over_ranks: bool) -> None:
        self._metric = KeyedMean(name=f"track(): {of}", sync_on_compute=over_ranks)

    def add(self, name: str, value: Value, weight: Value | None) -> None:
        self._metric.update({name: value}, weight)

    def take(self) -> dict[str, float]:
        """The values over all ranks, in one collective, and start anew. What has no data is left out."""
        state = self._metric.global_state_dict()
        self._metric.reset()
        sums, counts = (dict(zip(state["keys"], state["states"][each], strict=True)) for each in ("sum", "count"))
        means = {name: sums[name] / count for name, count in counts.items() if count != 0}
        values = {name: each.item() for name, each in means.items()}
        if LOSS in means:
            values[PERPLEXITY] = means[LOSS].exp().item()
        if LOSS in counts:
            values[TOKENS] = int(counts[LOSS])
        for name in (ACCURACY, ENTROPY):
            # If some batches had no logits, it would be the mean of other tokens than the loss.
            if name in values and counts[name] != counts[LOSS]:
                del values[name]
        return {name: values[name] for name in (*BUILT_IN, *values) if name in values}

    def checkpoint_entry(self, step: int) -> dict[str, Any]:
        """The sums over all ranks, as JSON can hold them."""
        state = self._metric.global_state_dict()
        state["states"] = {name: each.tolist() for name, each in state["states"].items()}
        return {**saved.header(_SAVED_CLASS), "step": step, "means": state}

    def start_from(self, entry: Any, step: int) -> None:
        """Start with a checkpoint's sums, or empty if `entry` is None."""
        self._metric.reset()
        if entry is None:
            return
        try:
            saved.check_header(entry, _SAVED_CLASS)
            # A Trainer that is not tracked copies the entry that it resumed with into its later checkpoints.
            if entry["step"] == step:
                self._metric.load_global_state_dict(_with_tensors(entry["means"]))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                'The entry "ddp_metrics" in the checkpoint\'s trainer_state.json cannot be read. Remove it to resume '
                f"with an empty interval. Cause: {type(error).__name__}: {error}"
            ) from error


def _with_tensors(state: Mapping[str, Any]) -> dict[str, Any]:
    states = {name: torch.tensor(each, dtype=torch.float64, device=CPU) for name, each in state["states"].items()}
    return {**state, "states": states}
