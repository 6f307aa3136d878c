"""Builds every variant of the kernels for real GPUs, with none present. Prints a JSON line for each.

It is a program because Triton cannot compile in a process that has its interpreter on. The launchers run as they
are, and Triton's own binder types their arguments; only the driver is a stand-in, which names the target.
"""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget

from ddp_metrics.kernels import triton_accumulate, triton_logits
from ddp_metrics.kernels.table import Table


class Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class CompileOnly:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def build(*args, **kwargs):
            compiled = self.kernel.warmup(*args, grid=grid, **kwargs)
            ptx = compiled.asm["ptx"]
            facts = {"kernel": compiled.name, "sm": compiled.metadata.target.arch, "cubin": len(compiled.asm["cubin"])}
            print(json.dumps({**facts, "wide_loads": ptx.count("ld.global.v4"), "atomics": ptx.count("atom.global")}))

        return build


def main():
    triton_accumulate.accumulate_kernel = CompileOnly(triton_accumulate.accumulate_kernel)
    triton_logits.token_losses_kernel = CompileOnly(triton_logits.token_losses_kernel)
    tables = [Table(1).data for _ in range(3)]
    values = torch.zeros(8, 2048)
    target = torch.zeros(2, 4, dtype=torch.long)
    results = torch.empty(2, 3, dtype=torch.float64), torch.empty(2, 3, dtype=torch.bool)
    for capability in (80, 90):
        triton.runtime.driver.set_active(Driver(capability))
        triton_accumulate.accumulate(tables[:1], 1.5, 0.0, False)
        triton_accumulate.accumulate(tables, values[0, 0].half(), target[0, 0], False)
        triton_accumulate.accumulate(tables, values.double(), values > 0, True)
        triton_accumulate.accumulate(tables, values.bfloat16()[:, 1:99], values[:, :1], False)
        for dtype, vocabulary, ignore in [
            (torch.bfloat16, 32_000, -100),
            (torch.float16, 50_257, None),
            (torch.float32, 1, 0),
        ]:
            logits = torch.zeros(2, 4, vocabulary, dtype=dtype)
            triton_logits.write_token_losses(logits[:, :-1], target[:, 1:], ignore, *results)


if __name__ == "__main__":
    main()
