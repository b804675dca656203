"""What `test_offline.py` compiles and launches with no GPU. `common/offline.py` says how."""

import json
import sys
from functools import partial

import torch
from common.loading import internal, make_gpu, send_to_gpu_backend
from common.offline import both_routes, start

FP8 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu


def operands(leading, weight_shape, packed=False, scales_dtype=torch.float32):
    """Nothing runs, so no value is set."""
    *experts, n, k = weight_shape
    scales = torch.empty(*leading, -(-k // 512), dtype=torch.int32) if packed else torch.empty(*leading, k // 128)
    weight_scales = torch.empty(*experts, -(-n // 128), k // 128, dtype=scales_dtype)
    return torch.empty(*leading, k, dtype=FP8), scales, torch.empty(weight_shape, dtype=FP8), weight_scales


def dense(kernel, rows, n, k, bias=False, out_dtype=torch.bfloat16, **kinds):
    given = *operands((rows,), (n, k), **kinds), torch.empty(n, dtype=torch.bfloat16) if bias else None
    return partial(kernel.fp8_linear, *given, out_dtype=out_dtype)


def grouped(kernel, leading, weight_shape, **kinds):
    bounds = {"counts" if len(leading) == 2 else "offsets": torch.empty(weight_shape[0], dtype=torch.int64)}
    return partial(kernel.fp8_grouped_linear, *operands(leading, weight_shape, **kinds), **bounds)


def dequantise(kernel):
    *_, weight, scales = operands((1,), (576, 1024), scales_dtype=E8M0)
    return partial(internal(kernel, "_gpu").dequantise, weight, scales, torch.bfloat16)


def compile_all(kernel, driver):
    """Return what was loaded for each of a spread of problems. Triton raises if one needs too much shared memory."""
    cases = {
        "a row, split": dense(kernel, 1, 576, 7168, bias=True, packed=True, scales_dtype=E8M0),
        "32 rows": dense(kernel, 32, 28672, 1024),
        "64 rows, split": dense(kernel, 64, 4096, 14336, out_dtype=torch.float32),
        "64 rows, wide": dense(kernel, 64, 28672, 1024, scales_dtype=torch.bfloat16),
        "many rows": dense(kernel, 4096, 7168, 1024),
        "many rows, odd": dense(kernel, 4096, 1001, 1024),
        "few experts' rows": grouped(kernel, (8,), (256, 512, 256)),
        "many experts' rows": grouped(kernel, (8, 1024), (8, 4096, 256), packed=True, scales_dtype=E8M0),
        "dequantise": dequantise(kernel),
    }
    found = {}
    for name, call in cases.items():
        driver.loaded = found[name] = []
        call()
    return found


def routes(kernel, driver):
    calls = [
        dense(kernel, 1, 576, 7168, bias=True, packed=True, scales_dtype=E8M0),
        dense(kernel, 4096, 7168, 1024),
        grouped(kernel, (8, 1024), (8, 4096, 256), packed=True, scales_dtype=E8M0),
    ]
    return [both_routes(kernel, driver, call) for call in calls]


if __name__ == "__main__":
    package, capability, shared_memory, *jobs = sys.argv[1:]
    kernel, driver = start(package, capability, shared_memory)
    driver.looks_for_strays = True
    send_to_gpu_backend(kernel, setattr, make_gpu(kernel, divmod(driver.capability, 10), 132, int(shared_memory)))
    internal(kernel, "_common.runtime").allocate = lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2])
    internal(kernel, "_gpu.hopper.launch").has_kernel = lambda device: False  # The build compiles that one.
    print(json.dumps([globals()[job](kernel, driver) for job in jobs]))
