"""Tiny models, ragged samples, Trainers around them, and the right values from a float64 pass over each sample."""

import warnings
from contextlib import contextmanager
from copy import deepcopy
from math import exp

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, SequentialSampler
from transformers import PrinterCallback, Trainer, TrainingArguments

VOCABULARY, IGNORED = 12, -100
NAMES = ("token_loss", "perplexity", "token_accuracy", "token_entropy", "target_tokens")
IS_VERSION_4 = transformers.__version__.startswith("4.")
OTHER_LOSS = "The Trainer's own `"

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Large weights give the tokens very different losses, so that a wrong one or a repeated one shows.
_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZES |= {"initializer_range": 0.4, **_TOKENS}


def built(kind, config):
    torch.manual_seed(0)
    return kind(config)


def llama(kind=transformers.LlamaForCausalLM, **options):
    return built(kind, transformers.LlamaConfig(**_SIZES, **options))


def gpt2(dropout=0.0):
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.4}
    return built(transformers.GPT2LMHeadModel, transformers.GPT2Config(**sizes, **drops, **_TOKENS))


def mixtral(kind=transformers.MixtralForCausalLM):
    experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    config = transformers.MixtralConfig(**_SIZES, **experts, num_key_value_heads=2, experts_implementation="eager")
    return built(kind, config)


def bert(kind=transformers.BertForMaskedLM, **options):
    drops = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return built(kind, transformers.BertConfig(**_SIZES, **drops, **options))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(**sizes, **_TOKENS, decoder_start_token_id=0)
    return built(transformers.T5ForConditionalGeneration, config)


class LossOnly(transformers.LlamaForCausalLM):
    """As with a fused loss: it is divided by the window's tokens, and there are no logits."""

    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        output = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
        return output if labels is None else {"loss": output.loss}


def text(count, seed=0, labels="same"):
    """Samples of 3 to 9 tokens. The labels are the "same" as the inputs, the "next" inputs, "masked" or "other"."""
    generator, samples = torch.Generator().manual_seed(seed), []

    def draw():
        return torch.randint(3, VOCABULARY, (torch.randint(3, 10, (), generator=generator),), generator=generator)

    for _ in range(count):
        inputs = draw()
        if labels == "masked":
            is_hidden = torch.arange(len(inputs)) % 2 == 0
            inputs, wanted = inputs.masked_fill(is_hidden, 1), inputs.masked_fill(~is_hidden, IGNORED)
        elif labels == "next":
            inputs, wanted = inputs[:-1], inputs[1:]
        else:
            wanted = inputs if labels == "same" else draw()
        samples.append({"input_ids": inputs.tolist(), "labels": wanted.tolist()})
    return samples


def padded(samples):
    """To one length, which a stream needs."""

    def column(rows, filler):
        return pad_sequence([*map(torch.tensor, rows), torch.zeros(10)], True, filler)[:-1]

    batch = {key: column([each[key] for each in samples], IGNORED if "labels" in key else 0) for key in samples[0]}
    return {**batch, "attention_mask": column([[1] * len(each["input_ids"]) for each in samples], 0)}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def right_values(model, samples, shift=True, prefix="", logits_of=None):
    """`logits_of(model, inputs, labels)` replaces the float64 pass."""
    model = model if logits_of else deepcopy(model).double().eval()
    loss = entropy = hits = count = 0
    for sample in samples:
        inputs, labels = torch.tensor([sample["input_ids"]]), torch.tensor([sample["labels"]])
        with torch.no_grad():
            logits = (logits_of or _logits)(model, inputs, labels)[0].double()
        virtual_tokens = len(logits) - labels.shape[1]
        for place, label in enumerate(sample["labels"], virtual_tokens - shift):
            if place >= 0 and label != IGNORED:
                log_probs = logits[place].log_softmax(0)
                loss -= log_probs[label].item()
                entropy += torch.special.entr(log_probs.exp()).sum().item()
                hits += logits[place].argmax().item() == label
                count += 1
    values = (loss / count, exp(loss / count), hits / count, entropy / count, count)
    return {prefix + name: value for name, value in zip(NAMES, values, strict=True)}


