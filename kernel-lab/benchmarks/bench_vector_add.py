"""Check and time each version of vector_add, with a synchronise around every call, and print a line for each."""

import argparse
import statistics
import sys

import _tool
import torch
from workloads import Case, Op, in_torch, in_triton, workload

from hub_kernels.bench import WrongResult
from hub_kernels.bench.clocks import time_calls
from hub_kernels.errors import ToolError
from hub_kernels.load import load_source
from hub_kernels.project import Project

MODES = ["torch", "triton", "cuda"]
WARMUP, CALLS = 5, 30


def version(mode: str) -> Op:
    if mode == "cuda":
        return load_source(Project.open(_tool.LAB)).vector_add
    return (in_torch if mode == "torch" else in_triton)("vector_add")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--mode", choices=["all", *MODES], default="all", help="on the CPU, all is just torch")
    parser.add_argument("--numel", type=int, default=2**24, help="fp32 elements, 2^24 by default")
    args = parser.parse_args()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if args.device not in (devices := ["cpu", *["cuda"] * bool(gpus), *gpus]):
        parser.error(f"--device must be one of {', '.join(devices)} on this machine")
    if args.numel < 1:
        parser.error("--numel must be at least 1")
    device = torch.device(args.device)
    if device.index is not None:
        torch.cuda.set_device(device)

    for mode in MODES if args.mode == "all" else [args.mode]:
        if mode != "torch" and device.type == "cpu":
            print(f"{mode} needs a GPU.", file=sys.stderr)
            continue
        try:
            work = workload(Case("vector_add", (args.numel,)), version(mode), device)
            (inputs,) = work.inputs(1)
            work.judge(*inputs)(work.run(*inputs))
        except (ToolError, WrongResult) as error:
            sys.exit(f"error: {mode}: {error}")
        time_calls(work.run, inputs, device, WARMUP)
        us = statistics.median(time_calls(work.run, inputs, device, 1) for _ in range(CALLS))
        print(f"{mode}: {us / 1e3:.3f} ms | effective bandwidth {work.bytes / us / 1e3:.2f} GB/s")


if __name__ == "__main__":
    main()
