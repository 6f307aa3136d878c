import os
from itertools import combinations
from math import inf, log
from random import Random

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from ddp_metrics import token_statistics
from ddp_metrics.kernels import chunked_logits, logits_dispatch, paths
from ddp_metrics.kernels.logit_moments import STATISTICS
from tests.support.simulated_cuda import DEVICES_VARIABLE
from tests.support.watch import Operations
from tests.tokens.reference import assert_right, awkward, expected_statistics, sample

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|divide by zero|overflow) encountered:RuntimeWarning")

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

# The interpreter, which also runs the kernels of the simulated GPU, takes a tenth of a second for each row.
on_hardware = [pytest.mark.gpu, pytest.mark.skipif(DEVICES_VARIABLE in os.environ, reason="slow when simulated")]
many_rows = pytest.mark.parametrize(
    "backend",
    [
        "cpu",
        "plain",
        pytest.param("interpreter", marks=pytest.mark.sweep),
        pytest.param("cuda", marks=on_hardware),
        pytest.param("cuda-plain", marks=on_hardware),
    ],
    indirect=True,
)


def assert_matches_float64(backend, logits, target, view=lambda logits, target: (logits, target)):
    on_device = view(backend.tensor(logits), backend.tensor(target))
    # Without the kernel, which takes no float64, labels on the CPU are checked by value.
    with backend.no_sync(reads_on_cpu=not backend.uses_kernels or logits.dtype is torch.float64):
        found = token_statistics(*on_device)
    assert_right(found, expected_statistics(*view(logits, target)))


@pytest.mark.quick_in_the_interpreter
def test_by_hand(backend):
    logits = backend.tensor([[log(1), log(2), -inf, log(1)]] * 5) + 7
    losses, mask, entropy, rank, log_partition = token_statistics(logits, backend.tensor([0, 1, 2, 3, -100]))
    assert losses.tolist() == pytest.approx([log(4), log(2), inf, log(4), 0], abs=1e-6)
    assert (mask.tolist(), rank.tolist()) == ([True] * 4 + [False], [1, 0, 3, 2, 0])
    assert entropy.tolist() == pytest.approx([1.5 * log(2)] * 4 + [0], abs=1e-6)
    assert log_partition.tolist() == pytest.approx([7 + log(4)] * 4 + [0], abs=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [1, 2, 15, 17, 129, 50_257])
def test_dtypes_and_vocabularies(backend, dtype, vocabulary):
    logits, target = sample(2, vocabulary, dtype=dtype)
    target[0] = -100
    assert_matches_float64(backend, logits.requires_grad_(), target)


def test_ties_infinities_nans_and_offsets(backend):
    assert_matches_float64(backend, *(each[:, 1::2] for each in awkward(75, torch.bfloat16)))


@many_rows
@pytest.mark.parametrize(("vocabulary", "dtype"), list(zip((47, 1024, 9001, 7), DTYPES, strict=True)))
def test_ties_infinities_nans_and_offsets_wherever_the_label_is(backend, vocabulary, dtype):
    assert_matches_float64(backend, *awkward(vocabulary, dtype))


@many_rows
@pytest.mark.parametrize(
    "wanted", [each for size in (1, 2, 3) for each in combinations(STATISTICS, size)], ids="+".join
)
def test_each_is_right_without_the_others(backend, wanted):
    logits, target = (each[:, 1] for each in awkward(75))
    found = logits_dispatch.statistics(backend.tensor(logits), backend.tensor(target), -100, wanted)
    assert set(found) == {*wanted, "mask"}
    assert_right(found, expected_statistics(logits, target))


@many_rows
@pytest.mark.parametrize("level", [0.0, -inf])
def test_in_a_tie_of_all_the_rank_is_the_label(backend, level):
    # The rows start at every alignment, so the labels fall before, in and after the part that is loaded wide.
    found = token_statistics(backend.tensor(torch.full((41, 41), level)), backend.tensor(torch.arange(41)))
    assert found.label_rank.tolist() == [*range(41)]


@many_rows
@pytest.mark.parametrize("seed", range(6))
def test_random_rows_with_many_ties(backend, seed):
    chance = Random(seed)
    vocabulary, start = chance.choice([chance.randint(20, 300), chance.randint(4000, 17_000)]), chance.randint(0, 15)
    logits, target = sample(2, 3, start + vocabulary, scale=chance.choice([0.4, 2, 9]))
    logits = (logits.round() + chance.choice([0, -100])).masked_fill(logits < -0.5, -inf).to(chance.choice(DTYPES[:3]))
    assert_matches_float64(backend, logits, target % vocabulary, lambda logits, target: (logits[..., start:], target))


def test_neighbouring_floats_do_not_tie(backend):
    centres = torch.tensor([[1.0], [-3e4], [1e-30], [0.0]])
    logits = torch.cat([centres.nextafter(torch.tensor(side)) for side in (-inf, inf)] * 3000, 1)
    logits[:, 3001] = centres[:, 0]
    found = token_statistics(backend.tensor(logits), backend.tensor([3001] * 4))
    assert found.label_rank.tolist() == [2999] * 4


@many_rows
def test_a_long_flat_tail_and_far_offsets(backend):
    logits = torch.zeros(3, 256_000)
    logits[:, 0] = 12.3
    logits += torch.tensor([[0.0], [-3e4], [3e4]])
    assert_matches_float64(backend, logits, torch.tensor([0, 5, 255_999]))


