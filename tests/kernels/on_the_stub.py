"""What `test_launch.py` looks at, from Triton's real compiler and launcher on the stub driver. Prints it as JSON.

It is a program because Triton cannot compile in a process that has its interpreter on.
"""

import json
import re
import sys
import warnings
from functools import partial
from itertools import product

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.fused import PER_TOKEN, launches_and_operations, per_token_input
from benchmarks.stub_driver import StubDriver, loop_instructions
from ddp_metrics import (
    BitsPerByte,
    Maximum,
    MeanLoss,
    MetricCollection,
    Quantiles,
    StandardDeviation,
    StandardError,
    TokenAccuracy,
    TokenEntropy,
    WindowedMean,
)
from ddp_metrics.kernels import paths, triton_accumulate, triton_launch, triton_logits
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.kernels.logit_moments import STATISTICS, empty_columns, moments_for
from ddp_metrics.kernels.reference import Mode
from ddp_metrics.state.tally import Tally

OUT_OF_MEMORY = 2
TABLES = [Tally().data for _ in range(300)]


def launches():
    """Functions that launch a kernel, with all that Triton can specialise on varied. No two are alike."""
    floats, halves, flags = torch.zeros(9000), torch.zeros(9000, dtype=torch.bfloat16), torch.zeros(9000) > 0
    operands = [(1.0, 1.0), (0.0, 2.5), (floats[0], 1.0), (2.0, floats[0]), (halves[1], floats[4])]
    for values, start in product((floats, halves), (0, 1, 16)):
        operands += [(values[start], flags[start])]
        operands += [(values[start : start + size], flags[:size]) for size in (0, 1, 16, 17, 4096)]
        grid = values[start : start + 512].view(16, 32)
        operands += [(view, flags[: len(view), None]) for view in (grid, grid.T, grid[:, 1:], grid[::2, ::16])]
    cases = [(TABLES[:1], *pair, False, True) for pair in operands]
    cases += [(TABLES[:1], *operands[0], True, True), (TABLES[:9], *operands[0], False, False)]
    for tables in (TABLES[1:2], TABLES[:3], TABLES[:4], TABLES[:9], TABLES[1:17], TABLES):
        cases += [(tables, *operands[0], False, True)]
    cases += [(tables, *operands[-1], False, True) for tables in (TABLES[:3], TABLES)]
    for tables, value, weight, skip, is_eager in cases:
        yield partial(triton_accumulate.accumulate, tables, value, weight, Mode(skip), CPU, is_eager)

    for tables in (TABLES[:3], TABLES):
        yield partial(triton_accumulate.accumulate_each, tables, floats[1:], flags, False, Mode(False), CPU, True)
    collections = [MetricCollection({f"m{index}": MeanLoss() for index in range(size)}) for size in (3, 300)]
    for metric in (MeanLoss(), MeanLoss(nonfinite="skip"), Maximum(), *collections):
        for update in [(floats[0],), (floats[1], 3), (halves[1], 3), (floats[1], flags[1]), (floats[0], floats[1])]:
            yield partial(metric.update, *update)

    labels = torch.zeros(3, 17, dtype=torch.long)
    results = empty_columns(["losses", "mask"], labels)
    scored = []
    for values, start, vocabulary in product((floats, halves), (0, 1), (1, 16, 17)):
        logits = values[start : start + 51 * vocabulary].view(3, 17, vocabulary)
        scored += [(logits, labels, -100), (logits[:, :-1], labels[:, 1:], 1), (logits[:1, :1], labels[:1, :1], 2**40)]
    scored += [(logits[..., ::2], labels, 0), (logits, labels, None), (logits, labels.int(), 0)]
    scored += [(halves.view(1, 1, -1), labels[:1, :1], 0)]
    for arguments in scored:
        yield partial(triton_logits.write_columns, *arguments, None, results)
    for names in (["entropy", "mask"], ["label_rank", "mask"]):
        yield partial(triton_logits.write_columns, *scored[0], None, empty_columns(names, labels))
    yield partial(triton_logits.write_columns, *scored[0], labels.double(), empty_columns(["shift", "total"], labels))


