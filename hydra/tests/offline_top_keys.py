"""Compiles the kernels of `top_keys` without a GPU, and prints what each case loaded.

python offline_top_keys.py PACKAGE CAPABILITY
"""

import json
import sys

import torch
from common.loading import internal, make_gpu, send_to_gpu_backend
from common.offline import SHARED_MEMORY, both_routes, start
from support import FP8

BF16 = torch.bfloat16


def decoding(kernel, q_dtype, heads=64):
    q, pages = torch.zeros(2, 1, heads, 128, dtype=q_dtype), torch.zeros(4, 64, 1, 132, dtype=torch.uint8)
    table = torch.zeros(2, 1024, dtype=torch.int32)
    weights, ends = q[..., 0].float(), table[:, :1]
    return lambda: kernel.top_keys(q, pages, weights, 2048, ends=ends, block_table=table)


def prefill(kernel, dtype, queries=9, keys=100, heads=64, count=2048):
    q, k = torch.zeros(queries, heads, 128, dtype=dtype), torch.zeros(keys, 128, dtype=dtype)
    weights, bounds = q[..., 0].float(), torch.zeros(queries, dtype=torch.int32)
    scales = torch.ones(keys) if dtype == FP8 else None
    return lambda: kernel.top_keys(q, k, weights, count, starts=bounds, ends=bounds, k_scales=scales)


def main(package, capability):
    kernel, driver = start(package, capability, SHARED_MEMORY[capability])
    send_to_gpu_backend(kernel, setattr, make_gpu(kernel, divmod(capability, 10), 132, SHARED_MEMORY[capability]))
    cases = {
        "decoding": decoding(kernel, FP8),
        "decoding with bf16 queries": decoding(kernel, BF16),
        "prefill": prefill(kernel, FP8),
        "other sizes": prefill(kernel, FP8, queries=1, keys=70000),
        "prefill in bf16": prefill(kernel, BF16),
        "fp32, many heads and a long list": prefill(kernel, torch.float32, heads=40, count=5000),
    }
    loaded = {}
    for name, call in cases.items():
        driver.loaded.clear()
        call()
        loaded[name] = list(driver.loaded)
    same_routes = all(len(set(map(repr, both_routes(kernel, driver, cases[x])))) == 1 for x in ("decoding", "prefill"))
    if capability == 90:
        internal(kernel, "_gpu.top_keys.hopper").why_not = lambda *_: "a test says so"
        driver.loaded.clear()
        decoding(kernel, FP8, heads=32)()
        loaded["portable decoding"] = list(driver.loaded)
    print(json.dumps({"loaded": loaded, "same_routes": same_routes}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
