"""A whole pretraining loop on FSDP2, with or without tensor parallelism.

torchrun --nproc-per-node 2 examples/pretraining.py
torchrun --nproc-per-node 4 examples/pretraining.py --tensor-parallel 2

Run it again with more `--steps`, on any number of ranks, and it goes on from its latest checkpoint.
"""

import argparse
import os
import resource
from math import prod
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch.utils.tensorboard import SummaryWriter

import ddp_metrics as dm

VOCABULARY, WIDTH, LENGTH, CHUNK, IGNORED = 32, 24, 16, 8, -100
ROWS, ACCUMULATION = 6, 2  # the rows of a micro-batch on all ranks together
EVERY, EVALUATE_EVERY, SAVE_EVERY, Z_WEIGHT = 5, 10, 8, 1e-3
DOMAINS = {"ones": 1, "twos": 2}


def ragged_text(seed):
    """Stands in for your data: rows that count upward, with labels that are padded from a random length on."""
    generator = torch.Generator().manual_seed(seed)
    start, end, kind = (torch.randint(most, (ROWS, 1), generator=generator) for most in (VOCABULARY, LENGTH, 2))
    domains = [list(DOMAINS)[index] for index in kind]
    tokens = (start + torch.tensor([[DOMAINS[name]] for name in domains]) * torch.arange(LENGTH + 1)) % VOCABULARY
    return tokens[:, :-1], tokens[:, 1:].masked_fill(torch.arange(LENGTH) > end, IGNORED), domains


def own_rows(seeds, data_mesh):
    """This rank's share of each micro-batch. The ranks of a tensor-parallel group get the same."""
    for seed in seeds:
        rows = slice(data_mesh.get_local_rank(), None, data_mesh.size())
        inputs, labels, domains = (part[rows] for part in ragged_text(seed))
        yield inputs.to(data_mesh.device_type), labels.to(data_mesh.device_type), domains


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, inputs, labels):
        """Each token's loss and z-loss. Only one chunk's logits exist at a time, in the backward pass too."""
        chunks = zip(self.blocks(self.embedding(inputs)).split(CHUNK, 1), labels.split(CHUNK, 1), strict=True)
        losses, z_losses = zip(*(checkpoint(self.score, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
        return torch.cat(losses, 1), torch.cat(z_losses, 1)

    def score(self, hidden, labels):
        logits = self.head(hidden).float()
        losses = nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        return losses, logits.logsumexp(-1).square() * (labels != IGNORED)


def sharded(model, mesh):
    for block in model.blocks:
        if mesh["tp"].size() > 1:
            parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


def own_squares(tensors):
    """This rank's share of their sum of squares. Where several ranks hold the same shard, each takes a part."""
    total = 0
    for tensor in tensors:
        shards = prod(
            size
            for size, how in zip(tensor.device_mesh.shape, tensor.placements, strict=True)
            if not how.is_replicate()
        )
        total += tensor.detach().to_local().square().sum() * shards / dist.get_world_size()
    return total


def clip_and_step(model, optimizer):
    """Returns the gradient's norm. All ranks get the same, so all skip the step if it is not finite."""
    gradients = [parameter.grad for parameter in model.parameters()]
    dist.all_reduce(squares := own_squares(gradients))
    if (norm := squares.sqrt()).isfinite():
        for gradient in gradients:
            gradient.to_local().div_(norm.clamp(min=1))
        optimizer.step()
    optimizer.zero_grad()
    return norm


def peak_memory():
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resource.getrusage(0).ru_maxrss * 1024


def training_state(model, optimizer, step, reports):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step, "reports": reports}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--bad-step", type=int, help="a step at which to make one rank's loss NaN, to see it skipped")
    parser.add_argument("--peak-flops", type=float, default=989e12, help="of one device; this is an H100's in bf16")
    parser.add_argument("--output", type=Path, default="runs/pretraining")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    shape = dist.get_world_size() // options.tensor_parallel, options.tensor_parallel
    mesh = dist.init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))
    # Logged values span all ranks, so a value that several share gets its weight from one of them.
    is_main, counts_tokens = dist.get_rank() == 0, mesh.get_local_rank("tp") == 0

    torch.manual_seed(0)
    model = sharded(Model().to(device), mesh)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, foreach=False)
    # The MFU counts the tokens that are trained on, so neither padding nor a skipped step.
    flops = {"flops_per_token": 6 * sum(map(torch.numel, model.parameters())), "peak_flops": options.peak_flops}
    writer = SummaryWriter(options.output) if is_main else None

    with dm.Reporter(every=EVERY, total=options.steps, tokens="loss", writer=writer, **flops) as reporter:
        reports, step, scored = dm.GlobalState(reporter), 0, []
        if finished := sorted(options.output.glob("step-*/.metadata")):
            dcp.load(state := training_state(model, optimizer, step, reports), checkpoint_id=finished[-1].parent)
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
            step = state["step"]

        batches = own_rows(range(step * ACCUMULATION, options.steps * ACCUMULATION), mesh["dp"])
        window = {"steps": ACCUMULATION, "count": lambda batch: batch[1] != IGNORED, "backward_divides": False}
        for batch, scale, is_last in dm.accumulation_windows(batches, **window, process_group=mesh.get_group("dp")):
            inputs, labels, domains = batch
            losses, z_losses = model(inputs, labels)
            if step + 1 == options.bad_step and mesh.get_local_rank("dp") == 0:
                losses = losses * torch.nan
            ((losses + Z_WEIGHT * z_losses).sum() * scale).backward()
            scored.append((losses.detach(), z_losses.detach(), labels != IGNORED, domains))
            if not is_last:
                continue

            norm, step = clip_and_step(model, optimizer), step + 1
            is_good = norm.isfinite()
            while scored:
                losses, z_losses, mask, domains = scored.pop()
                mask = mask & is_good & counts_tokens  # a value of weight 0 is not there, even if it is NaN
                for name, values in {"loss": losses, "z_loss": z_losses}.items():
                    reporter.log(name, values, weight=mask)
                reporter.log("loss_by", losses, weight=mask, group=domains)
                reporter.log("tokens_by", mask, reduce_fx="sum", group=domains)
            reporter.log("grad_norm", norm, weight=is_good, reduce_fx="max")
            reporter.log("skipped_steps", ~is_good & is_main, reduce_fx="sum")
            if step % EVERY == 0:
                # The shards' squares add up in the report's one collective.
                for name, layer in model.blocks.named_children():
                    squares = own_squares(layer.parameters())
                    reporter.log("weight_norm", squares, reduce_fx="sum", transform=torch.sqrt, group=name)
                reporter.log("peak_memory", peak_memory(), reduce_fx="max")
            reporter.step()

            if step % EVALUATE_EVERY == 0:
                with reporter.evaluating(), torch.no_grad():  # with dropout, call `model.eval()` too
                    for inputs, labels, _ in own_rows(range(10**6, 10**6 + 3), mesh["dp"]):
                        reporter.log("val/loss", model(inputs, labels)[0], weight=(labels != IGNORED) & counts_tokens)
                model.reshard()  # with no backward pass, FSDP2 leaves the root's parameters gathered
            if step % SAVE_EVERY == 0:
                with reporter.paused():
                    state = training_state(model, optimizer, step, reports)
                    dcp.save(state, checkpoint_id=options.output / f"step-{step:09}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
