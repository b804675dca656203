"""The `bench` command: check the arguments, load, measure, report."""

from collections.abc import Sequence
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
from .results import Results, read_results
from .workload import declared_workloads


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

    results = _measure([(project, load.load_from(project, backend, artifact)) for project in projects], suite, backend)
    if json:
        files.write(json, results.to_json().encode())
    report.print_table(results, old)
    if plot:
        report.plot(results, plot)
    return not any(row.wrong for row in results.rows)


def _measure(kernels: Sequence[tuple[Project, ModuleType]], suite: str, backend: str) -> Results:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    meters = {project.path: Meter(project.name, device) for project, _ in kernels}
    work = [
        (meters[p.path], workload) for p, module in kernels for workload in declared_workloads(p, module, device, suite)
    ]
    rows = []
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    # No refreshing thread: it would take the interpreter from the loop that is being timed.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(work))
        for done, (meter, workload) in enumerate(work):
            bar.update(task, description=f"{meter.kernel} {workload.name}", completed=done, refresh=True)
            rows += meter.measure(workload)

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
        matmul_tflops=clocks.matmul_tflops(device) if device.type == "cuda" and any(r.flops for r in rows) else None,
        rows=rows,
    )


def _check_destinations(destinations: dict[str, Path | None], compare: Path | None) -> None:
    taken = {compare.resolve(): "--compare"} if compare else {}
    for flag, path in destinations.items():
        if path is None:
            continue
        target = path.resolve()
        if target in taken:
            raise ToolError(f"{flag} {path} would overwrite the file given to {taken[target]}")
        files.check_destination(flag, path)
        taken[target] = flag
