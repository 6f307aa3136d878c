"""The perplexity and bits per byte of a Hugging Face causal model on a UTF-8 text file, on any number of ranks.

python examples/perplexity.py --model openai-community/gpt2 --text wikitext.txt
torchrun --nproc-per-node 8 examples/perplexity.py --model openai-community/gpt2 --text wikitext.txt --stride 512
python examples/perplexity.py --model openai-community/gpt2 --text wikitext.txt --against distilbert/distilgpt2
"""

import argparse
import os
import sys
from itertools import accumulate
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from ddp_metrics import (
    BitsPerByte,
    ConfidenceInterval,
    EvalSampler,
    GroupedMean,
    MetricCollection,
    Perplexity,
    Total,
    token_losses,
)

IGNORED = -100
# Neighbouring windows share a topic, so the intervals take at most this many stretches of text as independent.
MAX_STRETCHES = 50


def tokenize(text, tokenizer):
    """The token ids, and how many bytes of the text each covers."""
    encoding = tokenizer(text, return_offsets_mapping=True, verbose=False)
    bytes_before = torch.tensor([0, *accumulate(len(character.encode()) for character in text)])
    ends = torch.tensor([0] + [end for _, end in encoding["offset_mapping"]]).cummax(0).values
    return torch.tensor(encoding["input_ids"]), bytes_before[ends].diff()


def windows(ids, sizes, length, stride):
    """Each window's ids, labels, byte counts and stretch. What the window before has scored is context only."""
    starts = range(0, max(len(ids) - length, 0) + stride, stride)
    for index, start in enumerate(starts):
        window = slice(start, start + length)
        labels = ids[window].clone()
        labels[: length - stride if start else 0] = IGNORED
        yield ids[window], labels, sizes[window], torch.tensor([index * MAX_STRETCHES // len(starts)])


def collate(batch):
    # Padding goes on the right, where a causal model's real tokens do not see it.
    columns = zip(zip(*batch, strict=True), (0, IGNORED, 0, 0), strict=True)
    return [pad_sequence(list(column), batch_first=True, padding_value=filler) for column, filler in columns]


def score(model, inputs, labels):
    return token_losses(model(inputs, use_cache=False).logits[:, :-1], labels[:, 1:])


def interval_of(by_stretch):
    """Every rank gets all the stretches' totals, and then needs no other rank. Each stretch is a row."""
    sums, counts, _ = by_stretch.totals()
    return ConfidenceInterval(sync_on_compute=False)(sums / counts, counts), int(counts.count_nonzero())


def describe(interval, spec, transform=float):
    low, mean, high = (transform(interval[name]) for name in ("low", "mean", "high"))
    return f"{mean:{spec}} (95% interval {low:{spec}} to {high:{spec}})"


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True, help="a model's name on the Hugging Face Hub, or its folder")
    parser.add_argument("--against", metavar="MODEL", help="a second model with the same tokenizer, to compare with")
    parser.add_argument("--text", required=True, type=Path)
    parser.add_argument("--window", type=int, help="tokens in a window (default: the model's context, up to 4,096)")
    parser.add_argument("--stride", type=int, help="tokens between windows (default: a whole window)")
    parser.add_argument("--batch-size", type=int, default=1)
    options = parser.parse_args()
    try:
        text = options.text.read_text(encoding="utf-8-sig")  # Any line ending counts as one "\n".
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {options.text} as UTF-8 text: {error}")

    ids, sizes = tokenize(text, AutoTokenizer.from_pretrained(options.model))
    if len(ids) < 2:
        sys.exit(f"{options.text} has fewer than 2 tokens, so there is nothing to predict.")
    if options.against and not tokenize(text, AutoTokenizer.from_pretrained(options.against))[0].equal(ids):
        sys.exit(
            f"{options.against} turns the text into other tokens than {options.model}, so their losses cannot be "
            "paired. Run each by itself, and compare their bits per byte."
        )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    names = [options.model, options.against] if options.against else [options.model]
    models = [AutoModelForCausalLM.from_pretrained(name).to(device).eval() for name in names]
    context = min(getattr(model.config, "max_position_embeddings", sys.maxsize) for model in models)
    length = min(context, 4096) if options.window is None else options.window
    stride = length if options.stride is None else options.stride
    if not (1 <= stride <= length <= context and length > 1 and options.batch_size > 0):
        parser.error(f"it needs 1 <= --stride <= --window, 2 <= --window <= {context} and a positive --batch-size")
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
    is_main = not dist.is_initialized() or dist.get_rank() == 0

    dataset = list(windows(ids, sizes, length, stride))
    loader = DataLoader(dataset, options.batch_size, sampler=EvalSampler(dataset), collate_fn=collate)
    metrics = MetricCollection({"perplexity": Perplexity(), "bits_per_byte": BitsPerByte(), "tokens": Total()})
    by_stretch = {name: GroupedMean(MAX_STRETCHES, name=name) for name in ("loss", "other loss", "difference")}
    for batch in tqdm(loader, unit="batch", disable=not is_main):
        inputs, labels, num_bytes, stretch = (each.to(device) for each in batch)
        losses, mask = score(models[0], inputs, labels)
        metrics["perplexity"].update(losses, mask)
        metrics["bits_per_byte"].update(losses, mask, num_bytes=num_bytes[:, 1:])
        metrics["tokens"].update(mask)
        by_stretch["loss"].update(losses, mask, group=stretch)
        if options.against:
            other_losses, _ = score(models[1], inputs, labels)
            by_stretch["other loss"].update(other_losses, mask, group=stretch)
            by_stretch["difference"].update(losses - other_losses, mask, group=stretch)

    results = metrics.compute()
    (loss, stretches), (other_loss, _), (difference, _) = map(interval_of, by_stretch.values())
    if is_main:
        print("perplexity {perplexity:.6f} | bits per byte {bits_per_byte:.6f} | tokens {tokens:.0f}".format(**results))
        print(f"{options.model}: perplexity {describe(loss, '.4f', torch.exp)}")
        if options.against:
            print(f"{options.against}: perplexity {describe(other_loss, '.4f', torch.exp)}")
            print(f"paired difference in loss, first minus second: {describe(difference, '+.6f')}")
            print(f"ratio of the perplexities, first over second: {describe(difference, '.6f', torch.exp)}")
        if stretches < 2:
            print("The text fills one window, and an interval needs more. Use a longer text.")
        elif stretches < MAX_STRETCHES:
            print(f"With only {stretches} windows, an interval is too narrow. Use a longer text.")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
