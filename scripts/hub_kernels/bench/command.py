"""The `bench` command: check the arguments, load, measure, report."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from types import ModuleType

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from .. import load
from ..errors import ToolError
from ..project import Project
from . import clocks, files, machine, report
from .measure import Meter
from .results import Results, Row, read_results
from .workload import declared_workloads

Kernels = Sequence[tuple[Project, ModuleType]]


def bench(
    projects: Sequence[Project],
    suite: str,
    backend: str,
    artifact: Path | None,
    json: Path | None,
    plot: Path | None,
    compare: Path | None,
) -> bool:
    """Returns whether every result was right."""
    if artifact and backend == "installed" and len(projects) != 1:
        raise ToolError("--artifact holds one kernel: name it")
    if plot:
        files.check_plot(plot)
    _check_destinations({"--json": json, "--plot": plot}, compare)
    old = read_results(compare) if compare else None

    kernels = [(project, load.load_from(project, backend, artifact)) for project in projects]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    results = _without_rows(kernels, device, suite, backend)
    try:
        for row in _measure(kernels, device, suite):
            results.rows.append(row)
        if device.type == "cuda" and any(row.flops for row in results.rows):
            results = replace(results, matmul_tflops=clocks.matmul_tflops(device))
        if json:
            files.write("--json", json, results.to_json().encode())
    except BaseException:
        # Whatever ended the run, its rows are kept. They must not replace an earlier file, which may have them all.
        if results.rows:
            if json:
                files.rescue(results.to_json())
            report.print_table(results, old)
        raise
    report.print_table(results, old)
    if plot:
        report.plot(results, plot)
    return not any(row.wrong for row in results.rows)


def _measure(kernels: Kernels, device: torch.device, suite: str) -> Iterator[Row]:
    meters = {project.path: Meter(project.name, device) for project, _ in kernels}
    work = [
        (meters[p.path], workload) for p, module in kernels for workload in declared_workloads(p, module, device, suite)
    ]
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    # No refreshing thread: it would take the interpreter from the loop that is being timed.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(work))
        for done, (meter, workload) in enumerate(work):
            bar.update(task, description=f"{meter.kernel} {workload.name}", completed=done, refresh=True)
            yield from meter.measure(workload)


def _without_rows(kernels: Kernels, device: torch.device, suite: str, backend: str) -> Results:
    commit, dirty = machine.commit(kernels[0][0].path)
    return Results(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        device=device.type,
        card=machine.card(device),
        versions=machine.versions(device),
        commit=commit,
        dirty=dirty,
        suite=suite,
        backend=backend,
        builds={project.name: module.__name__ for project, module in kernels},
        matmul_tflops=None,
        rows=[],
    )


def _check_destinations(destinations: dict[str, Path | None], compare: Path | None) -> None:
    taken = {os.path.realpath(compare): "--compare"} if compare else {}
    for flag, path in destinations.items():
        if path is None:
            continue
        target = os.path.realpath(path)
        if target in taken:
            raise ToolError(f"{flag} {path} would overwrite the file given to {taken[target]}")
        files.check_destination(flag, path)
        taken[target] = flag
