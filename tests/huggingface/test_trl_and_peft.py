"""TRL's trainers and PEFT's adapters. They are imported late, since the default run collects this file without them."""

from contextlib import contextmanager

import pytest
import torch
from transformers import PreTrainedTokenizerFast, PrinterCallback, Trainer

from ddp_metrics.huggingface import track
from tests.huggingface.setups import (
    IS_VERSION_4,
    VOCABULARY,
    arguments,
    check_run,
    close_to,
    llama,
    mixtral,
    ours,
    right_values,
    t5,
    text,
    trainer_for,
    training_logs,
    warns,
)

pytestmark = pytest.mark.frameworks


def adapted(model, kind, task="CAUSAL_LM"):
    import peft

    options = {"r": 2, "init_lora_weights": False} if kind == "LoraConfig" else {"num_virtual_tokens": 3}
    return peft.get_peft_model(model, getattr(peft, kind)(task_type=task, **options))


def check_adapter(folder, kind, is_causal):
    labels = "same" if is_causal else "other"
    train, evaluation = text(16, 0, labels), text(5, 1, labels)
    model = adapted(llama(), kind) if is_causal else adapted(t5(), kind, "SEQ_2_SEQ_LM")
    trainer = trainer_for(model, folder, train, evaluation)
    track(trainer)

    def logits_of(model, inputs, labels):
        return model(input_ids=inputs, attention_mask=torch.ones_like(inputs), labels=labels).logits

    check_run(trainer, train, evaluation, shift=is_causal, logits_of=logits_of)
    first_counts = kind == "PromptTuningConfig" or not is_causal
    targets = sum(len(each["labels"]) - (not first_counts) for each in evaluation)
    assert trainer.state.log_history[-1]["eval_target_tokens"] == targets


@pytest.mark.parametrize(
    ("kind", "is_causal"),
    [
        ("LoraConfig", True),
        ("LoraConfig", False),
        ("PromptTuningConfig", True),
        ("PromptTuningConfig", False),
        ("PrefixTuningConfig", True),
    ],
)
def test_adapters(everywhere, kind, is_causal):
    everywhere(check_adapter, kind, is_causal)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{each}": each for each in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="w0",
        bos_token="w1",
        eos_token="w2",
        model_input_names=["input_ids", "attention_mask"],
    )


def sft_trainer(model, folder, train, evaluation, **options):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    given = arguments(
        folder, SFTConfig, **{"bf16": False, **({} if IS_VERSION_4 else {"shuffle_dataset": False}), **options}
    )
    sets = {"train_dataset": Dataset.from_list(train), "eval_dataset": Dataset.from_list(evaluation)}
    trainer = SFTTrainer(model, given, processing_class=tokenizer(), **sets)
    trainer.remove_callback(PrinterCallback)
    return trainer


SFT = {
    "plain": (llama, {}),
    "experts": (mixtral, {}),
    # Under DDP, an adapter fails with the reentrant kind, which is the default of transformers 4.
    "LoRA": (lambda: adapted(llama(), "LoraConfig"), {"gradient_checkpointing_kwargs": {"use_reentrant": False}}),
    "prompt tuning": (lambda: adapted(llama(), "PromptTuningConfig"), {"gradient_checkpointing": False}),
    "label smoothing": (llama, {"label_smoothing_factor": 0.3, "loss_type": "nll"}),
    "another loss": (llama, {"loss_type": "dft"}),
    "padding-free": (llama, {"padding_free": True, "max_length": None, "pad_to_multiple_of": 8}),
}


def check_sft(folder, name):
    build, options = SFT[name]
    trainer = sft_trainer(build(), folder, text(16), text(5, 1), **options)
    track(trainer)
    check_run(trainer, text(16), text(5, 1), right=build())


@pytest.mark.parametrize("name", SFT)
def test_sft(everywhere, name):
    everywhere(check_sft, name)


def check_packing(folder):
    trainer = sft_trainer(llama(), folder, text(16), text(16), packing=True, max_length=16)
    track(trainer)
    for size in range(5, 14):
        with warns():
            metrics = trainer.evaluate(type(trainer.eval_dataset).from_list(text(size)))
        assert ours(metrics) == close_to(right_values(llama(), text(size), prefix="eval_"))


def test_packed_samples(everywhere):
    everywhere(check_packing)


def sft_outcome(folder, is_tracked):
    trainer, passes, logits = sft_trainer(llama(), folder, text(16), text(5, 1), learning_rate=0.1), [], []
    trainer.model.model.register_forward_hook(lambda module, *_: passes.append(module.training))
    trainer.model.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output))
    if is_tracked:
        track(trainer)
    trainer.train()
    trainer.evaluate()
    return [each.tolist() for each in trainer.model.parameters()], passes, logits


