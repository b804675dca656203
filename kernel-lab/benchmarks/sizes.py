"""Check and time each op over a range of sizes, in fp32, and plot its bandwidth beside the floor's."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import _tool
import torch
from matplotlib.figure import Figure
from workloads import MAIN, Case, in_triton, workload

from hub_kernels.bench.files import check_plot, save_figure
from hub_kernels.bench.machine import card
from hub_kernels.bench.measure import Meter
from hub_kernels.bench.results import Row
from hub_kernels.errors import ToolError
from hub_kernels.load import load_source
from hub_kernels.project import Project

POWERS = {"cuda": range(16, 28), "cpu": range(14, 18)}  # of two, of the number of elements


def case_of(op: str, power: int) -> Case:
    """A softmax gets more rows, and a transpose stays nearly square."""
    shape = MAIN[op].shape
    columns = 2 ** (power // 2) if op == "transpose" else shape[-1]
    return Case(op, (2**power,) if len(shape) == 1 else (2**power // columns, columns))


def measure(device: torch.device) -> dict[str, list[Row]]:
    lab = Project.open(_tool.LAB)
    kernel, meter = load_source(lab), Meter(lab.name, device)
    rows: dict[str, list[Row]] = {op: [] for op in MAIN}
    for op in MAIN:
        for power in POWERS[device.type]:
            work = workload(case_of(op, power), getattr(kernel, op), device)
            triton = {"Triton": in_triton(op)} if device.type == "cuda" else {}
            (row,) = meter.measure(replace(work, peers={**triton, **work.peers}))
            if row.wrong or row.skipped_peers:
                raise ToolError(f"{op} on {row.shape}: {row.wrong or row.skipped_peers}")
            print(f"{op}, {row.shape}: " + ", ".join(f"{name} {us:.1f} µs" for name, us in times(row).items()))
            rows[op].append(row)
    return rows


def times(row: Row) -> dict[str, float]:
    found = {"Hub op": row.us, **row.peers_us, "Floor": row.floor_us}
    return {name: us for name, us in found.items() if us}


def draw(rows: dict[str, list[Row]], title: str) -> Figure:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, (op, series) in zip(figure.subplots(1, len(rows), sharey=True), rows.items(), strict=True):
        megabytes = [row.bytes / 1e6 for row in series]
        for name in times(series[0]):
            rates = [row.bytes / times(row)[name] / 1e3 for row in series]
            axes.plot(megabytes, rates, "k--" if name == "Floor" else ".-", label=name, linewidth=1.2)
        axes.set(title=op, xscale="log", xlabel="MB read and written")
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="GB/s", ylim=0)
    figure.axes[0].legend()
    figure.suptitle(title)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, required=True, metavar="FILE", help=".png, .svg or .pdf")
    plot = parser.parse_args().plot
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        check_plot(plot)
        save_figure(draw(measure(device), f"{card(device)}, fp32"), plot)
    except ToolError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
