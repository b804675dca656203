"""The command line of a kernel's `benchmarks/sweep.py`, and its tables."""

import argparse
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

import torch

from ..errors import ToolError
from . import clocks
from .machine import card
from .sweeps import Sweep, compile_share, measure

HEADER = "| Problem | Rule's choice | µs | Best | µs | Loss | Timed | Did not fit |\n|---|---|--:|---|--:|--:|--:|--:|"
MAX_HEAT_SECONDS = 60
MAX_JOBS = 64


def report(sweep: Sweep, kernel: ModuleType, device: torch.device, each: bool, heat_seconds: float) -> bool:
    """Print the sweep's table, and return whether all results agreed. `each` adds a row for every candidate."""
    print(f"\n## {sweep.name}: {sweep.summary}\n\n{HEADER}")
    losses = {}
    agreed = True
    for case in sweep.cases:
        result = measure(sweep, case, kernel, device, heat_seconds)
        if result is None:
            _print_row(case.description, "does not come to this rule")
            continue
        _print_row(
            case.description,
            result.chosen,
            f"{result.us[result.chosen]:.1f}",
            result.best,
            f"{result.us[result.best]:.1f}",
            f"{result.loss:.1%}",
            len(result.us),
            len(result.unfit),
        )
        if each:
            for name in sorted(result.us, key=result.us.__getitem__):
                _print_row("", "", "", name, f"{result.us[name]:.1f}")
        for name in result.wrong:
            print(f"error: {case.description}: {name} disagrees with the rule's choice", file=sys.stderr)
            agreed = False
        losses[case.description] = result.loss
    if losses:
        worst = max(losses, key=losses.__getitem__)
        print(
            f"\nThe mean loss is {sum(losses.values()) / len(losses):.1%}, and the largest {losses[worst]:.1%}: {worst}"
        )
    return agreed


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compile_in_processes(jobs: int) -> None:
    """Start this program again for each share of the cases, and wait for all. A failure recurs in the timed run."""
    with ExitStack() as stack:
        for share in range(jobs):
            stack.enter_context(subprocess.Popen([sys.executable, sys.argv[0], f"--share={share}", *sys.argv[1:]]))


def parse_arguments(sweeps: Sequence[Sweep], folder: Path) -> argparse.Namespace:
    names = [sweep.name for sweep in sweeps]
    parser = argparse.ArgumentParser(
        description=f"Time {folder.name}'s tuning rules against their alternatives.",
        epilog="sweeps:\n" + "\n".join(f"  {sweep.name:<20}{sweep.summary}" for sweep in sweeps),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="SWEEP", help="the sweeps to run; all of them by default")
    parser.add_argument("--each", action="store_true", help="print the time of every candidate")
    parser.add_argument("--repo", type=Path, default=folder, help="the kernel's folder, or a build of it")
    parser.add_argument("--jobs", type=int, default=1, help="first compile all candidates, in this many processes")
    parser.add_argument(
        "--heat",
        type=float,
        default=clocks.HEAT_SECONDS,
        metavar="SECONDS",
        help="how long a candidate runs before each half of its samples (default: %(default)s)",
    )
    parser.add_argument("--share", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in names]:
        parser.error(f"there is no sweep {unknown[0]!r}: choose from {', '.join(names)}")
    if not 1 <= arguments.jobs <= MAX_JOBS:
        parser.error(f"--jobs must be from 1 to {MAX_JOBS}")
    if not 0 <= arguments.heat <= MAX_HEAT_SECONDS:
        parser.error(f"--heat must be from 0 to {MAX_HEAT_SECONDS}")
    return arguments


def main(sweeps: Sequence[Sweep], load: Callable[[Path], ModuleType], folder: Path) -> None:
    """Run the sweeps that the command line names. `load` takes the kernel's `folder`, or a build of it."""
    arguments = parse_arguments(sweeps, folder)
    by_name = {sweep.name: sweep for sweep in sweeps}
    chosen = [by_name[name] for name in arguments.names or by_name]
    if not torch.cuda.is_available():
        sys.exit("error: a sweep times kernels on an NVIDIA GPU, and torch finds none")
    kernel = load(arguments.repo)  # This builds the kernel, before any other process needs it.
    device = torch.device("cuda")
    if arguments.share is not None:
        compile_share(chosen, kernel, device, arguments.share, arguments.jobs)
        return
    if arguments.jobs > 1:
        compile_in_processes(arguments.jobs)
    print(card(device))
    try:
        with warnings.catch_warnings():
            # After this warning the portable kernels would run, and be timed under the Hopper kernels' name.
            warnings.filterwarnings("error", message=".* cannot use its Hopper kernels")
            agreed = [report(sweep, kernel, device, arguments.each, arguments.heat) for sweep in chosen]
    except (ToolError, RuntimeWarning) as error:
        sys.exit(f"error: {error}")
    if not all(agreed):
        sys.exit("error: some candidates gave other results than the rule's choice")
