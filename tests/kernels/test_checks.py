"""A kernel that is wrong is found out before it touches a user's numbers, and one that is right never is."""

import importlib.util
import random
import warnings
from contextlib import nullcontext
from functools import partial
from itertools import product
from math import nan
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import ddp_metrics as dm
from ddp_metrics.kernels import paths
from ddp_metrics.kernels.trial import Trial
from tests.support.specimens import SPECIMENS, floats, kept, mean

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True),
    pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning"),
]


@pytest.fixture
def launchers(backend):
    """The launchers by their kernel's name, as in a process that has run none of them."""
    from ddp_metrics.kernels.triton_launch import Launcher

    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paths.LazyKernel, "_has_warned", False)
        for lazy in paths.MODULES:
            # Setting it to itself brings it back after it has been retired.
            patch.setattr(lazy, "module", lazy.on(torch.device(backend.device)))
            for launcher in (each for each in vars(lazy.module).values() if isinstance(each, Launcher)):
                for name, blank in {"passed": set(), "_built": {}, "kernel": launcher.kernel}.items():
                    patch.setattr(launcher, name, blank)
                found[launcher.kernel.fn.__name__] = launcher
        yield found


def with_a_fault(kernel, right, wrong, folder):
    """The kernel, built from its source with one change."""
    source = Path(kernel.fn.__code__.co_filename).read_text()
    assert right in source
    (path := folder / "faulty.py").write_text(source.replace(right, wrong, 1))
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location(kernel.fn.__module__, path))
    spec.loader.exec_module(module)
    return getattr(module, kernel.fn.__name__)


def of_specimen(kind):
    def run(device):
        specimen = SPECIMENS[kind]
        metric = specimen.build()
        for seed in (1, 2, 3):
            args, kwargs = specimen.inputs(seed, device)
            # The kernel for logits takes no float64.
            metric.update(*(each.float() if getattr(each, "ndim", 0) == 3 else each for each in args), **kwargs)
        return floats(metric.compute()), specimen.expected([[1, 2, 3]])

    return run


def of_scalars(device):
    metric = dm.MeanLoss()
    for loss in kept([1, 2]):
        metric.update(torch.tensor(loss, dtype=torch.float64, device=device), 2)
    return metric.compute().item(), mean(kept([1, 2]))


# The kernel, an expression in its source that is to be scaled, and a metric that depends on it.
FAULTS = {
    "a scalar's sum": ("add_scalars_kernel", "old_total + total", of_scalars),
    "a sum": ("add_elements_kernel", "tl.sum(totals)", of_specimen("MeanLoss")),
    "a count": ("add_elements_kernel", "tl.sum(counts)", of_specimen("Perplexity")),
    "the programs' sums": ("add_elements_kernel", "_partial_sums(mine, programs, 0.0, PROGRAMS)", of_specimen("Total")),
    "a decay": ("add_elements_kernel", "tl.load(row + _FADE, mask=used)", of_specimen("MovingAverage")),
    "a peak": ("add_elements_kernel", "tl.max(highs)", of_specimen("Maximum")),
    "the bytes": ("add_elements_kernel", "tl.sum(sizes)", of_specimen("BitsPerByte")),
    "a histogram": (
        "add_elements_kernel",
        "tl.load(table + _HISTOGRAM + bucket, mask=inside)",
        of_specimen("Quantiles"),
    ),
    "the hits": ("add_elements_kernel", "tl.where(value < third, 1.0, 0.0)", of_specimen("TokenAccuracy")),
    "a key's count": ("add_elements_kernel", "old_count + count", of_specimen("KeyedMean")),
    "a window": (
        "shift_window_kernel",
        "tl.load(window + target - 3, mask=target >= _ROW)",
        of_specimen("WindowedMean"),
    ),
    "the squares": ("reduce_segments_kernel", "tl.sum(squares, 1)", of_specimen("StandardDeviation")),
    "a row's count": ("reduce_segments_kernel", "count * count", of_specimen("StandardError")),
    "a group's sum": ("reduce_segments_kernel", "tl.sum(totals, 1)", of_specimen("GroupedMean")),
    "merged squares": ("merge_segments_kernel", "tl.sum(new[1])", of_specimen("StandardDeviation")),
    "merged rows": ("merge_segments_kernel", "tl.sum(new[2])", of_specimen("ConfidenceInterval")),
    "a group's count": (
        "merge_segments_kernel",
        "tl.sum(_field(parts, stride, chosen, 1))",
        of_specimen("GroupedMean"),
    ),
    "a loss": ("token_statistics_kernel", "tl.log(total)", of_specimen("TokenLoss")),
    "an entropy": ("token_statistics_kernel", "weighted / total", of_specimen("TokenEntropy")),
    "a label's rank": ("token_statistics_kernel", "tl.sum(counts.to(tl.int32))", of_specimen("TokenAccuracy")),
}


