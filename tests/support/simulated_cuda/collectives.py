"""Collectives on CUDA tensors, and a stand-in for NCCL. gloo does the work of both."""

import warnings
from datetime import timedelta
from functools import partial, wraps
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.support.simulated_cuda import timeline
from tests.support.simulated_cuda.memory import CPU, map_tensors, on_host, tensors_in
from tests.support.simulated_cuda.operators import hidden_from_dynamo, operator_named, with_kernel

LIBRARY = torch.library.Library("c10d", "IMPL")
METHODS = ("allreduce", "allgather", "_allgather_base", "broadcast", "reduce", "_reduce_scatter_base")

_streams = WeakKeyDictionary()
_ends = WeakKeyDictionary()
_connections = {}


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        pass

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=options._timeout)
        _connections[self] = dist.PrefixStore("communicators", store), []


def _connect(backend, index):
    """As in NCCL, the first collective on a device blocks until all ranks come, and no two may share a GPU."""
    store, devices = _connections[backend]
    if index not in devices:
        store.set(f"{len(devices)}/{backend.rank()}", str(index))
        chosen = [store.get(f"{len(devices)}/{rank}") for rank in range(backend.size())]
        devices.append(index)
        if len(set(chosen)) < len(chosen):
            raise dist.DistBackendError("NCCL error: Duplicate GPU detected")


@hidden_from_dynamo
def _kernel(qualified, /, *args):
    operator, tensors = operator_named(qualified), tensors_in(args)
    if len(devices := {each.device for each in tensors}) > 1:
        raise ValueError(f"The tensors of {qualified} must be on one device, but are on {devices}.")
    position = [each.name for each in operator._schema.arguments].index("process_group")
    group, device = dist.ProcessGroup.unbox(args[position]), tensors[0].device
    backend = group._get_backend(device)
    if isinstance(backend, ProcessGroupNCCL):
        _connect(backend, device.index)
    timeline.launch(qualified, timeline.current_stream(device), tensors, tensors_in(args[0]))
    on_cpu = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    on_cpu._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, backend)
    aliases = list(map_tensors(on_host, args))
    aliases[position] = on_cpu.boxed()
    result = operator(*aliases)
    return (args[0], result[1]) if isinstance(result, tuple) else result


def _on_own_stream(method):
    """An asynchronous collective runs on the group's stream, so its result is safe only after `wait()`."""

    @wraps(method)
    def start(group, *args, **kwargs):
        tensors = tensors_in(args)
        if not (tensors and tensors[0].is_cuda and getattr(args[-1], "asyncOp", True)):
            return method(group, *args, **kwargs)
        device, streams = tensors[0].device, _streams.setdefault(group, {})
        stream = streams[device] = streams.get(device) or timeline.Stream(device)
        stream.wait_stream(timeline.current_stream(device))
        with timeline.stream(stream):
            work = method(group, *args, **kwargs)
        _ends[work] = device, stream.record_event()
        return work

    return start


def install():
    for qualified in with_kernel("c10d::", "CUDA"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            LIBRARY.impl(qualified, partial(_kernel, qualified), "CUDA")
    for name in METHODS:
        setattr(dist.ProcessGroup, name, _on_own_stream(getattr(dist.ProcessGroup, name)))
    wait_on_host, is_completed_on_host = dist.Work.wait, dist.Work.is_completed

    def wait(work, *args, **kwargs):
        if work in _ends:
            device, end = _ends[work]
            timeline.current_stream(device).wait_event(end)
        return wait_on_host(work, *args, **kwargs)

    dist.Work.wait = wait
    dist.Work.is_completed = lambda work: is_completed_on_host(work) and (work not in _ends or _ends[work][1].query())
    dist.ProcessGroupNCCL = distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    # DDP's statistics need CUDA's timer.
    dist.Logger.set_runtime_stats_and_log = lambda logger: None
    torch.cuda.nccl.version = lambda: (0, 0, 0)
