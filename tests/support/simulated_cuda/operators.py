"""A CUDA kernel for each of torch's operators: its CPU kernel on aliases, under CUDA's rules."""

from functools import cache, partial

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo import eval_frame

from tests.support.simulated_cuda import timeline
from tests.support.simulated_cuda.memory import CPU, map_tensors, on_host, tensors_in, to_device

LIBRARY = torch.library.Library("aten", "IMPL")
ONLY_METADATA = {"set_", "resize_", "is_set_to"}
UNWRITTEN = {"empty", "empty_strided"}
INDEXING = {"index", "_index_put_impl_"}


def hidden_from_dynamo(function):
    """Stands for C++ code, which the compiler would not see either."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


@cache
def operator_named(qualified):
    namespace, _, full_name = qualified.partition("::")
    name, _, overload = full_name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


@cache
def generator(index):
    return torch.Generator().manual_seed(1 + index)


def run(name, index, work, arguments, written):
    """Queue ``work(*arguments)`` on the current stream. Unless it has `written`, its results go to the device."""
    stream, graph = timeline.current_stream(index), timeline.state.capture
    timeline.launch(name, stream, tensors_in(arguments), written)
    created = [] if graph is None else graph.add(work, arguments, written)
    result = work(*map_tensors(on_host, arguments))
    if not written:
        created += [to_device(each, index) for each in tensors_in(result)]
        timeline.mark_written(name, stream, created)
    return result


def _copy(target, source, non_blocking=False):
    device = target.device if target.is_cuda else source.device
    stream = timeline.current_stream(device)
    if not (target.numel() and isinstance(source, torch.Tensor)):
        return target.fill_(source) if target.numel() else target
    host = next((each for each in (target, source) if each.is_cpu), None)
    if host is not None and timeline.state.capture is not None and not host.is_pinned():
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture unless it is pinned.")
    if host is None and source.device != device:
        stream.wait_stream(timeline.current_stream(source.device))
    run("copy_", device.index, torch.Tensor.copy_, (target, source), [target])
    if host is not None and not non_blocking:
        timeline.host_sync("copy_", stream)
    return target


def _device_of(name, tensors, written, asked):
    """One GPU for all. A CPU tensor may join as a scalar that is only read, or as an index."""
    devices = {each.device for each in written}
    devices |= {each.device for each in tensors[:1] if name in INDEXING}
    devices |= {each.device for each in tensors if each.is_cuda or (each.ndim and not _is_index(name, each))}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {found}!")
    return timeline.index_of(devices.pop() if devices else asked)


def _is_index(name, tensor):
    return name in INDEXING and not tensor.is_floating_point()


def _makes_host_wait(operator, name, args):
    if name not in INDEXING:
        return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
    indices, values = tensors_in(args[1]), args[2] if name != "index" else None
    is_scalar_from_host = values is not None and (not isinstance(values, torch.Tensor) or values.is_cpu)
    if is_scalar_from_host and [(each.dtype, each.is_cuda) for each in indices] == [(torch.bool, True)]:
        return False
    return is_scalar_from_host or any(each.is_cpu or each.dtype is torch.bool for each in indices)


def _on_cpu(operator, index, args, kwargs):
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return operator(*args, **kwargs)
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator(index).get_state())
        result = operator(*args, **kwargs)
        generator(index).set_state(torch.get_rng_state())
    return result


@hidden_from_dynamo
def _kernel(qualified, /, *args, **kwargs):
    operator = operator_named(qualified)
    name, schema = operator.overloadpacket.__name__, operator._schema
    if operator.is_view or name in ONLY_METADATA:
        return operator.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
    if name == "copy_":
        return _copy(*args, **kwargs)
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    written = tensors_in([given.get(each.name) for each in schema.arguments if each.is_write])
    index = _device_of(name, tensors_in(given), written, kwargs.get("device"))
    if kwargs.get("device") is not None:
        kwargs["device"] = CPU
    if name in UNWRITTEN:
        return to_device(operator(*args, **kwargs), index, with_contents=False)
    if any(not each.numel() for each in written):
        # An alias cannot grow, so a trial tells what size an empty output needs.
        trial = operator(*map_tensors(_host_copy, args), **map_tensors(_host_copy, kwargs))
        for output, result in zip(written, tensors_in(trial), strict=False):
            output.resize_(result.shape)
    result = run(name, index, partial(_on_cpu, operator, index), (args, kwargs), written)
    if _makes_host_wait(operator, name, args):
        timeline.host_sync(name, timeline.current_stream(index))
    if written and schema.returns:
        return written[0] if len(schema.returns) == 1 else (*written, *result[len(written) :])
    return result


def _host_copy(tensor):
    return on_host(tensor).clone()


def with_kernel(namespace, key):
    return [each for each in torch._C._dispatch_get_registrations_for_dispatch_key(key) if each.startswith(namespace)]


def install():
    for qualified in {*with_kernel("aten::", "CPU"), "aten::copy_"}:
        LIBRARY.impl(qualified, partial(_kernel, qualified), "CUDA")
    LIBRARY.impl("record_stream", lambda tensor, stream: None, "CUDA")
