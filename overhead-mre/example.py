"""A first look at what a call costs. benchmarks/call_cost.py measures it with care."""

import timeit
from functools import partial
from pathlib import Path

import torch
from kernels import get_local_kernel

mre = get_local_kernel(Path(__file__).resolve().parent)  # after `scripts/run build overhead-mre`
x = torch.empty(1024, device="cuda" if torch.cuda.is_available() else "cpu")

for guards in (0, 1, 100):
    best = min(timeit.repeat(partial(mre.ops.guard_loop.default, x, guards), number=1000))
    print(f"A call with {guards:3} device guards on {x.device}: {best * 1e3:.2f} µs")