@pytest.mark.quick_in_the_interpreter
@pytest.mark.parametrize("factor", [pytest.param(0.5, marks=pytest.mark.sweep), 1.001])
@pytest.mark.parametrize(
    "fault", [pytest.param(fault, marks=[pytest.mark.sweep] * bool(index % 5)) for index, fault in enumerate(FAULTS)]
)
def test_a_wrong_kernel_gives_one_warning_and_no_wrong_number(launchers, backend, tmp_path, fault, factor):
    name, expression, run = FAULTS[fault]
    launcher = launchers[name]
    launcher.kernel = with_a_fault(launcher.kernel, expression, f"(({expression}) * {factor})", tmp_path)
    with pytest.warns(RuntimeWarning) as caught:
        found, expected = run(backend.device)
    assert found == pytest.approx(expected, rel=1e-6)
    (message,) = [str(each.message) for each in caught if "invalid value" not in str(each.message)]
    assert "uses plain torch" in message
    assert "WrongResultError" in message


def updated(build, *args, **kwargs):
    def update(tensor):
        inputs = [tensor(each) if isinstance(each, list) else each for each in args]
        metric = build().to(tensor(0).device)
        metric.update(*inputs, **{name: tensor(each) for name, each in kwargs.items()})
        return metric.compute()

    return update


