"""Each kind of model and of loss gets the values of a float64 pass over each sample."""

from copy import deepcopy

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers import DataCollatorWithFlattening, Seq2SeqTrainer, Trainer

from ddp_metrics.huggingface import track
from tests.huggingface.setups import (
    IGNORED,
    VOCABULARY,
    LossOnly,
    bert,
    check_run,
    close_to,
    gpt2,
    llama,
    mixtral,
    ours,
    padded,
    right_values,
    t5,
    text,
    trainer_for,
    warns,
    without_logits,
)


def unshifted_loss(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs["logits"].transpose(1, 2), labels, reduction="sum") / num_items_in_batch


def shifted_loss(outputs, labels, num_items_in_batch):
    return unshifted_loss({"logits": outputs["logits"][:, :-1]}, labels[:, 1:], num_items_in_batch)


class Unshifted(transformers.LlamaForCausalLM):
    """Causal by its class, but it expects labels that are shifted already."""

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = super().forward(input_ids, attention_mask).logits
        return {"logits": logits} | ({} if labels is None else {"loss": cross_entropy(logits.mT, labels)})


class WithTuples(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        output = super().forward(input_ids, attention_mask, labels=labels)
        return output if labels is None else (output.loss, output.logits)


class Bigrams(torch.nn.Module):
    """Nothing of transformers'. It ignores another label than they do."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(VOCABULARY, VOCABULARY)

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.table(input_ids)
        if labels is None:
            return {"logits": logits}
        return {"loss": cross_entropy(logits[:, :-1].mT, labels[:, 1:], ignore_index=-1), "logits": logits}


def padded_with_minus_one(samples):
    batch = padded(samples)
    return {**batch, "labels": batch["labels"].clamp(min=-1)}


def with_shift_labels(samples):
    batch = padded(samples)
    return {**batch, "labels": batch["input_ids"], "shift_labels": batch["labels"]}


def with_decoder_inputs(samples):
    batch = padded(samples)
    return {**batch, "decoder_input_ids": torch.nn.functional.pad(batch["labels"].clamp(min=0), (1, -1))}


def collated(collator):
    return {"parts": {"data_collator": collator}}


SMOOTHED = {"label_smoothing_factor": 0.3}
GENERATING = {"kind": Seq2SeqTrainer, "predict_with_generate": True, "generation_max_length": 13}

# The model, its labels, whether they need the shift, and the Trainer's options.
SETUPS = {
    "causal": (llama, "same", True, {}),
    "causal with an unusual class name": (gpt2, "same", True, {}),
    "masked": (bert, "masked", False, {}),
    "encoder-decoder": (t5, "other", False, {"kind": Seq2SeqTrainer}),
    "experts with a router's loss": (mixtral, "same", True, {}),
    "causal that does not shift": (lambda: llama(Unshifted), "next", False, {}),
    "tuples": (lambda: llama(WithTuples), "same", True, {}),
    "plain module": (Bigrams, "same", True, collated(padded_with_minus_one)),
    "shift_labels": (llama, "next", False, collated(with_shift_labels)),
    "padding-free": (lambda: llama(use_cache=False), "same", True, collated(DataCollatorWithFlattening())),
    "label smoothing": (gpt2, "same", True, SMOOTHED),
    "smoothed encoder-decoder": (t5, "other", False, SMOOTHED | collated(with_decoder_inputs)),
    "own loss": (llama, "same", True, {"parts": {"compute_loss_func": shifted_loss}}),
    "own loss on shifted labels": (llama, "next", False, {"parts": {"compute_loss_func": unshifted_loss}}),
    "gradient checkpointing": (llama, "same", True, {"gradient_checkpointing": True}),
    "each rank's own divisor": (llama, "same", True, {"average_tokens_across_devices": False}),
    "generating encoder-decoder": (t5, "other", False, GENERATING | {"parts": {"compute_metrics": lambda _: {}}}),
    "generating causal": (llama, "same", True, GENERATING | {"parts": {"compute_metrics": lambda _: {}}}),
}


def check_setup(folder, name):
    build, labels, shift, options = SETUPS[name]
    train, evaluation = text(16, 0, labels), text(5, 1, labels)
    trainer = trainer_for(build(), folder, train, evaluation, **options)
    track(trainer)
    check_run(trainer, train, evaluation, shift=shift)


@pytest.mark.parametrize("name", SETUPS)
def test_training_and_evaluation(everywhere, name):
    everywhere(check_setup, name)


def check_bf16(folder):
    def autocast_logits(model, inputs, labels):
        batch = padded([{"input_ids": inputs[0].tolist()}])
        with torch.autocast("cpu", torch.bfloat16):
            return model(**batch).logits[:, : inputs.shape[1]]

    train, evaluation = text(16), text(5, 1)
    trainer = trainer_for(llama(), folder, train, evaluation, bf16=True)
    track(trainer)
    check_run(trainer, train, evaluation, right=llama(), logits_of=autocast_logits)
    assert right_values(llama(), evaluation, prefix="eval_") != close_to(ours(trainer.state.log_history[-1]))


def test_bf16_gives_the_values_of_the_rounded_logits(everywhere):
    everywhere(check_bf16)


def check_bare_loss(folder, average_tokens):
    train, evaluation = text(16), text(5, 1)
    options = {"per_device_eval_batch_size": 1, "average_tokens_across_devices": average_tokens}
    trainer = trainer_for(llama(LossOnly), folder, train, evaluation, **options)
    track(trainer)
    check_run(trainer, train, evaluation, warnings=["returns no logits"], keep=without_logits)


@pytest.mark.parametrize("average_tokens", [True, False])
def test_a_bare_loss_that_is_divided_by_the_window(everywhere, average_tokens):
    everywhere(check_bare_loss, average_tokens)


class MeanOnly(LossOnly):
    def forward(self, input_ids, attention_mask=None, labels=None):
        return super().forward(input_ids, attention_mask, labels)


class IgnoresTheDivisor(LossOnly):
    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        _ = deepcopy({name: value.to(input_ids.device) for name, value in kwargs.items()})
        return super().forward(input_ids, attention_mask, labels)


class DividesInPython(LossOnly):
    def forward(self, input_ids, attention_mask=None, labels=None, num_items_in_batch=None, **kwargs):
        divisor = None if num_items_in_batch is None else int(num_items_in_batch.clamp(min=1))
        return super().forward(input_ids, attention_mask, labels, num_items_in_batch=divisor)


class BoundsTheDivisor(LossOnly):
    def forward(self, input_ids, attention_mask=None, labels=None, num_items_in_batch=None, **kwargs):
        divisor = None if num_items_in_batch is None else torch.maximum(num_items_in_batch, torch.tensor(1))
        return super().forward(input_ids, attention_mask, labels, num_items_in_batch=divisor)


class OnlyReadsTheDivisor(LossOnly):
    def forward(self, input_ids, attention_mask=None, labels=None, num_items_in_batch=0, **kwargs):
        self.seen = int(num_items_in_batch)
        return super().forward(input_ids, attention_mask, labels)


def check_kind_of_bare_loss(folder, kind):
    trainer = trainer_for(llama(kind), folder, text(16), text(5, 1), per_device_eval_batch_size=1)
    track(trainer)
    check_run(trainer, text(16), text(5, 1), warnings=["returns no logits"], keep=without_logits)


@pytest.mark.parametrize("kind", [MeanOnly, IgnoresTheDivisor, DividesInPython, BoundsTheDivisor, OnlyReadsTheDivisor])
def test_a_bare_loss_is_right_whether_it_is_divided_or_not(everywhere, kind):
    everywhere(check_kind_of_bare_loss, kind)


def check_evaluation_before_training(folder, kind):
    trainer = trainer_for(llama(kind), folder, per_device_eval_batch_size=1)
    track(trainer)
    with warns("returns no logits"):
        assert ours(trainer.evaluate(text(5))) == close_to(
            without_logits(right_values(llama(), text(5), prefix="eval_"))
        )


@pytest.mark.parametrize("kind", [LossOnly, IgnoresTheDivisor, BoundsTheDivisor])
def test_a_bare_loss_in_an_evaluation_that_comes_first(run_on, kind):
    run_on(2, check_evaluation_before_training, kind)


class WithCompiledLoss(transformers.LlamaForCausalLM):
    gives_logits = True
    divided = staticmethod(torch.compile(lambda total, divisor: total / divisor, backend="aot_eager"))

    def forward(self, input_ids, attention_mask=None, labels=None, num_items_in_batch=None, **kwargs):
        logits = super().forward(input_ids, attention_mask).logits
        if labels is None:
            return {"logits": logits}
        loss = self.divided(cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum"), num_items_in_batch)
        return {"loss": loss, "logits": logits} if self.gives_logits else {"loss": loss}


@pytest.mark.sweep
def test_a_compiled_loss_runs_and_is_left_out_if_it_is_bare(tmp_path):
    trainer = trainer_for(llama(WithCompiledLoss), tmp_path, text(16), text(5, 1))
    track(trainer)
    assert ours(trainer.evaluate()) == close_to(right_values(llama(), text(5, 1), prefix="eval_"))
    trainer.model.gives_logits = False
    trainer = trainer_for(trainer.model, tmp_path, text(8))
    track(trainer)
    with warns("whether it divides"):
        trainer.train()
    assert ours(trainer.state.log_history[0]) == {}


def only_the_loss(model):
    model.register_forward_hook(lambda module, inputs, output: {"loss": output.loss})
    return model


def numbers(samples):
    return {**padded(samples), "labels": torch.ones(len(samples))}


def several_labels(samples):
    return {**padded(samples), "labels": torch.ones(len(samples), 2)}


@pytest.mark.parametrize(
    ("build", "collator", "cause"),
    [
        (lambda: only_the_loss(bert()), padded, "not known to be causal"),
        (lambda: only_the_loss(mixtral()), padded, "auxiliary loss"),
        (lambda: bert(transformers.BertForSequenceClassification, num_labels=1), numbers, "no token ids"),
        (lambda: bert(transformers.BertForSequenceClassification), several_labels, "no token ids"),
    ],
)
def test_what_cannot_be_scored_gives_one_warning_and_no_values(tmp_path, build, collator, cause):
    trainer = trainer_for(build(), tmp_path, text(16), text(5), **collated(collator))
    track(trainer)
    with warns(cause):
        trainer.train()
        trainer.evaluate()
    assert [ours(each) for each in trainer.state.log_history] == [{}] * 4


class Penalized(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        output = super().forward(input_ids, attention_mask, labels=labels)
        return output if labels is None else {"loss": output.loss + 7, "logits": output.logits}


@pytest.mark.parametrize(
    ("shift", "warnings"), [(None, ["shift=True"]), (True, ["shift=True"]), (False, ["shift=False"])]
)
def test_a_loss_that_confirms_no_alignment_leaves_the_inferred_or_the_given(tmp_path, shift, warnings):
    trainer = trainer_for(llama(Penalized), tmp_path, text(16), text(5, 1))
    track(trainer, shift)
    check_run(trainer, text(16), text(5, 1), warnings=warnings, shift=shift is not False)


def test_an_unknown_model_with_no_loss_needs_the_shift(tmp_path):
    trainer = trainer_for(Bigrams(), tmp_path, text(16), text(5, 1), parts={"compute_loss_func": shifted_loss})
    track(trainer)
    with warns("Pass `shift`"):
        assert ours(trainer.evaluate()) == {}
    track(trainer, shift=True)
    check_run(trainer, text(16), text(5, 1))


def test_a_first_batch_with_no_targets_does_not_settle_the_shift(tmp_path):
    samples = [{"input_ids": [3, 4], "labels": [IGNORED] * 2}] * 2 + text(5, 1, "next")
    trainer = trainer_for(llama(Unshifted), tmp_path)
    track(trainer)
    with warns():
        assert ours(trainer.evaluate(samples)) == close_to(right_values(trainer.model, samples, False, "eval_"))


class Untrained(Bigrams):
    """Its loss is nearly the same with and without the shift, and has too few digits to tell."""

    def __init__(self, shift):
        super().__init__()
        self.shift, self.table.weight.data = shift, (self.table.weight.data / 100).bfloat16()

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.table(input_ids)
        if labels is None:
            return {"logits": logits}
        paired = logits[:, :-1] if self.shift else logits
        return {"loss": cross_entropy(paired.mT, labels[:, int(self.shift) :]), "logits": logits}


def untrained_llama():
    model = llama(Unshifted)
    model.lm_head.weight.data /= 100
    return model.bfloat16()


@pytest.mark.parametrize(
    ("build", "labels"),
    [
        (lambda: Untrained(True), "same"),
        (lambda: Untrained(False), "next"),
        (lambda: Untrained(False), "masked"),
        (untrained_llama, "next"),
    ],
)
def test_where_the_loss_fits_both_ways_the_labels_decide(tmp_path, build, labels):
    for seed in range(4):
        trainer, samples = trainer_for(build(), tmp_path), text(20, seed, labels)
        track(trainer)
        with warns():
            found = trainer.evaluate(samples)["eval_target_tokens"]
        assert found == right_values(trainer.model, samples, labels == "same")["target_tokens"]


class WithOtherInputs(Untrained):
    def forward(self, tokens, labels=None):
        return super().forward(tokens, labels=labels)


def test_a_loss_that_fits_both_ways_with_nothing_else_to_go_by_warns(tmp_path):
    def collator(samples):
        return {"tokens": padded(samples)["input_ids"], "labels": padded(samples)["labels"]}

    trainer = trainer_for(WithOtherInputs(True), tmp_path, **collated(collator))
    track(trainer)
    with warns("whether they are shifted or not"):
        trainer.evaluate(text(5))


def test_a_loss_near_zero_still_confirms_the_shift(tmp_path):
    model, samples = Bigrams(), [{"input_ids": [3, 4, 5, 6], "labels": [3, 4, 5, 6]}]
    model.table.weight.data += 14 * torch.eye(VOCABULARY).roll(1, 1)
    trainer = trainer_for(model, tmp_path, **collated(padded_with_minus_one))
    track(trainer)
    with warns():
        metrics = trainer.evaluate(samples)
    assert ours(metrics) == pytest.approx(right_values(model, samples, prefix="eval_"), abs=1e-5)


class WithImage(transformers.LlamaForCausalLM):
    """It has logits for two places before the text, and predicts no label from them."""

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = super().forward(torch.nn.functional.pad(input_ids, (2, 0), value=1)).logits
        return {"logits": logits} | (
            {} if labels is None else {"loss": cross_entropy(logits[:, 2:-1].mT, labels[:, 1:])}
        )


def test_the_first_label_does_not_count_if_the_model_leaves_it_out(tmp_path):
    trainer = trainer_for(llama(WithImage), tmp_path, text(16), text(5, 1))
    track(trainer)
    check_run(trainer, text(16), text(5, 1), right=llama(WithImage), logits_of=lambda m, x, _: m(x)["logits"][:, 2:])


class ThreePasses(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        other = inputs["input_ids"].flip(1)
        with torch.no_grad():
            model(input_ids=other)
        result = super().compute_loss(model, inputs, return_outputs, **kwargs)
        with torch.no_grad():
            model(input_ids=other, labels=other)
        return result


def test_only_the_first_pass_with_labels_is_scored(tmp_path):
    trainer = trainer_for(llama(), tmp_path, text(16), text(5, 1), kind=ThreePasses)
    track(trainer)
    check_run(trainer, text(16), text(5, 1))


def test_nan_logits_show_in_every_mean(tmp_path):
    model = llama()
    model.lm_head.weight.data[3] = torch.nan
    trainer = trainer_for(model, tmp_path)
    track(trainer)
    found = ours(trainer.evaluate([{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}]))
    assert found.pop("eval_target_tokens") == 2
    assert torch.tensor([*found.values()]).isnan().tolist() == [True] * 4


def test_a_model_from_model_init_is_followed(tmp_path):
    # The first is built with the Trainer, and the second by `train`.
    models = iter([bert(), llama()])
    trainer = trainer_for(None, tmp_path, text(16), text(5, 1), parts={"model_init": lambda: next(models)}, **SMOOTHED)
    track(trainer)
    check_run(trainer, text(16), text(5, 1), right=llama())


@pytest.mark.frameworks
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_is_not_compiled_again_for_each_step(tmp_path, in_place):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model = llama(use_cache=False)
    if in_place:
        model.compile(backend=backend)
    trainer = trainer_for(model if in_place else torch.compile(model, backend=backend), tmp_path, text(16), text(4, 1))
    track(trainer)
    check_run(trainer, text(16), text(4, 1), right=llama())
    compiled = len(graphs)
    check_run(trainer, text(16), text(4, 1), right=llama())
    assert len(graphs) == compiled > 0
