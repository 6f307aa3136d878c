"""CUDA graphs. A capture leaves memory as it was, and a replay repeats its work on the same memory."""

from contextlib import contextmanager

import torch

from tests.support.simulated_cuda import timeline
from tests.support.simulated_cuda.memory import map_tensors, on_host, tensors_in


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(on_host(tensor).untyped_storage())


class CUDAGraph:
    def __init__(self):
        self._steps, self._backups, self._touched, self._written = [], [], [], []

    def add(self, work, arguments, written):
        """Take in ``work(*arguments)`` before it runs. Returns a list, for the tensors that it then creates."""
        # A CPU scalar travels in the launch itself, so a replay sees the value that it had at the capture.
        # Of any other tensor a graph keeps the address, wherever the tensor points later.
        frozen = map_tensors(lambda one: on_host(one) if one.is_cuda or one.is_pinned() else one.clone(), arguments)
        self._backups += [(memory := _bytes_of(each), memory.clone()) for each in written]
        self._steps.append((work, frozen, created := []))
        self._touched += tensors_in(arguments)
        self._written += written
        return created

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if timeline.current_stream() == timeline.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        timeline.state.capture = self

    def capture_end(self):
        timeline.state.capture = None
        for *_, created in self._steps:
            self._written += created
            for tensor in created:
                _bytes_of(tensor).fill_(0xFF)
        while self._backups:
            memory, backup = self._backups.pop()
            memory.copy_(backup)
        for tensor in self._written:
            tensor.untyped_storage().last_write = None

    def replay(self):
        timeline.launch("graph", timeline.current_stream(), self._touched, self._written)
        with torch.inference_mode():
            for work, arguments, created in self._steps:
                results = tensors_in(work(*map_tensors(on_host, arguments)))
                for tensor, result in zip(created, results, strict=False):
                    on_host(tensor).copy_(result)


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    timeline.synchronize()
    with timeline.stream(stream or timeline.Stream()):
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()
