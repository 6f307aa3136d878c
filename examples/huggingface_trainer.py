"""A Hugging Face Trainer that logs the true perplexity of training and of evaluation.

torchrun --nproc-per-node 2 examples/huggingface_trainer.py
"""

import argparse
from itertools import count

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from ddp_metrics import Perplexity, real_sample_mask, token_losses

VOCABULARY, IGNORED = 32, -100


class PerplexityTrainer(Trainer):
    """It scores the logits, because the Trainer's loss is already divided by a whole accumulation window's tokens.

    It does not use `compute_metrics`, where every rank holds all the data and a sum over ranks would count it again.
    """

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.train_perplexity, self.eval_perplexity = Perplexity(), Perplexity()
        self.real_samples = None

    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        labels = inputs["labels"]
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
        losses, mask = token_losses(outputs.logits[:, :-1], labels[:, 1:])
        if model.training:
            self.train_perplexity.update(losses, mask)
        else:
            self.eval_perplexity.update(losses, mask & next(self.real_samples).to(mask.device)[:, None])
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(self, dataloader, *args, metric_key_prefix="eval", **kwargs):
        # The loader pads with repeats, so that all ranks have equally many batches.
        self.real_samples = (real_sample_mask(dataloader, batch_idx) for batch_idx in count())
        self.eval_perplexity.reset()
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        output.metrics[f"{metric_key_prefix}_perplexity"] = self.eval_perplexity.compute().item()
        return output

    def log(self, logs, *args, **kwargs):
        if "loss" in logs:  # Every rank gets here.
            logs["perplexity"] = self.train_perplexity.compute().item()
            self.train_perplexity.reset()
        super().log(logs, *args, **kwargs)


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
    PerplexityTrainer(model, arguments, train_dataset=train_set, eval_dataset=eval_set).train()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
