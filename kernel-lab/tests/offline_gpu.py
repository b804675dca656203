"""Compiles the Triton ops for real GPUs, with none present, and prints each kernel's name, target and machine code.

`test_machine_code.py` starts this in a process of its own, where Triton's interpreter is off.
"""

import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from support import DTYPES, OPS, inputs_for, version
from triton.backends.compiler import GPUTarget

SHAPES = {
    "row_softmax": [(16, 128), (16, 4096), (16, 32768), (3, 50_257)],
    "vector_add": [(3, 5)],
    "transpose": [(64, 64)],
}


def compile_all(folder, capability):
    def compile_only(kernel, grid):
        def record(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            (folder / f"{capability}-{kernel.__name__}-{compiled.hash}.cubin").write_bytes(compiled.asm["cubin"])

        return record

    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda _: 0
        )
    )
    triton.JITFunction.__getitem__ = compile_only
    ops = version("triton-cuda", None)
    for op, dtype in product(OPS, DTYPES if capability == 90 else [torch.bfloat16]):
        sys.modules[f"kernels.triton.{op}"].readable = lambda name, tensor: tensor
        for shape in SHAPES[op]:
            getattr(ops, op)(*inputs_for(op, shape, "cpu", dtype))


if __name__ == "__main__":
    for capability in (80, 90, 100, 120):
        compile_all(Path(sys.argv[1]), capability)
