"""Check and time `na2d` at four window sizes beside full attention, on the call clock."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import _tool
import torch
from cases import Case
from torch.nn.functional import scaled_dot_product_attention
from workloads import workload

from hub_kernels.bench import Inputs, WrongResult
from hub_kernels.bench.clocks import time_calls

SIZES = {"batch": 1, "heads": 8, "head-dim": 64, "size": 64}
WINDOWS = 7, 13, 21, 33
WARMUP, CALLS = 10, 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", type=Path, default=_tool.KERNEL, help="the kernel's folder, or a build of it")
    for flag, default in SIZES.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="bfloat16")
    args = parser.parse_args()
    for flag in SIZES:
        if getattr(args, flag.replace("-", "_")) < 1:
            parser.error(f"--{flag} must be at least 1")

    kernel, device = _tool.load(args.repo), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    grid, dtype = (args.size, args.size), getattr(torch, args.dtype)

    def milliseconds(function: Callable[..., object], inputs: Inputs) -> float:
        time_calls(function, inputs, device, WARMUP)
        return time_calls(function, inputs, device, CALLS) / 1e3

    def show(*cells: str) -> None:
        print(*(cell.rjust(width) for cell, width in zip(cells, (24, 10, 10), strict=True)))

    flat = torch.randn(3, args.batch, args.heads, args.size**2, args.head_dim, device=device, dtype=dtype)
    full = milliseconds(scaled_dot_product_attention, tuple(flat))
    name = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    print(f"device={name} dtype={args.dtype} layout={grid[0]}x{grid[1]} heads={args.heads} head_dim={args.head_dim}")
    show("kernel", "ms", "vs SDPA")
    show("sdpa (full self-attn)", f"{full:.3f}", "1.00x")
    for window in (window for window in WINDOWS if window <= args.size):
        work = workload(Case("", args.batch, grid, args.heads, args.head_dim, window, dtype=dtype), kernel, device, {})
        (inputs,) = work.inputs(1)
        try:
            work.judge(*inputs)(work.run(*inputs))
        except WrongResult as error:
            sys.exit(f"error: {error}")
        ours = milliseconds(work.run, inputs)
        show(f"na2d k={window}x{window}", f"{ours:.3f}", f"{full / ours:.2f}x")


if __name__ == "__main__":
    main()