@pytest.mark.skipif(IS_VERSION_4, reason="the TRL of its time builds the logits")
def test_sft_gets_no_further_pass_and_builds_no_logits(tmp_path):
    tracked = sft_outcome(tmp_path, is_tracked=True)
    assert tracked == sft_outcome(tmp_path, is_tracked=False)
    assert tracked[1:] == ([True] * 4 + [False] * 3, [])


def check_reference_pass(folder, is_first, how):
    class WithKl(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            def reference():
                with self.model.disable_adapter() if how == "off" else other_adapter(self.model):
                    self.model(**inputs)

            reference() if is_first else None
            result = super().compute_loss(model, inputs, return_outputs, **kwargs)
            None if is_first else reference()
            return result

    @contextmanager
    def other_adapter(model):
        model.set_adapter("reference")
        yield
        model.set_adapter("default")

    model = adapted(llama(), "LoraConfig")
    if how == "switched":
        model.add_adapter("reference", model.peft_config["default"])
    trainer = trainer_for(model, folder, text(16), text(5, 1), kind=WithKl)
    track(trainer)
    check_run(trainer, text(16), text(5, 1))


@pytest.mark.parametrize(("is_first", "how"), [(True, "off"), (False, "off"), (True, "switched")])
def test_a_reference_pass_is_not_scored(everywhere, is_first, how):
    everywhere(check_reference_pass, is_first, how)


def check_streams_under_sft(folder):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    train, evaluation = (Dataset.from_list(samples).to_iterable_dataset() for samples in (text(16), text(5, 1)))
    chosen = {"bf16": False, "max_steps": 1, "accelerator_config": {"dispatch_batches": False}}
    sets = {"train_dataset": train, "eval_dataset": evaluation}
    trainer = SFTTrainer(llama(), arguments(folder, SFTConfig, **chosen), processing_class=tokenizer(), **sets)
    track(trainer)
    with warns():
        assert ours(trainer.evaluate()) == close_to(right_values(llama(), text(5, 1), prefix="eval_"))


def test_a_stream_under_sft_counts_each_sample_once(everywhere):
    everywhere(check_streams_under_sft)


def preference_trainer(folder, logged):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class WithMargins(DPOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            with torch.no_grad():
                logged("margin", self.model.lm_head.weight.sum() + torch.arange(2.0 + self.args.process_index))
            return super().compute_loss(model, inputs, *args, **kwargs)

    pairs = [{"prompt": f"w{3 + index % 5} w4 ", "chosen": "w5 w6 ", "rejected": "w7 "} for index in range(16)]
    given, data = arguments(folder, DPOConfig, bf16=False, learning_rate=0.1), Dataset.from_list(pairs)
    return WithMargins(llama(), llama(), given, train_dataset=data, processing_class=tokenizer())


def reward_trainer(folder, logged):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def length(completions, **_):
        logged("length", rewards := [float(len(completion)) for completion in completions])
        return rewards

    prompts = Dataset.from_list([{"prompt": f"w{3 + index} w4"} for index in range(8)])
    given = arguments(folder, GRPOConfig, bf16=False, learning_rate=0.1, num_generations=2, max_completion_length=4)
    return GRPOTrainer(llama(), length, given, train_dataset=prompts, processing_class=tokenizer())


def alignment_outcome(folder, build, is_tracked):
    seen = {}

    def logged(name, values):
        seen.setdefault(trainer.state.global_step, []).extend(map(float, values))
        if is_tracked:
            track(trainer).log(name, values)

    trainer = build(folder, logged)
    trainer.remove_callback(PrinterCallback)
    if is_tracked:
        track(trainer)
    with warns(*["no token metrics"] * is_tracked):
        trainer.train()
    logs = [{key: value for key, value in logs.items() if "time" not in key} for logs in training_logs(trainer)]
    return [parameter.tolist() for parameter in trainer.model.parameters()], logs, seen


@pytest.mark.parametrize(("build", "name"), [(preference_trainer, "margin"), (reward_trainer, "length")])
def test_dpo_and_grpo_change_in_nothing_and_gain_exact_values(everywhere, build, name):
    tracked, (weights, plain_logs, _) = (
        everywhere(alignment_outcome, build, True),
        everywhere(alignment_outcome, build, False)[0],
    )
    found = [logs.pop(name) for logs in tracked[0][1]]
    assert (tracked[0][0], tracked[0][1]) == (
        weights,
        [pytest.approx(logs, rel=0, abs=0, nan_ok=True) for logs in plain_logs],
    )
    of_steps = [[value for _, _, seen in tracked for value in seen[step]] for step in range(2)]
    assert found == [pytest.approx(sum(values) / len(values)) for values in of_steps]
