"""The calls that compute-sanitizer watches: each kernel, at shapes that leave threads idle."""

import sys
from functools import partial
from itertools import product

import torch
from linear_support import on, random_rows, random_weight
from loading import load_kernel
from support import ADAPTIVE, COUNTED, DTYPES, LAYOUTS, NORMS, OPS, make_tensors, producer

SHAPES = [(1, 128), (3, 384), (5, 1152), (2, 12416), (70, 20608), (2, 65408)]


def multiply(kernel):
    """Run products whose tiles overhang every operand, and whose counts and offsets are wild. Return how many."""
    sizes = list(product((1, 21, 70, 1100), LAYOUTS))
    weight = on("cuda", *random_weight(3, 4104, 1152, dtype=torch.bfloat16)[:2])
    for rows, layout in sizes:
        flat, stacked = (on("cuda", *random_rows(*shape, 1152, layout=layout)[:2]) for shape in ([rows], [3, rows]))
        kernel.fp8_linear(*flat, *(x[2] for x in weight), torch.randn(4104).cuda())
        kernel.fp8_grouped_linear(*stacked, *weight, counts=torch.tensor([-1, 1, 2**40]).cuda())
        for offsets in ([0, 1, 2**31 - 1], [2**31 - 1, -7, 1]):
            kernel.fp8_grouped_linear(*flat, *weight, offsets=torch.tensor(offsets).int().cuda())
    torch.cuda.synchronize()
    return 4 * len(sizes)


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
    for (rows, width), layout in product(SHAPES[:4], LAYOUTS):
        # The last sample's modulations end where their allocation does.
        x, projection = (torch.randn(3, *shape).bfloat16().cuda() for shape in ((rows, width), (6 * width,)))
        producer(kernel, ADAPTIVE)(x, *projection.chunk(6, 1)[-2:], scale_layout=layout)
        calls += 1
    for op, (experts, rows, width), layout in product(COUNTED, [(1, 1, 128), (3, 5, 384), (37, 3, 1152)], LAYOUTS):
        counts = [(2**31 - 1, -1, 1, 0, rows - 1)[(calls + expert) % 5] for expert in range(experts)]
        tensors = []
        for source in make_tensors(op, (experts, rows, width), "cpu"):
            # The rows that do not count are never written, so initcheck sees any read of them.
            tensors.append(torch.empty_like(source, device="cuda"))
            for expert, count in enumerate(counts):
                tensors[-1][expert, : max(count, 0)] = source[expert, : max(count, 0)]
        counts = torch.tensor(counts, dtype=torch.int32 if calls % 4 else torch.int64).cuda()
        run = partial(producer(kernel, op), *tensors, counts=counts, scale_layout=layout)
        codes, scales = run()
        for result in codes, scales:
            result.untyped_storage().cpu()
        run(output=torch.empty_like(codes), scale=scales.new_empty_strided(scales.shape, scales.stride()))
        calls += 2
    if sys.argv[1] == "memcheck":  # The other tools do not follow the copy engine.
        calls += multiply(kernel)
    print(f"{calls} calls")
