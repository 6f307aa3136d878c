"""What `gather_samples` costs against a gather at each batch."""

import os
from collections.abc import Iterator
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.measure import OURS, Setting, race, require_value
from benchmarks.results import Table, Target
from ddp_metrics import gather_samples
from ddp_metrics.sync.loopback import LOOPBACK

BATCH_SIZE, WIDTH = 32, 100
PEER = "Accelerate, at each batch"


def on_ranks(setting: Setting) -> Iterator[Table]:
    rows = setting.size(100_000, 128)
    few, many = f"{OURS}, {rows:,} rows", f"{OURS}, {10 * rows:,} rows"
    passes = {few: _one_pass(rows), many: _one_pass(10 * rows)}
    work = {name: lambda given=given: gather_samples(*given) for name, given in passes.items()}
    require_value(OURS, work[few]()[:, 0].diff().eq(1).sum(), rows - 1)
    if find_spec("accelerate") is not None:
        from accelerate import Accelerator

        # It finds the ranks in the environment, even where the process group exists.
        rank = str(dist.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR=LOOPBACK)
        accelerator = Accelerator(cpu=True)
        work[PEER] = lambda: torch.cat([accelerator.gather_for_metrics(batch) for batch in passes[few][0]])
        require_value(PEER, len(work[PEER]()), rows)
    timings = race(work, setting, rounds=7, calls=1, together=True)
    collectives = {name: _collectives(work[name]) for name in passes}
    memory = _peak_bytes(work[few]) / (rows * WIDTH * 4)
    targets = [
        Target("time of ten times the rows", timings[many].median / timings[few].median, "at most", 12),
        Target("collectives of ten times the rows", collectives[many] / collectives[few], "exactly", 1),
        Target("peak memory over the result's", memory, "at most", 3),
    ]
    if PEER in timings:
        targets.append(Target("speed-up over Accelerate", timings[PEER].median / timings[few].median, "at least", 5))
    yield Table(
        f"gather_samples of rows of {WIDTH} floats on 2 gloo ranks", timings, {"collectives": collectives}, targets
    )


def _one_pass(rows: int) -> tuple[list[torch.Tensor], DataLoader]:
    sampler = DistributedSampler(range(rows), shuffle=False)
    own = torch.tensor(list(sampler), dtype=torch.float32)[:, None].repeat(1, WIDTH)
    return list(own.split(BATCH_SIZE)), DataLoader(range(rows), BATCH_SIZE, sampler=sampler)


def _collectives(work) -> int:
    before = dist.group.WORLD._get_sequence_number_for_group()
    work()
    return dist.group.WORLD._get_sequence_number_for_group() - before


def _peak_bytes(work) -> int:
    """Of all tensors that it makes, the result among them."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for change in sorted(changes, key=lambda event: event.start_ns()):
        held += change.nbytes()
        peak = max(peak, held)
    return peak
