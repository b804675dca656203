"""Compiles the backward kernels of `sparse_attention` without a GPU, and prints what each case loaded.

python offline_sparse_gradients.py PACKAGE CAPABILITY
"""

import json
import sys

import torch
from common.loading import deterministic, internal, make_gpu, send_to_gpu_backend
from common.offline import SHARED_MEMORY, both_routes, start


def backward(kernel, heads, dim=576, dtype=torch.bfloat16, ordered=False, queries=2, keys=9, listed=5):
    out = torch.zeros(queries, heads, 512, dtype=dtype)
    operands = internal(kernel, "_call.sparse_gradients").SparseOperands(
        q=out.new_zeros(queries, heads, dim),
        kv=out.new_zeros(keys, dim),
        indices=torch.zeros(queries, listed, dtype=torch.int32),
        sink_logits=None,
        out=out,
        lse=torch.zeros(queries, heads),
        grad_out=out,
        grad_lse=None,
    )

    def call():
        with deterministic(ordered):
            internal(kernel, "_gpu").sparse_backward(operands, 0.1)

    return call


def main(package, capability):
    kernel, driver = start(package, capability, SHARED_MEMORY[capability])
    driver.looks_for_strays = True
    send_to_gpu_backend(kernel, setattr, make_gpu(kernel, divmod(capability, 10), 132, SHARED_MEMORY[capability]))
    cases = {
        "widest": backward(kernel, heads=128, dim=640),
        "other sizes": backward(kernel, heads=200, dim=640, queries=1, keys=7000, listed=2048),
        "few heads in order": backward(kernel, heads=16, dtype=torch.float16, ordered=True),
        "fp32": backward(kernel, heads=64, dtype=torch.float32),
    }
    loaded = {}
    for name, call in cases.items():
        driver.loaded.clear()
        call()
        loaded[name] = list(driver.loaded)
    through_triton, direct = both_routes(kernel, driver, cases["widest"])
    if capability == 90:
        internal(kernel, "_gpu.sparse_gradients.hopper").pays = lambda _: False
        driver.loaded.clear()
        backward(kernel, heads=100, dim=640)()
        loaded["portable"] = list(driver.loaded)
    print(json.dumps({"loaded": loaded, "same_routes": through_triton == direct}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
