"""A Hugging Face Trainer that logs the exact perplexity, accuracy and entropy of training and of evaluation.

torchrun --nproc-per-node 2 examples/huggingface_trainer.py
"""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from ddp_metrics.huggingface import track

VOCABULARY, IGNORED = 32, -100


def ragged_text(samples):
    """Stands in for your data: rows that count upward, with labels that are padded from a random length on."""
    tokens = (torch.randint(VOCABULARY, (samples, 1)) + torch.arange(16)) % VOCABULARY
    labels = tokens.masked_fill(torch.arange(16) > torch.randint(1, 16, (samples, 1)), IGNORED)
    return [{"input_ids": row, "labels": row_labels} for row, row_labels in zip(tokens, labels, strict=True)]


def tiny_model():
    sizes = {"vocab_size": VOCABULARY, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--samples", type=int, default=4000)
    parser.add_argument("--output", default="runs/huggingface_trainer")
    options = parser.parse_args()

    set_seed(0)
    model, train_set, eval_set = tiny_model(), ragged_text(options.samples), ragged_text(101)
    arguments = TrainingArguments(
        options.output,
        learning_rate=0.01,
        num_train_epochs=1,
        gradient_accumulation_steps=2,
        logging_steps=0.25,
        eval_strategy="epoch",
        save_strategy="no",
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(model, arguments, train_dataset=train_set, eval_dataset=eval_set)
    track(trainer)
    trainer.train()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
