"""What the ranks exchange for logits that are sharded over the vocabulary, beside gathering the logits."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.logits import all_five
from benchmarks.measure import OURS, Setting, race, require_value
from benchmarks.results import Table, Target
from benchmarks.sync import group_label
from ddp_metrics import MetricCollection

SMALL = f"{OURS}, a tenth of the vocabulary"
GATHERED = f"{OURS}, after full_tensor()"


class Traffic(TorchDispatchMode):
    """Notes the bytes that this rank puts into each collective, which must be an all-gather."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            # A DTensor comes back here with its local tensors.
            return NotImplemented
        if operator is torch.ops.c10d.allgather_.default:
            self.sizes.append(args[1][0].nbytes)
        elif operator is torch.ops._c10d_functional.all_gather_into_tensor.default:
            self.sizes.append(args[0].nbytes)
        return operator(*args, **(kwargs or {}))


def traffic(work: Callable[[], object], group: dist.ProcessGroup) -> list[int]:
    before = group._get_sequence_number_for_group()
    with Traffic() as seen:
        work()
    if (issued := group._get_sequence_number_for_group() - before) != len(seen.sizes):
        raise RuntimeError(f"The group counted {issued} collectives, but only {len(seen.sizes)} were measured.")
    return seen.sizes


def run(setting: Setting) -> Iterator[Table]:
    mesh, tokens = init_device_mesh(setting.device.type, (dist.get_world_size(),)), setting.size(256, 4)
    generator, full = torch.Generator().manual_seed(0), setting.size(50_257, 503)
    work = {}
    for name, vocabulary in {OURS: full, SMALL: full // 10, GATHERED: full}.items():
        logits = torch.randn(tokens, vocabulary, generator=generator).to(setting.device)
        target = torch.randint(vocabulary, (tokens,), generator=generator).to(setting.device)
        sharded = distribute_tensor(logits, mesh, [Shard(1)], src_data_rank=None)
        metrics = all_five(sync_on_compute=False)
        update = partial(_after_gathering, metrics) if name == GATHERED else metrics.update
        work[name] = partial(update, sharded, target)
        work[name]()
        require_value(name, metrics.compute()["loss"], cross_entropy(logits.double(), target).item())

    sent = {name: traffic(update, mesh.get_group()) for name, update in work.items()}
    columns = {
        "collectives": {name: len(sizes) for name, sizes in sent.items()},
        "bytes sent a token": {name: sum(sizes) / tokens for name, sizes in sent.items()},
    }
    targets = [
        Target("collectives an update", len(sent[OURS]), "at most", 2),
        Target("bytes over those for a tenth of the vocabulary", sum(sent[OURS]) / sum(sent[SMALL]), "exactly", 1),
    ]
    timings = race(work, setting, rounds=11, calls=1, together=True)
    yield Table(f"Five token metrics, {tokens:,} x {full:,} sharded over {group_label()}", timings, columns, targets)


def _after_gathering(metrics: MetricCollection, logits: DTensor, target: Tensor) -> None:
    metrics.update(logits.full_tensor(), target)
