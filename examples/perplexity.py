"""The perplexity and bits per byte of a Hugging Face causal model on a UTF-8 text file, on any number of ranks.

python examples/perplexity.py --model openai-community/gpt2 --text wikitext.txt
torchrun --nproc-per-node 8 examples/perplexity.py --model openai-community/gpt2 --text wikitext.txt --stride 512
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

from ddp_metrics import BitsPerByte, EvalSampler, MetricCollection, Perplexity, Total, token_losses

IGNORED = -100


def tokenize(text, tokenizer):
    """The token ids, and how many bytes of the text each covers."""
    encoding = tokenizer(text, return_offsets_mapping=True, verbose=False)
    bytes_before = torch.tensor([0, *accumulate(len(character.encode()) for character in text)])
    ends = torch.tensor([0] + [end for _, end in encoding["offset_mapping"]]).cummax(0).values
    return torch.tensor(encoding["input_ids"]), bytes_before[ends].diff()


def windows(ids, sizes, length, stride):
    """Each window's ids, labels and byte counts. What the window before has scored is context only."""
    for start in range(0, max(len(ids) - length, 0) + stride, stride):
        window = slice(start, start + length)
        labels = ids[window].clone()
        labels[: length - stride if start else 0] = IGNORED
        yield ids[window], labels, sizes[window]


def collate(batch):
    # Padding goes on the right, where a causal model's real tokens do not see it.
    columns = zip(zip(*batch, strict=True), (0, IGNORED, 0), strict=True)
    return [pad_sequence(list(column), batch_first=True, padding_value=filler) for column, filler in columns]


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True, help="a model's name on the Hugging Face Hub, or its folder")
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
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    model = AutoModelForCausalLM.from_pretrained(options.model).to(device).eval()
    context = getattr(model.config, "max_position_embeddings", sys.maxsize)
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
    for batch in tqdm(loader, unit="batch", disable=not is_main):
        inputs, labels, num_bytes = (each.to(device) for each in batch)
        losses, mask = token_losses(model(inputs, use_cache=False).logits[:, :-1], labels[:, 1:])
        metrics["perplexity"].update(losses, mask)
        metrics["bits_per_byte"].update(losses, mask, num_bytes=num_bytes[:, 1:])
        metrics["tokens"].update(mask)

    results = metrics.compute()
    if is_main:
        print("perplexity {perplexity:.6f} | bits per byte {bits_per_byte:.6f} | tokens {tokens:.0f}".format(**results))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
