"""The calls that compute-sanitizer watches: each kernel, at shapes that leave threads idle."""

import sys
from functools import partial
from itertools import product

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
    for (rows, width), layout in product(SHAPES, LAYOUTS):
        # Views with two strides, an in-place residual, and then buffers with no room to spare.
        residual, x = (torch.randn(3, rows + 1, width).bfloat16().cuda()[:, 1:] for _ in range(2))
        run = partial(
            producer(kernel, "residual_add_rms_norm"), residual, x, None, residual_out=residual, scale_layout=layout
        )
        _, codes, scales = run()
        run(output=torch.empty_like(codes), scale=scales.new_empty_strided(scales.shape, scales.stride()))
        calls += 2
    print(f"{calls} calls")