def _logits(model, inputs, labels):
    is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return model(input_ids=inputs, **{"labels": labels} if is_seq2seq else {})["logits"]


def ours(logs):
    return {key: value for key, value in logs.items() if key.endswith(NAMES) and "mean_" not in key}


def close_to(expected):
    return pytest.approx(expected, rel=2e-5)


def without_logits(values):
    return {key: value for key, value in values.items() if not key.endswith(("accuracy", "entropy"))}


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def arguments(folder, kind=TrainingArguments, **options):
    """A step takes the next 8 samples on any number of ranks, in 2 micro-batches, and leaves the weights alone."""
    batches = {"per_device_train_batch_size": 4 // world_size(), "per_device_eval_batch_size": 2}
    steps = {"gradient_accumulation_steps": 2, "num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no"}
    plain = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "remove_unused_columns": False}
    fixed = {"learning_rate": 0.0, "optim": "sgd", "train_sampling_strategy": "sequential"}
    chosen = {**batches, **steps, **plain, **fixed, **options}
    if not IS_VERSION_4:
        return kind(str(folder), **chosen)
    sampling = chosen.pop("train_sampling_strategy")
    given = kind(str(folder), **chosen, group_by_length=sampling == "group_by_length")
    given.is_sequential = sampling == "sequential"
    return given


def _sampler_of_version_4(trainer, dataset, found=Trainer._get_train_sampler):
    return SequentialSampler(dataset) if getattr(trainer.args, "is_sequential", False) else found(trainer, dataset)


# It has no option to leave the training set unshuffled.
if IS_VERSION_4:
    Trainer._get_train_sampler = _sampler_of_version_4


def trainer_for(model, folder, train=None, evaluation=None, *, kind=Trainer, parts=None, **options):
    """`parts` go to the Trainer, and `options` to its arguments."""
    is_seq2seq = issubclass(kind, transformers.Seq2SeqTrainer)
    given = arguments(folder, transformers.Seq2SeqTrainingArguments if is_seq2seq else TrainingArguments, **options)
    parts = {"data_collator": padded, **(parts or {})}
    trainer = kind(model, given, train_dataset=train, eval_dataset=evaluation, **parts)
    assert given.world_size == world_size()
    trainer.remove_callback(PrinterCallback)
    return trainer


def training_logs(trainer):
    return [each for each in trainer.state.log_history if "loss" in each]


@contextmanager
def warns(*parts):
    """The package gives exactly one warning for each of `parts` on rank 0, and none but those elsewhere.

    The Trainer's `eval_loss` is often a little off on these tiny sets, so that warning counts only if it is asked for.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    found = [str(each.message) for each in caught if "/ddp_metrics/" in each.filename]
    found = [message for message in found if OTHER_LOSS in parts or OTHER_LOSS not in message]
    if dist.is_initialized() and dist.get_rank() > 0:
        assert all(any(part in each for part in parts) for each in found), found
    else:
        assert len(found) == len(parts), found
        assert all(part in each for part, each in zip(parts, found, strict=True)), found


def check_run(trainer, train, evaluation, *, right=None, warnings=(), keep=dict, **reference):
    """Train for two steps and evaluate. Each log holds the right values, and the summary none."""
    right = right or trainer.model
    expected = [keep(right_values(right, train[start : start + 8], **reference)) for start in (0, 8)]
    evaluated = keep(right_values(right, evaluation, prefix="eval_", **reference))
    with warns(*warnings):
        trainer.train()
        metrics = trainer.evaluate()
    assert ours(metrics) == close_to(evaluated)
    found = [ours(each) for each in trainer.state.log_history]
    assert found == [*map(close_to, expected), {}, close_to(evaluated)], (found, expected, evaluated)