def cached_and_ordinary(driver):
    """How many launches went directly and how many differed from Triton's own, on a device and on other streams."""
    found = {"cases": 0, "direct": 0, "different": 0, "streams": set()}
    every = list(launches())
    for driver.device, driver.stream, some in [(0, 0, every), (0, 77, every), (1, 5, every[:2]), (0, 9, every[:2])]:
        with pytest.MonkeyPatch.context() as patch:
            ordinary_runs = []
            run = triton.JITFunction.run
            patch.setattr(triton.JITFunction, "run", lambda *a, r=run, o=ordinary_runs, **k: o.append(1) or r(*a, **k))
            for launch in some:
                with driver.recording() as seen:
                    # The first may meet what another case left in the cache, and the second finds its own entry.
                    launch()
                    ordinary_runs.clear()
                    launch()
                    found["direct"] += not ordinary_runs
                    with driver.ordinary_launches():
                        launch()
                    assert ordinary_runs
                found["cases"] += 1
                found["different"] += seen != [seen[-1]] * 3
                found["streams"].add(seen[0].stream)
    return {**found, "streams": sorted(found["streams"]), "is_direct": triton_launch.IS_DIRECT}


def machine_code(driver):
    floats, labels = torch.zeros(2, 4, 50_257), torch.zeros(2, 4, dtype=torch.long)
    logits, target = floats[:, 1:], labels[:, 1:]
    built = []
    for driver.device in (1, 0):
        with driver.recording() as seen:
            triton_accumulate.accumulate(TABLES[:3], floats[0, 0, 0].half(), labels[0, 0], Mode(False), CPU, True)
            triton_accumulate.accumulate(TABLES, floats.double(), floats > 0, Mode(True, peaks=True), CPU, True)
            for dtype, ignore, label_logits, names in [
                (torch.bfloat16, -100, None, ["losses", "mask"]),
                (torch.float16, None, None, [*STATISTICS, "mask"]),
                (torch.bfloat16, -1, target.double(), moments_for(STATISTICS)),
            ]:
                triton_logits.write_columns(
                    logits.to(dtype), target, ignore, label_logits, empty_columns(names, target)
                )
        for kernel in (driver.loaded[each.function] for each in seen):
            ptx = kernel.asm["ptx"]
            built.append([kernel.metadata.target.arch, ptx.count("atom.global"), ptx.count("ld.global.v4")])
    return built


def work_in_the_loop(driver):
    """For each statistic alone and for all: the wide loads, the exponentials and the comparisons that count."""
    logits, labels, found = torch.zeros(1, 50_257, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.long), []
    for names in (["losses"], ["label_rank"], STATISTICS):
        with driver.recording() as seen:
            triton_logits.write_columns(logits, labels, -100, None, empty_columns([*names, "mask"], labels))
        loop = "\n".join(loop_instructions(driver.loaded[seen[0].function]))
        found.append([len(re.findall(kind, loop)) for kind in ("LDG", "MUFU.EX2", r"FSET\.")])
    return found


