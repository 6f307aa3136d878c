from math import exp, inf, nan

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.profiler import ProfilerActivity, profile

from ddp_metrics import LogitsPerplexity, MeanLoss, token_losses
from tests.tokens.reference import sample

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|divide by zero) encountered:RuntimeWarning")


def assert_matches_float64(backend, logits, target, view=lambda logits, target: (logits, target)):
    on_device = view(backend.tensor(logits), backend.tensor(target))
    # Plain torch checks the labels and skips ignored rows when it sees the CPU. The kernel takes no float64.
    with backend.no_sync(reads_on_cpu=not backend.uses_kernels or logits.dtype is torch.float64):
        losses, mask = token_losses(*on_device)
    logits, target = view(logits, target)
    expected = cross_entropy(logits.double().reshape(-1, logits.shape[-1]), target.flatten(), reduction="none")
    torch.testing.assert_close(losses.cpu(), expected.view(target.shape), atol=1e-5, rtol=0, equal_nan=True)
    assert torch.equal(mask.cpu(), target != -100)
    assert not losses.requires_grad


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("vocabulary", [1, 2, 15, 17, 31, 129, 8192, 50_257])
def test_dtypes_and_vocabularies(backend, dtype, vocabulary):
    logits, target = sample(2, 3, vocabulary, dtype=dtype)
    target[0, 1] = -100
    assert_matches_float64(backend, logits.requires_grad_(), target)


def test_a_long_flat_tail_and_far_offsets(backend):
    logits = torch.zeros(3, 256_000)
    logits[:, 0] = 12.3
    logits += torch.tensor([[0.0], [-3e4], [3e4]])
    assert_matches_float64(backend, logits, torch.tensor([0, 5, 255_999]))


