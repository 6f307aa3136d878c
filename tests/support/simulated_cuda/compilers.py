"""Triton's interpreter stands in for its compiler, and AOT Autograd's eager backend for Inductor."""

import torch

from tests.support.interpreter import set_up_once_a_launch
from tests.support.simulated_cuda import operators, timeline
from tests.support.simulated_cuda.memory import tensors_in


def patch_interpreter(interpreter):
    set_up_once_a_launch(interpreter)
    interpret = interpreter.GridExecutor.__call__

    @operators.hidden_from_dynamo
    def launch(executor, *args, **kwargs):
        def work(args, kwargs):
            if timeline.state.capture is not None:
                return  # It could not be undone, for a kernel may write to any address.
            # The interpreter copies tensors about, which no observer of a real launch would see.
            with torch._C._DisableTorchDispatch(), torch.inference_mode():
                interpret(executor, *args, **kwargs)

        tensors, index = tensors_in([args, kwargs]), timeline.index_of()
        if not any(each.is_cuda for each in tensors):
            return interpret(executor, *args, **kwargs)
        for tensor in tensors:
            if tensor.numel() and tensor.device != torch.device("cuda", index) and not tensor.is_pinned():
                raise ValueError(f"Pointer argument on {tensor.device} cannot be accessed from Triton on cuda:{index}")
        operators.run(f"triton::{executor.fn.__name__}", index, work, (args, kwargs), tensors)

    interpreter.GridExecutor.__call__ = launch


def patch_inductor(inductor):
    compile_fx = inductor.compile_fx

    def compile_graph(graph, inputs, *args, **options):
        values = tensors_in([inputs, [node.meta.get("example_value") for node in graph.graph.nodes]])
        if any(each.is_cuda for each in values):
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return compile_fx(graph, inputs, *args, **options)

    inductor.compile_fx = compile_graph
