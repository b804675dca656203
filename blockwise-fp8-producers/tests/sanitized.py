"""The calls that compute-sanitizer watches: each kernel, at shapes that leave threads idle."""

import sys

import torch
from loading import load_kernel
from support import DTYPES, LAYOUTS, NORMS, OPS, make_tensors, producer

SHAPES = [(1, 128), (3, 384), (5, 1152), (2, 12416), (70, 20608), (2, 65408)]

if __name__ == "__main__":
    kernel, calls = load_kernel(), 0
    for op in OPS:
        large = [(15_001, 1152)] if op in NORMS and sys.argv[1] == "memcheck" else []
        for shape in SHAPES + large:
            for dtype, vector_dtype in zip(DTYPES, (None, torch.float32)[:: 1 if calls % 4 else -1], strict=True):
                tensors = make_tensors(op, shape, "cpu", dtype, vector_dtype)
                tensors[0][-1] += 9
                results = producer(kernel, op)(*(x.cuda() for x in tensors), scale_layout=LAYOUTS[calls % 3])
                for result in results:
                    result.untyped_storage().cpu()  # padding included, so initcheck sees any byte that was not written
                calls += 1
    print(f"{calls} calls")
