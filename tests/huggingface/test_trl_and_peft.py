"""TRL's trainers and PEFT's adapters. They are imported late, since the default run collects this file without them."""

import pytest
import torch
from transformers import PreTrainedTokenizerFast, PrinterCallback

from ddp_metrics.huggingface import track
from tests.huggingface.setups import (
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
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")


def sft_trainer(model, folder, train, evaluation, **options):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    given = arguments(folder, SFTConfig, **{"bf16": False, "shuffle_dataset": False, **options})
    sets = {"train_dataset": Dataset.from_list(train), "eval_dataset": Dataset.from_list(evaluation)}
    trainer = SFTTrainer(model, given, processing_class=tokenizer(), **sets)
    trainer.remove_callback(PrinterCallback)
    return trainer


SFT = {
    "plain": (llama, {}),
    "experts": (mixtral, {}),
    "LoRA": (lambda: adapted(llama(), "LoraConfig"), {}),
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


def test_sft_gets_no_further_pass_and_builds_no_logits(tmp_path):
    tracked = sft_outcome(tmp_path, is_tracked=True)
    assert tracked == sft_outcome(tmp_path, is_tracked=False)
    assert tracked[1:] == ([True] * 4 + [False] * 3, [])


def test_dpo_gets_one_warning_and_no_token_metrics(tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    pairs = Dataset.from_list([{"prompt": "w3 w4 ", "chosen": "w5 w6 ", "rejected": "w7 "}] * 16)
    given = arguments(tmp_path, DPOConfig, bf16=False)
    trainer = DPOTrainer(llama(), llama(), given, train_dataset=pairs, processing_class=tokenizer())
    track(trainer)
    with warns("no token metrics"):
        trainer.train()
    assert [ours(each) for each in trainer.state.log_history] == [{}] * 3