@pytest.mark.parametrize(
    "view",
    [
        lambda logits, target: (logits[:, :-1], target[:, 1:]),
        lambda logits, target: (logits.transpose(0, 1), target.T),
        lambda logits, target: (logits[..., ::2], target // 2),
        lambda logits, target: (logits.mT.contiguous().mT, target),
        lambda logits, target: (logits[1, 2], target[1, 2]),
        lambda logits, target: (logits[..., 3:], target // 2),
        lambda logits, target: (logits.view(3, 2, 2, 2, -1).permute(3, 2, 1, 0, 4), target.view(2, 2, 2, 3)),
        lambda logits, target: (logits[:, :0], target[:, :0]),
        lambda logits, target: (logits.unflatten(1, (2, 4))[:, :, 1:], target.unflatten(1, (2, 4))[:, :, 1:]),
    ],
)
def test_views(backend, view):
    assert_matches_float64(backend, *sample(3, 8, 6000), view)


@pytest.mark.quick_in_the_interpreter
def test_masked_vocabulary_and_garbage_in_ignored_rows(backend):
    logits, _ = sample(6, 9000)
    logits[:2, :8500] = -inf
    logits[2], logits[3, 0], logits[4, 7], logits[5] = nan, inf, nan, -inf
    assert_matches_float64(backend, logits, torch.tensor([8999, 3, -100, -100, 1, 1]))


@pytest.mark.quick_in_the_interpreter
@pytest.mark.parametrize("label", [4, -1, 2**40])
def test_a_label_out_of_range_is_never_a_number(backend, label):
    logits, target = backend.tensor(torch.zeros(2, 4)), backend.tensor([1, label])
    direct, indirect = LogitsPerplexity(nonfinite="skip"), MeanLoss(nonfinite="skip")
    if backend.device == "cpu" and not backend.uses_kernels:
        with pytest.raises(ValueError, match=f"label {label}"):
            direct.update(logits, target)
        assert direct.totals() == (0, 0, 0)
    else:
        direct.update(logits, target)
        indirect.update(*token_losses(logits, target))
        assert direct.compute().isnan()
        assert indirect.totals().sum.isnan()


def test_skip_leaves_out_a_diverged_token(backend):
    metric = LogitsPerplexity(nonfinite="skip")
    metric.update(backend.tensor([[0.0, 0.0], [nan, 0.0]]), backend.tensor([0, 1]))
    assert (metric.compute().item(), metric.totals().nonfinite) == (pytest.approx(2), 1)


def test_narrow_labels_do_not_wrap_onto_ignore_index(backend):
    _, mask = token_losses(backend.tensor(torch.zeros(1, 256)), backend.tensor([156], torch.uint8))
    assert mask.tolist() == [True]


@pytest.mark.parametrize(("ignore_index", "expected"), [(None, [True, True]), (0, [False, True]), (1, [True, False])])
def test_ignore_index(backend, ignore_index, expected):
    assert token_losses(backend.tensor(torch.zeros(2, 3)), backend.tensor([0, 1]), ignore_index)[1].tolist() == expected


def test_an_unlikely_fp16_token(backend):
    metric = LogitsPerplexity()
    metric.update(backend.tensor([[[0, -20]]], torch.float16), backend.tensor([[1]]))
    assert metric.compute().item() == pytest.approx(exp(20) + 1, rel=1e-6)


def test_many_fp16_tokens():
    metric = LogitsPerplexity()
    metric.update(torch.zeros(1, 100_000, 2, dtype=torch.float16), torch.zeros(1, 100_000, dtype=torch.long))
    assert metric.compute().item() == pytest.approx(2, rel=1e-7)


def test_the_call_of_torchmetrics():
    from torchmetrics.text import Perplexity

    logits, target = sample(2, 5, 30, dtype=torch.float64)
    target[0, 0] = 3
    ours, theirs = LogitsPerplexity(ignore_index=3), Perplexity(ignore_index=3)
    assert ours(preds=logits, target=target).item() == pytest.approx(theirs(preds=logits, target=target).item())


@pytest.mark.parametrize("far_dimension", [0, 1])
def test_offsets_past_32_bits(backend, far_dimension):
    # Only the pages that the view touches are ever mapped.
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=backend.device)
    logits = storage.as_strided((3, 3), (2**30, 1) if far_dimension == 0 else (1, 2**30))
    values, target = sample(3, 3, dtype=torch.float16)
    logits.copy_(values)
    expected = cross_entropy(values.double(), target, reduction="none")
    torch.testing.assert_close(token_losses(logits, backend.tensor(target))[0].cpu(), expected, atol=1e-5, rtol=0)


def test_compiled_and_under_autocast(backend):
    torch._dynamo.reset()
    metric = LogitsPerplexity()
    logits, target = sample(2, 4, 50)
    step = torch.compile(
        lambda logits, target: metric(logits[:, :-1], target[:, 1:]), backend="aot_eager", fullgraph=True
    )
    with torch.autocast(backend.device, torch.bfloat16):
        value = step(backend.tensor(logits).requires_grad_(), backend.tensor(target))
    assert value.log().item() == pytest.approx(
        cross_entropy(logits[:, :-1].double().mT, target[:, 1:]).item(), abs=1e-5
    )


def test_other_devices_read_nothing():
    losses, mask = token_losses(
        torch.empty(4, 9, 5000, device="meta"), torch.empty(4, 9, dtype=torch.long, device="meta")
    )
    assert losses.shape == mask.shape == (4, 9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_memory_stays_under_a_tenth_of_shifted_logits(dtype):
    logits, target = sample(2, 65, 20_000, dtype=dtype)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        token_losses(logits[:, :-1], target[:, 1:])
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())
    assert 0 < allocated < logits.nbytes / 10


@pytest.mark.parametrize(
    ("logits", "target", "error", "message"),
    [
        (
            torch.zeros(2, 3, 5),
            torch.zeros(2, 2).long(),
            ValueError,
            r"\[2, 3, 5\] do not fit `target` of shape \[2, 2\]",
        ),
        (torch.zeros(2, 5, 3), torch.zeros(2, 3).long(), ValueError, "then the vocabulary"),
        (torch.zeros(2, 0), torch.zeros(2).long(), ValueError, "do not fit"),
        (torch.zeros(2, 5), torch.zeros(2), TypeError, "`target` must be a tensor of integers, .*float32"),
        (torch.zeros(2, 5), None, TypeError, "`target` .* None"),
        (torch.zeros(2, 5).long(), torch.zeros(2).long(), TypeError, "logits .*int64"),
        (torch.zeros(2, 5, device="meta"), torch.zeros(2).long(), ValueError, "on meta but `target` is on cpu"),
    ],
)
def test_refused(logits, target, error, message):
    with pytest.raises(error, match=message):
        token_losses(logits, target)


def test_losses_from_tiny_to_huge_in_one_batch(backend):
    logits = sample(40, 300)[0]
    logits[:, 0] = logits.amax(-1) - torch.linspace(-30, 200, 40)
    logits[-1, 0] = -torch.inf
    assert_matches_float64(backend, logits, torch.zeros(40, dtype=torch.long))