@many_rows
def test_losses_from_tiny_to_huge_in_one_batch(backend):
    logits = sample(24, 5000)[0]
    logits[:, 0] = logits.amax(-1) - torch.cat([torch.linspace(-30, 24, 20), torch.tensor([30, 88, 200, inf])])
    assert_matches_float64(backend, logits, torch.zeros(24, dtype=torch.long))


@many_rows
@pytest.mark.parametrize(
    "view",
    [
        lambda logits, target: (logits[:, :-1], target[:, 1:]),
        lambda logits, target: (logits.transpose(0, 1), target.T),
        lambda logits, target: (logits[:1, :, ::2], target[:1] // 2),
        lambda logits, target: (logits.mT.contiguous().mT[1], target[1].int()),
        lambda logits, target: (logits[1, 2], target[1, 2]),
        lambda logits, target: (logits[:1, :1].expand(2, 2, -1), target[:, :2]),
        lambda logits, target: (logits.view(2, 2, 2, 2, -1).permute(3, 2, 1, 0, 4), target.view(2, 2, 2, 2)),
        lambda logits, target: (logits[:, :0], target[:, :0]),
    ],
)
def test_views(backend, view):
    assert_matches_float64(backend, *sample(2, 8, 6000, dtype=torch.bfloat16), view)


@pytest.mark.parametrize("far_dimension", [0, 1])
def test_offsets_past_32_bits(backend, far_dimension):
    # Only the pages that the view touches are ever mapped.
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=backend.device)
    logits = storage.as_strided((3, 3), (2**30, 1) if far_dimension == 0 else (1, 2**30))
    values, target = sample(3, 3, dtype=torch.float16)
    logits.copy_(values)
    assert_right(token_statistics(logits, backend.tensor(target)), expected_statistics(values, target))


@pytest.mark.parametrize(
    "backend", [pytest.param(each, marks=on_hardware) for each in ("cuda", "cuda-plain")], indirect=True
)
def test_more_than_2_to_the_31_logits(backend):
    rows, vocabulary = 2**14 + 2, 2**17
    if torch.cuda.mem_get_info()[0] < 3 * rows * vocabulary:
        pytest.skip("it needs 6 GiB on the GPU")
    logits = torch.zeros(rows, vocabulary, dtype=torch.bfloat16, device="cuda")
    values, labels = sample(2, vocabulary, dtype=torch.bfloat16)
    logits[-2:] = values.cuda()
    found = token_statistics(logits, labels.repeat(rows // 2).cuda())
    assert_right({name: each[-2:] for name, each in found._asdict().items()}, expected_statistics(values, labels))
    assert found.label_rank[:-2].tolist() == labels.repeat(rows // 2 - 1).tolist()


@pytest.mark.sweep
@pytest.mark.parametrize("has_cpu_path", [False, True])
def test_more_classes_than_float32_can_count(monkeypatch, has_cpu_path):
    monkeypatch.setattr(paths, "has_cpu_path", has_cpu_path)
    classes = chunked_logits.LARGEST_FLOAT32_COUNT + 2
    found = token_statistics(torch.zeros(1, classes, dtype=torch.bfloat16), torch.tensor([classes - 1]))
    assert (found.label_rank.item(), found.entropy.item()) == (classes - 1, pytest.approx(log(classes), abs=1e-5))


def test_a_label_out_of_range_is_never_a_number(backend):
    logits, target = backend.tensor(torch.zeros(3, 4)), backend.tensor([1, 4, -1])
    if backend.device == "cpu" and not backend.uses_kernels:
        with pytest.raises(ValueError, match="label 4"):
            token_statistics(logits, target)
    else:
        found = token_statistics(logits, target)._asdict()
        assert [found[name].isnan().tolist() for name in STATISTICS] == [[False, True, True]] * 4


def test_compiled_and_under_autocast(backend):
    torch._dynamo.reset()
    logits, target = sample(2, 4, 50)
    step = torch.compile(lambda a, b: token_statistics(a[:, :-1], b[:, 1:], 7), backend="aot_eager", fullgraph=True)
    with torch.autocast(backend.device, torch.bfloat16):
        found = step(backend.tensor(logits).requires_grad_(), backend.tensor(target))
    assert_right(found, expected_statistics(logits[:, :-1], target[:, 1:], 7))


def test_the_operator_keeps_its_promises_to_the_compiler():
    logits, target = sample(3, 2, 9)
    torch.library.opcheck(logits_dispatch._statistics_op, (logits.transpose(0, 1), target.T, -100, [True] * 4))


def test_other_devices_read_nothing():
    target = torch.empty(4, 9, dtype=torch.long, device="meta")
    assert {each.shape for each in token_statistics(torch.empty(4, 9, 500, device="meta"), target)} == {(4, 9)}


@pytest.mark.sweep
@pytest.mark.parametrize("has_cpu_path", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_stays_under_a_tenth_of_shifted_logits(monkeypatch, dtype, has_cpu_path):
    monkeypatch.setattr(paths, "has_cpu_path", has_cpu_path)
    logits, target = sample(2, 101, 10_000, dtype=dtype)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        token_statistics(logits[:, :-1], target[:, 1:])
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())
    assert 0 < allocated < logits.nbytes / 10


@pytest.mark.parametrize("has_cpu_path", [False, True])
def test_ranks_alone_take_no_exponential(monkeypatch, has_cpu_path):
    monkeypatch.setattr(paths, "has_cpu_path", has_cpu_path)
    for wanted, expected in [("label_rank", False), ("losses", True)]:
        with Operations() as operations:
            logits_dispatch.statistics(*sample(2, 50), -100, [wanted])
        assert any("exp" in name for name in operations.names) == expected
