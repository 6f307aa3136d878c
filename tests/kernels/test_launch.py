"""Building, caching and launching the kernels."""

import json
import warnings

import pytest
import torch

from benchmarks import stub_driver
from benchmarks.fused import PER_TOKEN
from ddp_metrics import LogitsPerplexity, MeanLoss
from ddp_metrics.kernels import paths
from tests.support.programs import python


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    pytest.importorskip("triton")
    return stub_driver.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def stub(environment):
    return json.loads(python("-m", "tests.kernels.on_the_stub", env=environment, deadline=400).stdout)


@pytest.mark.sweep
def test_every_kernel_compiles_for_every_card(environment):
    finished = python("-m", "tests.kernels.on_the_stub", "cards", env=environment, deadline=600)
    kernels = ["add_elements", "add_scalars", "merge_segments", "reduce_segments", "shift_window", "token_statistics"]
    expected = {card: [f"{name}_kernel" for name in kernels] for card in ("70", "80", "90", "120", "gfx942")}
    assert (json.loads(finished.stdout)["cards"], finished.stderr) == (expected, "")


def test_every_update_is_fused_and_no_shape_has_a_variant(stub):
    assert stub["fused_updates"].keys() == PER_TOKEN.keys()
    assert {name: found for name, found in stub["fused_updates"].items() if found not in ([2, 0], [3, 0])} == {}


def test_an_old_card_takes_plain_torch_quietly(stub):
    assert stub["an_old_card"] == [[2, 1], "plain torch", 0, 0]


def test_the_cached_launch_tells_the_driver_what_the_ordinary_one_does(stub):
    found = stub["cached_and_ordinary"]
    assert (found["cases"], found["different"], found["streams"]) == (294, 0, [0, 5, 9, 77])
    assert found["direct"] == found["cases"] * found["is_direct"]


def test_the_machine_code_for_sm_80_and_sm_90(stub):
    # The only atomic is the ticket, and 16-bit logits load 16 bytes at once although their rows are not aligned.
    assert stub["machine_code"] == [[sm, *each] for sm in (80, 90) for each in [(0, 0), (1, 0), *[(0, 4)] * 3]]


def test_the_logits_kernel_reads_once_and_does_only_what_is_asked(stub):
    # A thread takes 32 logits at a time, and rescales its 8 lanes.
    assert stub["work_in_the_loop"] == [[4, 40, 0], [4, 0, 32], [4, 40, 32]]


def test_a_varying_number_of_members_compiles_once(stub):
    assert stub["variants_for_two_to_eight_members"] == 1


def test_a_capture_needs_no_kernel_beyond_its_warm_up_and_retires_none(stub):
    assert stub["loaded_by_a_capture"] == [0, 7, "Triton kernels"]


def test_a_profiler_still_sees_each_launch(stub):
    if not stub["cached_and_ordinary"]["is_direct"]:
        pytest.skip("this Triton always takes the ordinary launch")
    seen, unseen = [["add_scalars_kernel"], 1], [[], 1]
    assert stub["hooks_of_profilers"] == [unseen, seen, seen, seen, unseen, unseen]


@pytest.mark.parametrize("failure", ["fault", "fault in an ordinary launch"])
def test_an_error_at_launch_names_the_way_round_it(stub, failure):
    error, *afterwards = stub["after_failures"][failure]
    assert "DDP_METRICS_PLAIN_TORCH=1" in error
    assert afterwards == [[], 1, 1]


@pytest.mark.parametrize("failure", ["allocation", "launch", "load"])
def test_running_out_of_memory_raises_and_retires_nothing(stub, failure):
    error, *afterwards = stub["after_failures"][failure]
    assert "out of memory" in error
    assert afterwards == [[], 1, 1]


def test_a_kernel_that_cannot_be_built_warns_once_and_plain_torch_takes_over(stub):
    error, (message,), launches, updates = stub["after_failures"]["build"]
    assert (error, launches, updates, stub["after_failures"]["path"]) == (None, 0, 2, "plain torch")
    assert "unknown error" in message


@pytest.fixture
def failed_builds(monkeypatch):
    """Kernels that have not been loaded yet, for CPU tensors, and that fail as they do with no C compiler."""
    attempts = []

    class Unbuildable:
        def scalar_shortcut(self, *_):
            return None

        def __getattr__(self, name):
            attempts.append(name)
            raise paths.BuildError from RuntimeError("Failed to find C compiler.")

    changes = {"has_cpu_path": False, "kernel_device_type": "cpu", "find_spec": lambda name: True}
    for name, value in {**changes, "import_module": lambda name: Unbuildable()}.items():
        monkeypatch.setattr(paths, name, value)
    monkeypatch.setattr(paths.LazyKernel, "_has_warned", False)
    for kernel in paths.MODULES:
        monkeypatch.setattr(kernel, "_is_tried", False)
        monkeypatch.setattr(kernel, "module", None)
    return attempts


def warnings_of_a_short_run():
    loss, perplexity = MeanLoss(), LogitsPerplexity()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for value in (1.0, 3.0):
            loss.update(torch.tensor(value))
            perplexity.update(torch.zeros(1, 4), torch.tensor([0]))
    assert (loss.compute(), perplexity.compute().item()) == (2, pytest.approx(4))
    return [str(each.message) for each in caught]


def test_each_kernel_is_tried_once_and_the_results_are_right_without(failed_builds):
    (message,) = warnings_of_a_short_run()
    assert "Failed to find C compiler" in message
    assert len(failed_builds) == 2


def test_the_environment_variable_forces_plain_torch(failed_builds, monkeypatch):
    monkeypatch.setenv("DDP_METRICS_PLAIN_TORCH", "1")
    assert warnings_of_a_short_run() == failed_builds == []


def test_a_missing_triton_is_no_cause_for_a_warning(failed_builds, monkeypatch):
    monkeypatch.setattr(paths, "find_spec", lambda name: None)
    assert warnings_of_a_short_run() == failed_builds == []
