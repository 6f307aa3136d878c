"""Short checks that touch all that is particular to a GPU, through the public interface. Name one to run it."""

import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from math import log

import torch
import torch.distributed as dist
from torch import Tensor
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from ddp_metrics import (
    BitsPerByte,
    GroupedMean,
    Maximum,
    MeanLoss,
    MetricCollection,
    Perplexity,
    Quantiles,
    Reporter,
    StandardDeviation,
    StandardError,
    TokenAccuracy,
    TokenEntropy,
    WindowedMean,
    global_mean,
    token_losses,
    token_statistics,
)


class KernelsOnly(TorchDispatchMode):
    """Plain torch would give the right values too, so its arithmetic is refused."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert torch.Tag.pointwise not in operator.tags, f"plain torch stood in for a kernel, with {operator}"
        return operator(*args, **(kwargs or {}))


@contextmanager
def no_host_sync() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def require(found: Tensor | float, expected: Tensor | float) -> None:
    assert_close(float(found), float(expected), rtol=1e-6, atol=0)


def require_statistics(found: tuple[Tensor, ...], logits: Tensor, target: Tensor) -> None:
    rows, mask = logits.double(), target != -100
    losses = cross_entropy(rows.mT, target, reduction="none")
    rank = (rows.argsort(descending=True, stable=True) == target[..., None]).double().argmax(-1)
    expected = losses, mask, torch.special.entr(rows.softmax(-1)).sum(-1), rank, rows.logsumexp(-1)
    for each, right in zip(found, expected, strict=True):
        assert_close(each.cpu().double(), right.double() * mask, rtol=0, atol=1e-5)


def kernels() -> None:
    """Sizes that end inside a block, and views that end where their memory does, for the sanitizer's sake."""
    for shape, dtype in [((), torch.float32), ((3, 37), torch.bfloat16), ((7, 5001), torch.float32)]:
        values, weights = torch.rand(shape).to(dtype), torch.rand(shape) + 0.5
        for view in (..., (..., slice(1, None))) if shape else (...,):
            metrics = MetricCollection({"loss": MeanLoss(), "perplexity": Perplexity()}).cuda()
            inputs = values.cuda()[view], weights.cuda()[view]
            # Twice, since a first launch and a later one take different ways.
            for _ in range(2):
                with no_host_sync(), KernelsOnly():
                    metrics.update(*inputs)
            mean = (values[view].double() * weights[view]).sum() / weights[view].double().sum()
            require(metrics.compute()["loss"], mean)
            require(metrics.compute()["perplexity"], mean.exp())
            print(f"update of {list(inputs[0].shape)}, {dtype}")

    for shape in [(3, 37), (7, 5001), (300, 5)]:
        values, mask, ids = torch.rand(shape) + 1, torch.rand(shape) < 0.8, torch.randint(3, shape)
        members = {
            **{"spread": StandardDeviation(), "error": StandardError(), "groups": GroupedMean(3)},
            **{"quantiles": Quantiles(0.5), "window": WindowedMean(2), "bits": BitsPerByte()},
        }
        metrics, inputs, on_gpu = MetricCollection(members).cuda(), (values.cuda(), mask.cuda()), ids.cuda()
        for _ in range(2):
            metrics.reset()
            with no_host_sync(), KernelsOnly():
                metrics.update(*inputs, group=on_gpu, num_bytes=5)
        results, kept = metrics.compute(), values[mask].double()
        by_row, rows = ((values.double() - kept.mean()) * mask).sum(1), mask.any(1).sum()
        require(results["spread"], kept.std())
        require(results["error"], (by_row.square().sum() * rows / (rows - 1)).sqrt() / len(kept))
        require(results["groups"][2], values[mask & (ids == 2)].double().mean())
        require(results["window"], kept.mean())
        require(results["bits"], kept.sum() / 5 / log(2))
        assert_close(float(results["quantiles/p50"]), float(kept.median()), rtol=0.01, atol=0)
        print(f"statistics, groups, a window and bytes of {list(shape)}")

    for vocabulary, dtype in [(5, torch.float32), (1000, torch.float16), (50_257, torch.bfloat16)]:
        logits, target = torch.randn(2, 3, vocabulary).to(dtype), torch.tensor([[0, 1, -100], [2, 0, vocabulary - 1]])
        inputs = logits.cuda()[:, 1:], target.cuda()[:, 1:]
        expected = cross_entropy(logits[:, 1:].double().mT, target[:, 1:], reduction="none")
        for _ in range(2):
            with no_host_sync(), KernelsOnly():
                (losses, mask), statistics = token_losses(*inputs), token_statistics(*inputs)
            require_statistics(statistics, logits[:, 1:], target[:, 1:])
            assert_close(losses.cpu(), expected, rtol=0, atol=1e-5)
            assert_close(mask.cpu(), target[:, 1:] != -100)
        print(f"token_statistics and token_losses of {list(inputs[0].shape)}, {dtype}")


