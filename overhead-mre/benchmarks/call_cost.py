"""Time each step of a kernel call, and print a report in Markdown that can go into a bug report as it is."""

import argparse
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import _tool
import report
import torch
from intervals import estimate
from rounds import interleave

from hub_kernels.bench.clocks import time_calls
from hub_kernels.bench.files import check_plot, save_figure
from hub_kernels.build import build
from hub_kernels.errors import ToolError
from hub_kernels.load import load_artifact
from hub_kernels.project import Project
from steps import Step, all_steps

WARMUP, CALLS = 20, 200  # for one sample


def measure(variant: Path, device: torch.device, rounds: int) -> dict[str, tuple[str | None, float, float]]:
    """For each step, in this process: its base, its time, and what it adds to its base within a round."""

    def sample(step: Step) -> float:
        time_calls(step.run, (), device, WARMUP)
        return time_calls(step.run, (), device, CALLS) / step.calls

    steps = all_steps(load_artifact(Project.open(_tool.MRE), variant), device)
    times = interleave({step.name: partial(sample, step) for step in steps}, rounds)
    return {
        name: (
            base,
            statistics.median(t[name] for t in times),
            statistics.median(t[name] - (t[base] if base else 0) for t in times),
        )
        for name, base, *_ in steps
    }


def run(variant: Path, device: torch.device, processes: int, rounds: int) -> list[report.Cost]:
    """Rounds within a process agree better than two processes do, so a process counts as only one sample."""
    samples = []
    for done in range(processes):
        print(f"Process {done + 1} of {processes}", file=sys.stderr)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            samples.append(fresh.submit(measure, variant, device, rounds).result())
    return [
        report.Cost(name, base, estimate(s[name][1] for s in samples), estimate(s[name][2] for s in samples))
        for name, (base, _, _) in samples[0].items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, choices=[1, 2], default=2, help="the second checks the first; default 2")
    parser.add_argument("--processes", type=int, default=9, help="in a run, one after the other; default 9")
    parser.add_argument("--rounds", type=int, default=15, help="in a process; default 15")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=".png, .svg or .pdf")
    args = parser.parse_args()
    for flag in ("processes", "rounds"):
        if getattr(args, flag) < 1:
            parser.error(f"--{flag} must be at least 1")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        if args.plot:
            check_plot(args.plot)
        variant = build(Project.open(_tool.MRE)).variant
        runs = [run(variant, device, args.processes, args.rounds) for _ in range(args.runs)]
    except ToolError as error:
        sys.exit(f"error: {error}")
    print(report.markdown(runs, device, args.processes, args.rounds))
    if args.plot:
        save_figure(report.draw(runs, device), args.plot)


if __name__ == "__main__":
    main()