# Faults that only one branch has, each with an update that takes that branch and its right value.
BRANCHES = {
    "short segments": (
        *("reduce_segments_kernel", "FIELDS, HEIGHT, WIDTH)", "FIELDS - 3, HEIGHT, WIDTH)"),
        *(updated(dm.StandardDeviation, [1.0, 2.0, 3.0]), 1),
    ),
    "skipping in long rows": (
        *("reduce_segments_kernel", "SKIP, FIELDS, 1, LANES)", "False, FIELDS, 1, LANES)"),
        *(updated(partial(dm.GroupedMean, 1, nonfinite="skip"), [[nan] + [2.0] * 99], group=[[0]]), [2]),
    ),
    "a Python weight": (
        *("add_scalars_kernel", "read(weights, weight_bits, lane * weight_step, used)"),
        *("tl.minimum(read(weights, weight_bits, lane * weight_step, used), 1.0)", updated(dm.Total, 2.0, 100), 200),
    ),
    "float32": (
        *("add_scalars_kernel", "old_count + count", "(old_count + count).to(tl.float32)"),
        *(updated(dm.MeanLoss, 2.0, 2**24 + 1), 2),
    ),
    "the programs' NaNs": (
        *("add_elements_kernel", "tl.store(mine + 3 * field + program, nans)"),
        *("tl.store(mine + 3 * field + program, nans * 0)", updated(dm.Maximum, [nan] + [1.0] * 5000), nan),
    ),
    "a negative id": (
        *("reduce_segments_kernel", "tl.where((group < 0) | (group >= groups), groups, group)"),
        *(
            "tl.where(group >= groups, groups, tl.abs(group))",
            updated(partial(dm.GroupedMean, 2), [1.0], group=[-1]),
            [nan, nan],
        ),
    ),
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_the_check_reaches_each_branch(launchers, backend, tmp_path, branch):
    name, right, wrong, update, expected = BRANCHES[branch]
    launchers[name].kernel = with_a_fault(launchers[name].kernel, right, wrong, tmp_path)
    with pytest.warns(RuntimeWarning, match="plain torch.*WrongResultError"):
        assert floats(update(backend.tensor)) == pytest.approx(expected, nan_ok=True)


def test_running_out_of_memory_in_a_check_leaves_a_window_as_it_was(launchers, backend, monkeypatch):
    metric = dm.WindowedMean(2).to(backend.device)
    for value in (1.0, 10.0):
        metric.update(backend.tensor(value))
    monkeypatch.setattr(Trial, "wait", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")))
    with pytest.raises(torch.OutOfMemoryError):
        metric.update(backend.tensor([5.0, 5.0]))
    assert metric.totals() == (11, 2, 0)


def test_a_kernel_that_fails_as_it_runs_is_retired(launchers, backend, tmp_path):
    launcher = launchers["add_scalars_kernel"]
    launcher.kernel = with_a_fault(launcher.kernel, "old_total + total", "old_total + undefined", tmp_path)
    with pytest.warns(RuntimeWarning, match="(?s)plain torch.*undefined"):
        found, expected = of_scalars(backend.device)
    assert found == pytest.approx(expected)


def test_a_variant_is_checked_once_whatever_the_shapes(launchers, backend, monkeypatch):
    trials, wait = [], Trial.wait
    monkeypatch.setattr(Trial, "wait", lambda trial: trials.append(trial) or wait(trial))
    metrics = [dm.MeanLoss(), dm.MeanLoss(), dm.StandardError()]
    for metric, shape in product(metrics, [(2, 3), (1, 5000), (7,)]):
        metric.update(backend.tensor(torch.ones(shape)))
    assert len(trials) == 2


def generators():
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
    of_torch = [state.tolist() for state in (torch.get_rng_state(), *on_gpus)]
    return of_torch, random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]


SETTINGS = {
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "inference": lambda device: torch.inference_mode(),
    "a default device": lambda device: torch.device("meta"),
    "compiled": lambda device: nullcontext(),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_first_update_may_come_anywhere_and_draws_no_random_number(launchers, backend, setting):
    metrics = [each.to(backend.device) for each in (dm.MeanLoss(), dm.StandardDeviation(), dm.TokenLoss())]
    values, logits, labels = backend.tensor([1.0, 2.0, 3.0]), backend.tensor([[0.0, 0.0]]), backend.tensor([1])

    def step():
        for metric, arguments in zip(metrics, [(values,), (values,), (logits, labels)], strict=True):
            metric.update(*arguments)

    torch._dynamo.reset()
    before = generators()
    with SETTINGS[setting](backend.device), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*plain torch")
        (torch.compile(step, backend="aot_eager", fullgraph=True) if setting == "compiled" else step)()
    assert generators() == before
    assert [metric.compute().item() for metric in metrics] == pytest.approx([2, 1, np.log(2)])
    assert all(launchers[name].passed for name in ("add_elements_kernel", "merge_segments_kernel"))


FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, float]


def operand(backend, dtype, shape):
    return 1.0 if dtype is float else backend.tensor(torch.ones(shape), dtype)


def update_with_all_types(backend, step, **options):
    """Every dtype comes once as the value, the weight, the bytes and the ids. Returns the count of each metric."""
    counts = []
    for index, dtype in enumerate(DTYPES):
        weight_dtype, ids = DTYPES[(index + step) % len(DTYPES)], operand(backend, INTEGERS[index % 5], (3,))
        value, weight = operand(backend, dtype, (3,)), operand(backend, weight_dtype, (3,))
        if weight_dtype is float:
            weight = None
        elements = 1 if dtype is weight_dtype is float else 3
        ids = 1 if elements == 1 else ids
        for metric, keywords in [
            (dm.Maximum(**options), {}),
            (dm.Quantiles(**options), {}),
            (dm.BitsPerByte(**options), {"num_bytes": operand(backend, DTYPES[index - 3], ())}),
            (dm.StandardDeviation(**options), {}),
            (dm.StandardError(**options), {}),
            (dm.GroupedMean(2, **options), {"group": ids}),
            (dm.StandardDeviation(groups=2, **options), {"group": ids}),
        ]:
            metric.to(backend.device).update(value, weight, **keywords)
            counts.append(metric.totals().count.sum().item() / elements)
        (scalars := dm.Minimum(**options).to(backend.device)).update(
            operand(backend, dtype, ()), operand(backend, weight_dtype, ())
        )
        counts.append(scalars.totals().count.item())
    return counts


# The `backend` fixture fails these if a kernel has been retired.
@pytest.mark.sweep
@pytest.mark.parametrize(("step", "nonfinite"), [(0, "skip"), (3, "propagate"), (7, "skip")])
def test_a_sound_kernel_passes_for_every_dtype(backend, step, nonfinite):
    assert set(update_with_all_types(backend, step, nonfinite=nonfinite)) == {1}


@pytest.mark.sweep
@pytest.mark.parametrize("vocabulary", [2, 200, 1000, 3000, 5000])
def test_the_sound_kernel_for_logits_passes_for_every_dtype_and_size(backend, vocabulary):
    for index, label_dtype in enumerate(INTEGERS):
        logits = backend.tensor(torch.zeros(2, vocabulary, 1 + index % 2), FLOATS[1 + index % 3])[..., 0]
        labels = backend.tensor([0, 1], label_dtype)
        found = dm.token_statistics(logits, labels, ignore_index=[-100, None][index // 3])
        assert found.losses.tolist() == pytest.approx([np.log(vocabulary)] * 2)


def test_the_check_runs_under_the_sync_debug_mode_and_leaves_it_on(launchers, backend):
    if backend.device != "cuda":
        pytest.skip("only CUDA has that mode")
    metric, loss = dm.MeanLoss().cuda(), backend.tensor(2.0)
    with backend.no_sync():
        metric.update(loss)
        assert torch.cuda.get_sync_debug_mode() == 2
    assert metric.compute() == 2
