"""`compute_loss` as people override it, and losses that work in the logits' memory."""

from copy import deepcopy

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, kl_div, pad
from transformers import Trainer

from ddp_metrics.huggingface import track
from tests.huggingface.setups import (
    IGNORED,
    VOCABULARY,
    check_run,
    close_to,
    gpt2,
    llama,
    ours,
    right_values,
    text,
    trainer_for,
    training_logs,
    warns,
    without_logits,
)


def with_a_teacher(trainer, model, inputs):
    teacher = vars(trainer).setdefault("teacher", gpt2())
    with torch.no_grad():
        wanted = teacher(**inputs).logits.softmax(-1)
    outputs = model(**inputs)
    return outputs.loss + kl_div(outputs.logits.log_softmax(-1), wanted, reduction="batchmean"), outputs


def after_a_pass_without_gradients(trainer, model, inputs):
    if model.training:
        with torch.no_grad():
            trainer.model(**{**inputs, "input_ids": inputs["input_ids"].flip(1)})
    return (outputs := model(**inputs)).loss, outputs


def with_class_weights(trainer, model, inputs):
    labels, outputs = inputs.pop("labels"), model(**inputs)
    return cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], torch.arange(1.0, VOCABULARY + 1)), outputs


def after_other_data(trainer, model, inputs):
    other = inputs["input_ids"].flip(1)
    return model(input_ids=other, labels=other).loss + (outputs := model(**inputs)).loss, outputs


def unwrapped(trainer, model, inputs):
    return (outputs := trainer.accelerator.unwrap_model(model)(**inputs)).loss, outputs


def overriding(loss_and_outputs):
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            result = loss_and_outputs(self, model, inputs)
            return result if return_outputs else result[0]

    return Own


def check_override(folder, loss_and_outputs):
    trainer = trainer_for(llama(), folder, text(16), text(5, 1), kind=overriding(loss_and_outputs))
    track(trainer)
    check_run(trainer, text(16), text(5, 1))


@pytest.mark.parametrize(
    "override", [with_a_teacher, after_a_pass_without_gradients, with_class_weights, after_other_data, unwrapped]
)
def test_the_trained_models_pass_is_scored(everywhere, override):
    everywhere(check_override, override)


def test_a_batch_that_the_trainer_has_copied_is_still_known_as_its_own(tmp_path):
    class Copies(overriding(after_other_data)):
        def _prepare_inputs(self, inputs):
            return {name: value.clone() for name, value in super()._prepare_inputs(inputs).items()}

    trainer = trainer_for(llama(), tmp_path, text(16), text(5, 1), kind=Copies)
    track(trainer)
    check_run(trainer, text(16), text(5, 1))


def check_two_passes_with_dropout(folder):
    sums = torch.zeros(2, dtype=torch.float64)

    def twice(trainer, model, inputs):
        first, second = model(**inputs), model(**inputs)
        logits, labels = first.logits.detach().double()[:, :-1].mT, inputs["labels"][:, 1:]
        sums.add_(torch.stack([cross_entropy(logits, labels, reduction="sum"), (labels != IGNORED).sum()]))
        return first.loss + second.loss, first

    trainer = trainer_for(gpt2(dropout=0.3), folder, text(8), kind=overriding(twice))
    track(trainer)
    trainer.train()
    total, count = trainer.accelerator.reduce(sums, "sum").tolist()
    (logs,) = training_logs(trainer)
    assert (logs["token_loss"], logs["target_tokens"]) == close_to((total / count, count))


def test_of_two_passes_with_dropout_the_first_counts(everywhere):
    everywhere(check_two_passes_with_dropout)


def test_a_step_with_only_passes_without_gradients_says_so(tmp_path):
    def without_gradients(trainer, model, inputs):
        with torch.no_grad():
            outputs = model(**inputs)
        return model.lm_head.weight.sum(), outputs

    trainer = trainer_for(llama(), tmp_path, text(8), kind=overriding(without_gradients))
    track(trainer)
    with warns("no gradients"):
        trainer.train()
    assert ours(training_logs(trainer)[0]) == {}


def test_a_doubled_batch_is_left_out(tmp_path):
    def doubled(trainer, model, inputs):
        return (outputs := model(**{name: torch.cat([rows, rows]) for name, rows in inputs.items()})).loss, outputs

    trainer = trainer_for(llama(), tmp_path, kind=overriding(doubled))
    track(trainer)
    with warns("4 rows of a batch of 2"):
        assert ours(trainer.evaluate(text(4))) == {}


def next_labels(labels):
    return pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()


def overwriting(head, hidden, labels):
    logits = head(hidden)
    loss = cross_entropy(logits.flatten(0, 1), labels, reduction="sum")
    if logits.requires_grad:
        logits.data.copy_(torch.autograd.grad(loss, logits, retain_graph=True)[0])
    return loss, logits


def ligers_unfused(head, hidden, labels):
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy((logits := head(hidden)).flatten(0, 1), labels, reduction="sum"), logits


def ligers_fused(head, hidden, labels):
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(hidden.flatten(0, 1), head.weight, labels, reduction="sum"), None


class WithOwnLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None, num_items_in_batch=None, **_):
        hidden, labels = self.model(input_ids, attention_mask).last_hidden_state, next_labels(labels)
        total, logits = self.summed_loss(self.lm_head, hidden, labels)
        loss = total / ((labels != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch)
        return {"loss": loss} if logits is None else {"loss": loss, "logits": logits}


def check_own_loss(folder, summed_loss, shift):
    (model := llama(WithOwnLoss)).summed_loss, is_fused = summed_loss, summed_loss is ligers_fused
    trainer = trainer_for(model, folder, text(8), text(5, 1), per_device_eval_batch_size=1)
    track(trainer, shift)
    with warns("returns no logits" if is_fused else "overwrites its logits"):
        # An evaluation comes first, in which the logits are left alone.
        evaluated = ours(trainer.evaluate())
        trainer.train()
    right = right_values(llama(), text(5, 1), prefix="eval_")
    assert evaluated == close_to(without_logits(right) if is_fused else right)
    assert ours(training_logs(trainer)[0]) == close_to(without_logits(right_values(llama(), text(8))))


@pytest.mark.parametrize("shift", [None, True])
def test_overwritten_logits_are_never_scored(everywhere, shift):
    everywhere(check_own_loss, overwriting, shift)


@pytest.mark.frameworks
@pytest.mark.skipif(torch.cuda.is_available(), reason="it runs the kernels in Triton's interpreter")
@pytest.mark.parametrize("summed_loss", [ligers_unfused, ligers_fused])
def test_ligers_losses(everywhere, summed_loss):
    pytest.importorskip("liger_kernel")
    everywhere(check_own_loss, summed_loss, None)


def test_no_hook_is_left_on_the_model(tmp_path):
    trainer = trainer_for(llama(), tmp_path, text(8))
    track(trainer)
    trainer.train()
    copy = deepcopy(trainer.model)
    assert (copy._forward_hooks, copy._forward_pre_hooks) == ({}, {})
