"""All that this package assumes about the models of transformers, PEFT and TRL, and about their inputs and outputs."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any, Final, NamedTuple

from torch import Tensor
from torch.nn import Embedding, Module

from ddp_metrics.huggingface.compat import PreTrainedModel
from ddp_metrics.huggingface.divisor import WatchedDivisor

IGNORED: Final = -100
DIVISOR: Final = "num_items_in_batch"
# The attributes under which DDP, DeepSpeed, FSDP and the compiler hold the module that they wrap.
_WRAPPED: Final = ("module", "_fsdp_wrapped_module", "_orig_mod")
_MAIN_INPUTS: Final = ("input_ids", "pixel_values", "input_values", "input_features", "inputs_embeds")


def with_unwrapped(model: Module) -> list[Module]:
    """The model, and each that it wraps in turn."""
    children = dict(model.named_children())
    inner = children.get(next(iter(children))) if len(children) == 1 and children.keys() & _WRAPPED else None
    return [model] if inner is None else [model, *with_unwrapped(inner)]


def main_input_of(batch: object) -> object:
    """The tensor that tells a pass on this batch from one on other data. If it has none, an object that nothing is."""
    found = (batch[name] for name in _MAIN_INPUTS if isinstance(batch, Mapping) and name in batch)
    return next(found, object())


class ModelFacts(NamedTuple):
    is_causal: bool | None
    """False for a masked or encoder-decoder language model and for token classification, and None if not known."""
    vocabulary_sizes: frozenset[int]
    has_virtual_tokens: bool
    """Whether PEFT puts tokens of its own before the input, so that the first label has logits that predict it."""
    adds_router_loss: bool
    has_a_stock_forward: bool
    """Whether that is transformers' or Liger's, which divide by `num_items_in_batch` if they take it."""
    adapted: list[Any]
    """Modules that tell which adapters are in use."""

    def adapters_in_use(self, inputs: object) -> list[Any]:
        """For a batch or for a pass's keywords. It changes when they are turned off or switched, as for a reference."""
        names = "_adapters_disabled", "_disable_adapters", "_active_adapter"
        chosen = inputs.get("adapter_names") if isinstance(inputs, Mapping) else None
        return [chosen, *(repr(vars(module).get(name)) for module in self.adapted for name in names)]


def facts_of(model: Module) -> ModelFacts:
    """What is known of the model, looking through wrappers: DDP's, PEFT's, the compiler's and the user's."""
    modules = list(model.modules())
    pretrained = [module for module in modules if isinstance(module, PreTrainedModel)]
    configs = [inner.config.get_text_config() for inner in pretrained]
    sizes = [getattr(config, "vocab_size", 0) for config in configs]
    # Ask the class, since a wrapper passes attribute lookups on to the module that it holds.
    adapters: list[Any] = [
        module.active_peft_config for module in modules if hasattr(type(module), "active_peft_config")
    ]
    return ModelFacts(
        next((kind for inner in pretrained if (kind := _is_causal(inner)) is not None), None),
        frozenset(sizes or [module.num_embeddings for module in modules if isinstance(module, Embedding)]),
        # These two kinds go into the cache, and have no logits.
        any(
            adapter.is_prompt_learning and adapter.peft_type not in ("PREFIX_TUNING", "CARTRIDGE")
            for adapter in adapters
        ),
        any(getattr(config, "output_router_logits", False) for config in configs),
        _has_a_stock_forward(with_unwrapped(model)[-1]),
        # PEFT's model knows of prompts, and any one adapted layer of the rest.
        [
            module
            for mark in ("active_peft_config", "adapter_layer_names")
            for module in [module for module in modules if hasattr(type(module), mark)][:1]
        ],
    )


def _has_a_stock_forward(model: Any) -> bool:
    called = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    return str(type(called).forward.__module__).startswith(("transformers.", "liger_kernel."))


def _is_causal(model: PreTrainedModel) -> bool | None:
    # The Trainer's own flag for this is False for GPT-2, and for others whose class has an unusual name.
    names = [base.__name__ for base in type(model).__mro__]
    if any(name.endswith(("ForMaskedLM", "ForTokenClassification")) for name in names):
        return False
    if model.can_generate() or any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names):
        return not getattr(model.config, "is_encoder_decoder", False)
    return None


class Labels(NamedTuple):
    ids: Tensor
    are_shifted: bool
    """Whether they are `shift_labels`, which belong to the logits at the same place."""
    inputs: Tensor | None
    """The `input_ids` beside them."""


def labels_in(inputs: object) -> Labels | None:
    """The labels in a batch, or in the keywords of a forward pass."""
    for key in ("shift_labels", "labels"):
        if isinstance(inputs, Mapping) and isinstance(ids := inputs.get(key), Tensor):
            tokens = inputs.get("input_ids")
            return Labels(ids, key == "shift_labels", tokens if isinstance(tokens, Tensor) else None)
    return None


class ForwardPass(NamedTuple):
    """What a call of the model gave. Anything that it did not give is None."""

    loss: Tensor | None
    loss_divisor: Tensor | float | None
    """The tokens of the whole accumulation window, if the model was told to divide by them. Some do not."""
    has_auxiliary_loss: bool
    has_gradients: bool
    loss_node: Any
    """The end of the loss's autograd graph."""
    logits: Tensor | None
    log_probs: Tensor | None
    label_mask: Tensor | None
    entropy: Tensor | None
    is_top1: Tensor | None
    """These four come from TRL's fused head, in place of logits. They are shifted already."""


def forward_pass(keywords: Mapping[str, Any], output: object, *, has_gradients: bool) -> ForwardPass:
    if not isinstance(output, Mapping):
        # With `return_dict=False` the losses come first, and then the logits.
        parts = output if isinstance(output, (tuple, list)) else [output]
        losses = list(takewhile(lambda part: isinstance(part, Tensor) and part.ndim < 2, parts))
        names = [*("loss", "aux_loss", "z_loss")[: len(losses)], "logits"]
        output = dict(zip(names, parts, strict=False))
    # A model that skips its logits may leave an empty tensor or some other object in their place.
    tensors = {
        key: value.as_subclass(Tensor).detach() if isinstance(value, WatchedDivisor) else value.detach()
        for key, value in output.items()
        if isinstance(value, Tensor) and value.numel()
    }
    divisor = keywords.get(DIVISOR)
    return ForwardPass(
        tensors.get("loss"),
        # `DataParallel` gets a copy for each GPU.
        divisor.reshape(-1)[0] if isinstance(divisor, Tensor) else divisor,
        bool(keywords.get("output_router_logits")) or any(str(key).endswith("_loss") for key in tensors),
        has_gradients,
        getattr(output.get("loss"), "grad_fn", None),
        *map(tensors.get, ("logits", "log_probs", "label_mask", "entropy", "is_top1")),
    )