def nccl() -> None:
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    metrics, loss = MetricCollection({"loss": MeanLoss(), "worst": Maximum()}), torch.tensor(3.0, device="cuda")
    assert metrics.compute()["loss"].isnan(), "a state that is still on the CPU must get through NCCL"
    for member in metrics.values():
        member.update(loss)
    with no_host_sync():
        blocking, pending = metrics.compute(), metrics.compute_async()
    for value in (*blocking.values(), *pending.result().values(), global_mean(loss, 2)):
        require(value, 3)

    mean, reports = MeanLoss(name="loss"), []
    with Reporter(mean, every=2, on_report=reports.append) as reporter:
        for step in range(4):
            mean.update(loss * step)
            reporter.step()
    assert_close([report.values["loss"] for report in reports], [1.5, 7.5])

    logits, target = torch.randn(2, 2, 1003).bfloat16(), torch.tensor([[0, -100], [500, 1002]])
    sharded, labels = DTensor.from_local(logits.cuda(), init_device_mesh("cuda", (1,)), [Shard(2)]), target.cuda()
    with no_host_sync():
        statistics = token_statistics(sharded, labels)
    require_statistics(statistics, logits, target)
    dist.destroy_process_group()


def graph() -> None:
    metric, losses = MeanLoss().cuda(), torch.ones(20_000, device="cuda")
    logits, target = torch.zeros(2, 8, device="cuda"), torch.zeros(2, dtype=torch.long, device="cuda")
    tokens = MetricCollection({"accuracy": TokenAccuracy(), "entropy": TokenEntropy()}).cuda()

    def step() -> Tensor:
        metric.update(losses)
        tokens.update(logits, target)
        return token_losses(logits, target)[0]

    step()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        scored = step()
    metric.reset()
    tokens.reset()
    entropies = []
    for value in (2, 6):
        losses.fill_(value)
        logits[:, 0].fill_(4 - value)
        captured.replay()
        entropies.append(torch.special.entr(logits[0].double().softmax(-1)).sum())
    require(tokens.compute()["accuracy"], 0.5)
    require(tokens.compute()["entropy"], sum(entropies) / 2)
    require(metric.compute(), 4)
    require(scored.mean(), cross_entropy(logits, target))


def compiled() -> None:
    for mode in ("default", "reduce-overhead"):
        torch.compiler.reset()
        metric = MeanLoss().cuda()

        @torch.compile(mode=mode, fullgraph=True)
        def step(logits: Tensor, target: Tensor, metric: MeanLoss = metric) -> Tensor:
            loss = token_losses(logits * 2, target)[0].mean()
            metric.update(loss)
            return loss

        # Under reduce-overhead, the first calls warm up and capture, and only the later ones replay.
        batches, target = torch.randn(5, 4, 16, device="cuda"), torch.arange(4, device="cuda")
        for logits in batches:
            step(logits.clone(), target)
        require(metric.compute(), cross_entropy(2 * batches.flatten(0, 1).double(), target.repeat(5)))
        require(counters["inductor"]["cudagraph_skips"], 0)
        print(mode)


def demo() -> None:
    steps = "1" if "TRITON_INTERPRET" in os.environ else "60"  # A rehearsal interprets the kernels, which is slow.
    command = [sys.executable, "-m", "ddp_metrics.demo", "--steps", steps]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(finished.stdout)
    finished.check_returncode()
    assert "Triton kernels" in finished.stdout.splitlines()[0], "the demo did not run on the kernels"


CHECKS = {"kernels": kernels, "nccl": nccl, "graph": graph, "compile": compiled, "demo": demo}

if __name__ == "__main__":
    # Such as the warning that a kernel failed and plain torch stands in.
    warnings.filterwarnings("error", category=RuntimeWarning, module="ddp_metrics")
    torch.manual_seed(0)
    CHECKS[sys.argv[1]]()
