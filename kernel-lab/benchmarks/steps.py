"""Check and time every step from each op's naive kernel to its tuned one, and print a table for each op."""

import argparse
import ctypes
import sys
from dataclasses import replace

import _tool
import torch
from torch import Tensor
from workloads import MAIN, Op, in_triton, workload

from hub_kernels.bench.measure import Meter
from hub_kernels.errors import ToolError
from hub_kernels.library import build_library
from hub_kernels.load import load_source
from hub_kernels.project import Project

# steps/<op>.cu has a function <op>_1 for the first of these, and so on.
STEPS = {
    "vector_add": ["A stretch for each thread", "An element for each thread"],
    "row_softmax": ["A thread for each row", "A block for each row", "The row in registers"],
    "transpose": ["A thread for each element", "Through a tile in shared memory", "A padded tile"],
}


def load_steps(lab: Project) -> ctypes.CDLL:
    """They are no part of the Hub build, so they are compiled as if build.toml listed them and nothing else."""
    sources = ["csrc/ops.h", "steps/step.cuh", *(f"steps/{op}.cu" for op in STEPS)]
    config = {**lab.config, "torch": {}, "kernel": {"steps": {**lab.config["kernel"]["cuda"], "src": sources}}}
    return ctypes.CDLL(str(build_library(replace(lab, config=config), "kernel_lab_steps", "cuda")))


def step(library: ctypes.CDLL, op: str, number: int) -> Op:
    function = getattr(library, f"{op}_{number}")
    function.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p]

    def run(*tensors: Tensor) -> Tensor:
        x, y = tensors[0], tensors[-1]
        out = x.new_empty(x.shape[::-1] if op == "transpose" else x.shape)
        stream = torch.cuda.current_stream().cuda_stream
        function(x.data_ptr(), y.data_ptr(), out.data_ptr(), *(1, *x.shape)[-2:], stream)
        return out

    return run


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    lab = Project.open(_tool.LAB)
    try:
        library, kernel = load_steps(lab), load_source(lab)
    except ToolError as error:
        sys.exit(f"error: {error}")
    if not torch.cuda.is_available():
        print("The steps compile, but there is no GPU to time them on.")
        return

    device = torch.device("cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for op, titles in STEPS.items():
        work = workload(MAIN[op], getattr(kernel, op), device)
        early = {f"{n}. {title}": step(library, op, n) for n, title in enumerate(titles, 1)}
        peers = {**early, "Triton": in_triton(op), **work.peers}
        (row,) = Meter(lab.name, device).measure(replace(work, peers=peers))
        if row.us is None or row.floor_us is None or row.skipped_peers:
            sys.exit(f"error: {op}: {row.wrong or row.skipped_peers}")
        times = list(row.peers_us.items())
        times.insert(len(early), (f"{len(early) + 1}. Tuned", row.us))
        print(f"\n| {op}, {row.shape} | µs | GB/s | Floors |\n|---|--:|--:|--:|")
        for name, us in [*times, ("Floor", row.floor_us)]:
            print(f"| {name} | {us:,.1f} | {row.bytes / us / 1e3:,.0f} | {us / row.floor_us:.2f} |")


if __name__ == "__main__":
    main()