def cards(driver):
    """Which kernels compile for each card, with every feature that changes their code."""
    values, labels, found = torch.zeros(2, 40), torch.zeros(2, dtype=torch.long), {}

    def use_all():
        MetricCollection({name: Maximum() for name in "abc"}).update(values[0, 0])
        for metric in (MetricCollection({name: Maximum() for name in "abc"}), WindowedMean(2), Quantiles()):
            metric.update(values, values > 0)
        StandardError().update(values, values > 0)
        StandardDeviation(groups=2).update(values, values > 0, group=labels[:, None])
        BitsPerByte().update(values, num_bytes=values)
        MetricCollection([TokenAccuracy(), TokenEntropy()]).update(values.bfloat16(), labels)

    for target in [*(GPUTarget("cuda", sm, 32) for sm in (70, 80, 90, 120)), GPUTarget("hip", "gfx942", 64)]:
        binaries = {}

        def compile_only(launcher, device, variant, programs, warps, *arguments, binaries=binaries):
            built = launcher.kernel.warmup(*arguments, grid=(1,), num_warps=warps, enable_fp_fusion=launcher._fuse)
            assert built.metadata.target == triton.runtime.driver.active.get_current_target()
            binaries[built.name] = len(built.kernel)

        with driver.nothing_in_memory(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(triton.runtime.driver.active, "get_current_target", lambda target=target: target)
            patch.setattr(triton_launch.Launcher, "__call__", compile_only)
            use_all()
        found[target.arch] = sorted(name for name, size in binaries.items() if size)
    return found


def hooks_of_profilers(driver):
    """For a hook that is added, one that is assigned and None: what it saw, and the launches."""
    if not triton_launch.IS_DIRECT:
        return None
    metric, loss, seen, knobs = MeanLoss(), torch.ones(()), [], triton.knobs.runtime
    found = []

    def note(launch):
        seen.append(launch.get()["name"])

    def update():
        with driver.recording() as launches:
            metric.update(loss)
        found.append([seen.copy(), len(launches)])
        seen.clear()

    update()
    knobs.launch_enter_hook.add(note)
    update()
    knobs.launch_enter_hook.remove(note)
    for hook in (note, None):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(knobs, "launch_enter_hook", hook)
            update()
            # Also with the hook in place from the start.
            with driver.nothing_in_memory():
                metric.update(loss)
                seen.clear()
                update()
    return found


def fused_updates(driver):
    """For each metric that takes values: the launches and operations of an update, and the variants of other shapes."""
    found = {}
    for name, build in PER_TOKEN.items():
        build(*per_token_input(8, 2048))()
        update, before = build(*per_token_input(8, 2048)), len(driver.loaded)
        update()
        count = launches_and_operations(driver, update)
        for shape in [(1, 2), (16, 16), (3, 17), (2, 5000)]:
            build(*per_token_input(*shape))()
        found[name] = [count, len(driver.loaded) - before]
    return found


def an_old_card(driver):
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("always")
        for lazy in paths.MODULES:
            patch.setattr(lazy, "module", lazy.module)
        patch.setitem(driver.capabilities, 0, (6, 0))
        with driver.nothing_in_memory():
            before, metrics = len(driver.loaded), MetricCollection([MeanLoss(), StandardDeviation()])
            metrics.update(torch.tensor([1.0, 2.0, 3.0]))
            values = [each.item() for each in metrics.compute().values()]
            return values, paths.describe_path(CPU), len(driver.loaded) - before, len(caught)


def variants_for_two_to_eight_members(driver):
    before = len(driver.loaded)
    for number in range(2, 9):
        triton_accumulate.accumulate(TABLES[:number], torch.ones((), dtype=torch.uint8), 1.0, Mode(False), CPU, True)
    return len(driver.loaded) - before


def loaded_by_a_capture(driver):
    """The kernels that `update_each` loads during a capture after its warm-up, and an update that had no warm-up."""
    metrics = MetricCollection({name: MeanLoss() for name in "abc"})
    inputs = {name: (torch.ones((), dtype=torch.float16), index + 1) for index, name in enumerate(metrics)}
    metrics.update_each(inputs)
    before = len(driver.loaded)
    with pytest.MonkeyPatch.context() as patch:
        for module in ("dispatch", "triton_launch"):
            patch.setattr(f"ddp_metrics.kernels.{module}.is_capturing", lambda device: True)
        metrics.update_each(inputs)
        metrics.update(torch.full((), 7, dtype=torch.int32))
    # A kernel on the stub adds nothing, so this is the work of plain torch.
    return len(driver.loaded) - before, metrics["a"].compute().item(), paths.describe_path(CPU)


def after_failures(driver):
    """For each way to fail: the error, the warnings, and the launches of the next update."""
    outcomes = {}

    metrics = MetricCollection([MeanLoss()])

    def attempt(name, value):
        metrics.reset()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                metrics.update(value)
                error = None
            except RuntimeError as raised:
                error = str(raised)
            with driver.recording() as launches:
                metrics.update(value)
        messages = [str(each.message) for each in caught]
        outcomes[name] = error, messages, len(launches), metrics["MeanLoss"].update_count

    def no_memory(*_):
        patch.undo()
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", no_memory)
        attempt("allocation", torch.ones(10_000))
    driver.fail_next("launch", OUT_OF_MEMORY)
    attempt("launch", torch.ones(10_000))
    driver.fail_next("launch", 700)
    attempt("fault", torch.ones(10_000))
    with driver.ordinary_launches():
        driver.fail_next("launch", 700)
        attempt("fault in an ordinary launch", torch.ones(10_000))
    driver.fail_next("load", OUT_OF_MEMORY)
    attempt("load", torch.ones((), dtype=torch.int16))
    driver.fail_next("load", 222)
    attempt("build", torch.ones((), dtype=torch.int8))
    return {**outcomes, "path": paths.describe_path(CPU)}


if __name__ == "__main__":
    parts = (
        cached_and_ordinary,
        machine_code,
        work_in_the_loop,
        hooks_of_profilers,
        fused_updates,
        an_old_card,
        variants_for_two_to_eight_members,
        loaded_by_a_capture,
        after_failures,
    )
    stub = StubDriver()
    print(json.dumps({part.__name__: part(stub) for part in ([cards] if "cards" in sys.argv else parts)}))
