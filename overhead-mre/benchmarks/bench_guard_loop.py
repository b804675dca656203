"""Time guard_loop at several counts, print a CSV row for each, and fit a call's fixed cost and a guard's.

The CSV's `median_per_guard_us` is a step's time over its count, so it is mostly the fixed cost. The fit, which goes to
standard error, separates the two. It takes samples of its own: more and shorter ones, at a large count too.
"""

import argparse
import csv
import statistics
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import _tool
import torch
from intervals import confidence, estimate
from rounds import interleave

from hub_kernels.bench.clocks import time_calls
from hub_kernels.errors import ToolError
from hub_kernels.library import build_library
from hub_kernels.project import Project

NAMESPACE = "fastpt_c_overhead_mre"
COLUMNS = "section inner_loops steps warmup rounds median_step_us mean_step_us median_per_guard_us"
FIT_COUNTS, FIT_ROUNDS = (0, 1024), 15  # On a CPU, 64 guards cost less than the noise.


def counts(text: str) -> list[int]:
    numbers = [int(word) for word in text.split(",") if word.strip()]
    if not numbers or not all(0 <= number < 2**63 for number in numbers):
        raise argparse.ArgumentTypeError(f"needs counts of 0 or more, like 0,1,8, got {text!r}")
    return numbers


def load(library: Path | None) -> Any:
    try:
        torch.ops.load_library(library or build_library(Project.open(_tool.MRE), NAMESPACE))
        return getattr(torch.ops, NAMESPACE).guard_loop
    except AttributeError:
        sys.exit(f"error: --lib: {library} has no {NAMESPACE}: give the last line that `build overhead-mre` prints")
    except (ToolError, OSError) as error:
        sys.exit(f"error: {'--lib: ' if library else ''}{error}")


def fit(rounds: Sequence[Mapping[int, float]]) -> str:
    """A least-squares line through each round, whose samples were taken together."""
    lines = [statistics.linear_regression(list(times), list(times.values())) for times in rounds]
    return (
        f"fixed cost: {estimate(line.intercept for line in lines).show(3)} µs\n"
        f"per guard: {estimate(line.slope * 1e3 for line in lines).show(1)} ns\n"
        f"Medians of {len(rounds)} rounds, with {confidence(len(rounds)):.0%} confidence intervals for this process."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lib", type=Path, help="the library that `build` names; by default it is built")
    parser.add_argument("--device", type=int, default=0, help="a GPU's index; without a GPU, 0 is the CPU")
    parser.add_argument("--inner-loops", type=counts, default="0,1,2,4,8,16,32,64", help="default %(default)s")
    parser.add_argument("--steps", type=int, default=10000, help="calls in a sample; default %(default)s")
    parser.add_argument("--warmup", type=int, default=1000, help="default %(default)s")
    parser.add_argument("--rounds", type=int, default=5, help="default %(default)s")
    args = parser.parse_args()
    for flag, least in (("steps", 1), ("warmup", 0), ("rounds", 1)):
        if getattr(args, flag) < least:
            parser.error(f"--{flag} must be at least {least}")
    gpus = torch.cuda.device_count()
    if not 0 <= args.device < max(gpus, 1):
        parser.error(f"--device is {args.device}, but this machine has {gpus} GPUs")

    op, device = load(args.lib), torch.device("cuda", args.device) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    else:
        print("No GPU found: timing the CPU's guard.", file=sys.stderr)
    tensor = torch.empty(1024, device=device)
    for count in args.inner_loops:
        for _ in range(args.warmup):
            op(tensor, count)

    def measure(counts: Sequence[int], steps: int, rounds: int) -> list[dict[int, float]]:
        return interleave({count: partial(time_calls, op, (tensor, count), device, steps) for count in counts}, rounds)

    rounds = measure(args.inner_loops, args.steps, args.rounds)
    writer = csv.writer(sys.stdout)
    writer.writerow(COLUMNS.split())
    for count in args.inner_loops:
        times = [samples[count] for samples in rounds]
        figures = statistics.median(times), statistics.mean(times), statistics.median(times) / count if count else 0
        writer.writerow(["guard_loop", count, args.steps, args.warmup, args.rounds, *(f"{us:.6f}" for us in figures)])
    sys.stdout.flush()
    print(fit(measure([*args.inner_loops, *FIT_COUNTS], max(args.steps // 10, 1), FIT_ROUNDS)), file=sys.stderr)


if __name__ == "__main__":
    main()
