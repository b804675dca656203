"""Draws the plots of the pages in benchmarks/ from their tables, which stay the only place for the figures."""

import hashlib
import io
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator
from PIL import Image, PngImagePlugin

PAGES = Path(__file__).with_name("benchmarks")
PICTURES = Path(__file__).with_name("plots")


class Columns(NamedTuple):
    """The titles of the columns to plot, in the first table of workloads on a kernel's page."""

    ours: str
    others: tuple[str, ...]


PLOTS = {
    "hydra": Columns("hydra", ("Floor", "cuDNN", "Best other peer")),
    "natten": Columns("natten", ("Flex", "Full SDPA")),
    "blockwise-fp8-producers": Columns("Row layout", ("Floor", "torch.compile", "Eager")),
    "kernel-lab": Columns("CUDA", ("Floor", "Triton", "PyTorch", "torch.compile")),
}

CARD = "H200"
CONTEXT = "resident-cache"

Figures = dict[str, dict[str, float]]


def table(page: str, first_title: str) -> list[dict[str, str]]:
    """The rows of the page's first table that starts with a column of this title, each as its cells by title."""
    text = (PAGES / f"{page}.md").read_text(encoding="utf-8")
    lines = takewhile(bool, text[text.index(f"\n| {first_title} |") + 1 :].splitlines())
    titles, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(titles, row, strict=True)) for row in rows]


def number(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))


def ratios(kernel: str) -> Figures:
    """For each workload, every other contender's time over ours."""
    ours, others = PLOTS[kernel]
    found = {}
    for cells in table(kernel, "Workload"):
        times = {title: number(cells[title]) for title in (ours, *others) if cells[title]}
        label = cells["Workload"] + (", eager call" if cells.get("Clock") == "call" else "")
        if len(times) > 1:
            found[label] = {title: times[title] / times[ours] for title in others if title in times}
    return found


def figures(plot: str) -> Figures:
    if plot != CONTEXT:
        return ratios(plot)
    rows = table(CONTEXT, "Tokens")
    return {title: {row["Tokens"]: number(row[title]) for row in rows} for title in rows[0]}


def checksum(data: Figures) -> str:
    """Stored in the picture, so that a test can tell whether it is current."""
    return hashlib.sha256(repr(data).encode()).hexdigest()


def draw(kernel: str, data: Figures) -> Figure:
    figure = Figure(figsize=(8, 1.3 + 0.2 * len(data)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1, label=kernel)
    for title in PLOTS[kernel].others:
        points = [(row[title], line) for line, row in enumerate(data.values()) if title in row]
        axes.plot(*zip(*points, strict=True), "k|" if title == "Floor" else "o", label=title, alpha=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FormatStrFormatter("%gx"))
    axes.set_yticks(range(len(data)), list(data), fontsize=8)
    axes.set(xlabel=f"Time on an {CARD}, relative to ours. Right of the line is slower.", ylim=(len(data), -1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    return figure


def draw_context(data: Figures) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    time, memory = figure.subplots(1, 2)
    tokens = list(data["Tokens"].values())
    for title in list(data)[1:]:
        axes = memory if title.endswith(" MB") else time
        axes.loglog(tokens, list(data[title].values()), "o-", label=title.removesuffix(" MB"))
    for axes, label in ((time, f"µs for one layer on an {CARD}"), (memory, "MB of GPU memory for one layer")):
        axes.set(xlabel="Tokens of context, in units of 1,024", ylabel=label)
        axes.set_xticks(tokens, [f"{count / 1024:g}" for count in tokens])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.grid(alpha=0.3)
    figure.legend(handles=time.lines, loc="outside upper center", ncols=5, frameon=False)
    return figure


def main() -> None:
    for plot in (*PLOTS, CONTEXT):
        data, picture, notes = figures(plot), io.BytesIO(), PngImagePlugin.PngInfo()
        (draw_context(data) if plot == CONTEXT else draw(plot, data)).savefig(picture, format="png", dpi=110)
        notes.add_text("checksum", checksum(data))
        Image.open(picture).save(PICTURES / f"{plot}.png", pnginfo=notes, optimize=True)


if __name__ == "__main__":
    main()
