"""Check and time four producers beside eager PyTorch and torch.compile, on the call clock. It prints CSV."""

import argparse
import sys
from pathlib import Path

import _tool
import torch
from workloads import SINGLE_INPUT, Case, workload

from hub_kernels.bench import WrongResult
from hub_kernels.bench.clocks import time_calls
from hub_kernels.errors import ToolError
from hub_kernels.load import load_from
from hub_kernels.project import Project

SHAPES = {
    "headline": [(51, 4096), (277, 9216), (1024, 1152)],
    "full": [(1, 4096), (17, 1152), (51, 4096), (65, 4352), (277, 9216), (1024, 1152)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["source", "installed"], default="source")
    parser.add_argument("--artifact", type=Path, help="a build, for --backend installed")
    parser.add_argument("--mode", choices=list(SHAPES), default="headline")
    parser.add_argument("--warmup", type=int, default=30, help="default 30")
    parser.add_argument("--iters", type=int, default=200, help="default 200")
    args = parser.parse_args()
    if args.iters < 1 or args.warmup < 0:
        parser.error("--iters must be at least 1, and --warmup at least 0")
    try:
        kernel = load_from(Project.open(_tool.KERNEL), args.backend, args.artifact)
    except ToolError as error:
        sys.exit(f"error: {error}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        print("No GPU found: these are CPU times.", file=sys.stderr)

    print("kind,shape,artifact_us,eager_us,compile_us,eager_speedup,compile_speedup")
    for rows, dim in SHAPES[args.mode]:
        for kind in SINGLE_INPUT:
            work = workload(Case(kind, rows, dim), kernel, device, compiled_peer=True)
            (inputs,) = work.inputs(1)
            try:
                work.judge(*inputs)(work.run(*inputs))
            except WrongResult as error:
                sys.exit(f"error: {work.name}: {error}")
            times = []
            for function in (work.run, work.peers["eager"], work.peers["torch.compile"]):
                time_calls(function, inputs, device, args.warmup + 1)  # the first call compiles
                times.append(time_calls(function, inputs, device, args.iters))
            speedups = [f"{peer / times[0]:.2f}x" for peer in times[1:]]
            print(kind, f"{rows}x{dim}", *(f"{us:.3f}" for us in times), *speedups, sep=",", flush=True)


if __name__ == "__main__":
    main()
