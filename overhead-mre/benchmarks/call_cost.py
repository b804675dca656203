"""Time each step of a kernel call, and print a report in Markdown that can go into a bug report as it is."""

import argparse
import multiprocessing
import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import _tool
import report
import torch
from intervals import estimate
from rounds import interleave

from hub_kernels.bench.clocks import time_calls
from hub_kernels.bench.files import check_plot, save_figure
from hub_kernels.build import build, precompile
from hub_kernels.errors import ToolError
from hub_kernels.load import load_artifact
from hub_kernels.project import Project
from steps import Step, all_steps

WARMUP, CALLS = 20, 200  # for one sample
MAX_WAITING = 6  # processes, each with torch and a CUDA context

Sample = dict[str, tuple[str | None, float, float]]
"""For each step, in one process: its base, its time, and what it adds to its base within a round."""


@cache
def load_steps(variant: Path, device: torch.device) -> list[Step]:
    return all_steps(load_artifact(Project.open(_tool.MRE), variant), device)


def prepare(variant: Path, device: torch.device) -> None:
    for step in load_steps(variant, device):
        step.run()


def measure(variant: Path, device: torch.device, rounds: int) -> Sample:
    def sample(step: Step) -> float:
        time_calls(step.run, (), device, WARMUP)
        return time_calls(step.run, (), device, CALLS) / step.calls

    steps = load_steps(variant, device)
    times = interleave({step.name: partial(sample, step) for step in steps}, rounds)
    return {
        name: (
            base,
            statistics.median(t[name] for t in times),
            statistics.median(t[name] - (t[base] if base else 0) for t in times),
        )
        for name, base, *_ in steps
    }


def sample_processes(variant: Path, device: torch.device, processes: int, rounds: int) -> Iterator[Sample]:
    """Rounds within a process agree better than two processes do, so a process counts as only one sample.

    Starting one takes far longer than measuring, so several start together. Each then measures while the others sleep.
    """
    precompile(variant)
    context, together = multiprocessing.get_context("spawn"), min(MAX_WAITING, os.cpu_count() or 1)
    for done in range(0, processes, together):
        print(f"{done} of {processes} processes done", file=sys.stderr)
        with ExitStack() as stack:
            group = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(processes - done)[:together]]
            for ready in [process.submit(prepare, variant, device) for process in group]:
                ready.result()
            yield from [process.submit(measure, variant, device, rounds).result() for process in group]


def costs(samples: Sequence[Sample]) -> list[report.Cost]:
    return [
        report.Cost(name, base, estimate(s[name][1] for s in samples), estimate(s[name][2] for s in samples))
        for name, (base, _, _) in samples[0].items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, choices=[1, 2], default=2, help="the second checks the first; default 2")
    parser.add_argument("--processes", type=int, default=9, help="in a run; default 9")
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
        samples = list(sample_processes(variant, device, args.runs * args.processes, args.rounds))
    except ToolError as error:
        sys.exit(f"error: {error}")
    runs = [costs(samples[run :: args.runs]) for run in range(args.runs)]  # They took turns, so drift hits both alike.
    print(report.markdown(runs, device, args.processes, args.rounds))
    if args.plot:
        save_figure(report.draw(runs, device), args.plot)


if __name__ == "__main__":
    main()
