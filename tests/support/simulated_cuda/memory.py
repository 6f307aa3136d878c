"""The two faces of one block of host memory: a CUDA tensor, and its alias on the CPU."""

import torch
from torch import Tensor

from tests.support.simulated_cuda.runtime import library

CPU = torch.device("cpu")


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for each in value for tensor in tensors_in(each)] if isinstance(value, (list, tuple)) else []


def map_tensors(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        mapped = [map_tensors(function, each) for each in value]
        return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)
    return value


def on_host(tensor):
    """A CPU tensor on the same memory."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), CPU, owner.nbytes())
    storage.owner = owner
    # gloo writes from its own thread, where an inference tensor cannot be changed.
    with torch._C._InferenceMode(False), torch._C._DisableTorchDispatch():
        alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
        torch._C._set_neg(alias, tensor.is_neg())
        return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def to_device(fresh, index, *, with_contents=True):
    """Turn a CPU tensor that nobody else holds into a CUDA tensor."""
    if not library().move_to_device(fresh._cdata, index, with_contents):
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return fresh
