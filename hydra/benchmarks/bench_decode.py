"""Check and time one decode shape on the call clock, and print one line."""

import argparse
import sys
from pathlib import Path

import _tool
import torch
from workloads import Case, workload

from hub_kernels.bench import WrongResult
from hub_kernels.bench.clocks import time_calls

# Flag, default, least value.
SIZES = [
    ("batch", 1, 1),
    ("heads", 32, 1),
    ("kv-heads", 8, 1),
    ("tokens", 8192, 1),
    ("head-dim", 128, 1),
    ("iters", 100, 1),
    ("warmup", 10, 0),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", type=Path, default=_tool.KERNEL, help="the kernel's folder, or a build of it")
    for flag, default, _ in SIZES:
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--window", type=int, default=0, help="default 0, for none")
    args = parser.parse_args()
    for flag, _, least in SIZES:
        if getattr(args, flag.replace("-", "_")) < least:
            parser.error(f"--{flag} must be at least {least}")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        print("No GPU found: timing the CPU backend.", file=sys.stderr)
    window = max(args.window, 0)
    case = Case("", args.batch, args.heads, args.tokens, window or None, kv_heads=args.kv_heads, head_dim=args.head_dim)
    work = workload(case, _tool.load(args.repo), device)
    (inputs,) = work.inputs(1)
    try:
        output = work.run(*inputs)
        work.judge(*inputs)(output)
    except (ValueError, WrongResult) as error:
        sys.exit(f"error: {error}")

    for _ in range(args.warmup):
        work.run(*inputs)
    milliseconds = time_calls(work.run, inputs, device, args.iters) / 1e3
    shape = f"B={case.batch} H={case.heads} Hkv={case.kv_heads} Tkv={case.keys} D={case.head_dim} window={window}"
    print(f"hydra_decode {shape} iters={args.iters} ms_per_iter={milliseconds:.4f}")


if __name__ == "__main__":
    main()
