"""Logits to test with, and their statistics by the textbook in float64."""

from math import inf, nan

import torch
from torch.nn.functional import cross_entropy

from ddp_metrics import LogitsPerplexity, MetricCollection, TokenAccuracy, TokenEntropy, TokenLoss, TokenStatistics


def sample(*shape, dtype=torch.float32, scale=4.0):
    generator = torch.Generator().manual_seed(0)
    logits = (torch.randn(shape, generator=generator) * scale).to(dtype)
    return logits, torch.randint(0, shape[-1], shape[:-1], generator=generator)


def awkward(vocabulary, dtype=torch.float32):
    """A row for each way to go wrong, each with its first, a middle and its last class as the label, and ignored."""
    rows = sample(13, vocabulary)[0]
    rows[1] = rows[1].round()
    rows[2] = 0.0
    rows[2, ::2] = -0.0
    rows[3, : vocabulary * 2 // 3] = -inf
    rows[4, vocabulary // 3 :] = -inf
    rows[5] = -inf
    rows[6, 0], rows[7, vocabulary // 2], rows[8, -1] = nan, nan, nan
    rows[9, vocabulary // 2] = inf
    rows[10] += 3e4
    rows[11] = torch.finfo(dtype).min if dtype is not torch.float64 else -1e38
    rows[12, 1::3] = torch.finfo(dtype).min if dtype is not torch.float64 else -1e38
    rows[12, [0, vocabulary // 2, -1]] = 1.0
    target = torch.tensor([0, vocabulary // 2, vocabulary - 1, -100]).repeat(len(rows), 1)
    return rows.to(dtype)[:, None].repeat(1, 4, 1), target


def expected_statistics(logits, target, ignore_index=-100):
    mask = target != ignore_index
    rows, labels = logits.detach().double().reshape(-1, logits.shape[-1]), (target * mask).long().flatten()
    order = rows.argsort(dim=-1, descending=True, stable=True)
    rank = torch.where(rows.isnan().any(-1), nan, (order == labels[:, None]).double().argmax(-1).double())
    found = cross_entropy(rows, labels, reduction="none"), torch.special.entr(rows.softmax(-1)).sum(-1)
    losses, *others = (torch.where(mask, each.view(mask.shape), 0.0) for each in (*found, rank, rows.logsumexp(-1)))
    return TokenStatistics(losses, mask, *others)


def assert_right(found, expected):
    for name, each in found.items() if isinstance(found, dict) else found._asdict().items():
        tolerance = 0 if name in ("mask", "label_rank") else 1e-5
        torch.testing.assert_close(
            each.cpu(), getattr(expected, name), atol=tolerance, rtol=0, equal_nan=True, msg=f"{name}: {{}}".format
        )
        assert not each.requires_grad


def all_five(**options):
    members = {"loss": TokenLoss(), "perplexity": LogitsPerplexity(), "entropy": TokenEntropy()}
    return MetricCollection({**members, "top1": TokenAccuracy(), "top5": TokenAccuracy(5)}, **options)


def expected_five(logits, target):
    losses, _, entropy, rank, _ = (each[target != -100].double() for each in expected_statistics(logits, target))
    values = {"loss": losses, "entropy": entropy, "top1": rank < 1, "top5": rank < 5}
    return {"perplexity": losses.mean().exp().item()} | {
        key: each.double().mean().item() for key, each in values.items()
    }
