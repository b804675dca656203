"""The steps' costs as a table and as a plot, with the machine and the versions."""

import platform
import re
import statistics
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from intervals import Estimate, confidence

from hub_kernels.bench import machine

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Cost(NamedTuple):
    name: str
    base: str | None
    total: Estimate
    added: Estimate


Runs = Sequence[Sequence[Cost]]


def markdown(runs: Runs, device: torch.device, processes: int, rounds: int) -> str:
    numbers = {cost.name: number for number, cost in enumerate(runs[0], 1)}
    titles = ["", "Step", "On top of", "Adds", "Total", *["Second run: adds", "Total"] * (len(runs) - 1)]
    table = [titles, ["--:", "---", *["--:"] * (len(titles) - 2)]]
    for costs in zip(*runs, strict=True):
        name, base = costs[0].name, costs[0].base
        figures = [cell for cost in costs for cell in (cost.added.show() if base else "", cost.total.show())]
        table.append([str(numbers[name]), name, str(numbers[base]) if base else "", *figures])
    method = (
        f"Times are µs a call: the median of {processes} processes, with its {confidence(processes):.0%} confidence"
        f" interval. Each process gives its median of {rounds} rounds."
    )
    return "\n\n".join(
        [
            "\n".join(f"- {line}" for line in environment(device)),
            method + (" No GPU was found, so the steps that need one are left out." if device.type == "cpu" else ""),
            "\n".join(f"| {' | '.join(row)} |" for row in table),
            *([agreement(*runs)] if len(runs) == 2 else []),
        ]
    )


def agreement(first: Sequence[Cost], second: Sequence[Cost]) -> str:
    apart = [
        str(number)
        for number, (a, b) in enumerate(zip(first, second, strict=True), 1)
        if not (a.total.overlaps(b.total) and a.added.overlaps(b.added))
    ]
    verdict = f"The two runs' intervals overlap in {len(first) - len(apart)} of {len(first)} steps."
    if apart:
        verdict += f" Before rounding, they do not in: {', '.join(apart)}. The machine may have been busy."
    # Wide intervals always overlap, so this says how close the runs are.
    gaps = [abs(b.total.median / a.total.median - 1) for a, b in zip(first, second, strict=True)]
    return f"{verdict} Their totals differ by {statistics.median(gaps):.1%} in the median, and {max(gaps):.1%} at most."


def environment(device: torch.device) -> list[str]:
    hardware, processor = [], platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    if device.type == "cuda":
        hardware.append(machine.card(device))
        with suppress(OSError, IndexError):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            hardware.append(f"driver {subprocess.run(query, capture_output=True, text=True).stdout.split()[0]}")
    versions = [f"{name} {at}" for name, at in machine.versions(device).items() if at and name != "cudnn"]
    return [", ".join([*hardware, processor, platform.system()]), ", ".join(versions)]


def draw(runs: Runs, device: torch.device) -> "Figure":
    from matplotlib.figure import Figure

    costs = runs[0]
    lines, totals = range(len(costs)), {cost.name: cost.total.median for cost in costs}
    figure = Figure(figsize=(9, 1.6 + 0.27 * len(costs)), layout="constrained")
    axes = figure.subplots()
    axes.barh(lines, list(totals.values()), color="tab:blue", label="this step")
    axes.barh(lines, [totals.get(cost.base or "", 0) for cost in costs], color="lightgray", label="the steps under it")
    for number, (run, colour) in enumerate(zip(runs, ("black", "tab:red"), strict=False)):
        places = [line - 0.15 + 0.3 * number for line in lines]
        lows, highs = [cost.total.low for cost in run], [cost.total.high for cost in run]
        axes.hlines(places, lows, highs, color=colour, label=f"interval of run {number + 1}")
    axes.set_yticks(lines, [cost.name.replace("`", "") for cost in costs])
    axes.set(xlabel="µs a call", ylim=(len(costs) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="upper right")
    figure.suptitle("\n".join(environment(device)), fontsize=9)
    return figure
