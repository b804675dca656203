"""The command line. Commands import torch only when they need it, so that `--help` is quick."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from . import project, testing
from .build import build as build_kernel
from .check import CHECKS
from .errors import ToolError
from .library import build_library, declared_namespace
from .sync import sync as sync_copies

app = typer.Typer(
    help="Build, check, test, benchmark and publish Hub kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Kernels = Annotated[list[str] | None, typer.Argument(metavar="[KERNEL]...", help="Names or folders; all by default.")]

Kernel = Annotated[str, typer.Argument(metavar="KERNEL", help="A name or a folder.")]


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


class Origin(StrEnum):
    SOURCE = "source"
    INSTALLED = "installed"


class Suite(StrEnum):
    QUICK = "quick"
    FULL = "full"


@app.command()
def bench(
    kernels: Kernels = None,
    suite: Annotated[Suite, typer.Option(help="`full` adds workloads, and peers that must compile.")] = Suite.QUICK,
    backend: Annotated[
        Origin, typer.Option(help="`installed` takes --artifact, or else the installed package.")
    ] = Origin.SOURCE,
    artifact: Annotated[Path | None, typer.Option(metavar="DIR", help="A build of one kernel.")] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the results.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the results: .png, .svg or .pdf.")] = None,
    compare: Annotated[
        Path | None, typer.Option(metavar="OLD.json", help="Show the change from saved results.")
    ] = None,
) -> None:
    """Check each kernel's results, then time it beside its peers and the hardware floor."""
    from .bench import command

    projects = project.find(kernels or ())
    if not command.bench(projects, suite.value, backend.value, artifact, json, plot, compare):
        raise typer.Exit(1)


@app.command()
def test(
    kernels: Kernels = None,
    keyword: Annotated[str | None, typer.Option("-k", metavar="EXPRESSION", help="Select tests by name.")] = None,
    marker: Annotated[str | None, typer.Option("-m", metavar="EXPRESSION", help="Select tests by marker.")] = None,
) -> None:
    """Run the tests against the built kernels; with no KERNEL, the tool's own tests too."""
    arguments = [word for flag, value in (("-k", keyword), ("-m", marker)) if value for word in (flag, value)]
    statuses = {}
    for kernel in project.find(kernels or ()):
        typer.secho(f"Testing {kernel.name}", bold=True)
        statuses[kernel.name] = testing.test_kernel(kernel, arguments)
    if not kernels and (own := project.root() / "scripts" / "tests").is_dir():
        typer.secho("Testing the tool", bold=True)
        statuses["the tool"] = testing.run_pytest(own, arguments)
    if set(statuses.values()) == {testing.NO_TESTS_SELECTED}:
        raise ToolError("no test was selected")
    passing = (0, testing.NO_TESTS_SELECTED) if arguments else (0,)
    if failed := [name for name, status in statuses.items() if status not in passing]:
        raise ToolError(f"tests failed for {', '.join(failed)}")


@app.command()
def build(
    kernels: Kernels = None,
    backend: Annotated[Device | None, typer.Option(help="By default, the one that torch was built for.")] = None,
) -> None:
    """Build into KERNEL/build/VARIANT, without Nix. The last line is that path, or its bare library's if it has one."""
    chosen = backend.value if backend else None
    for kernel in project.find(kernels or ()):
        namespace = declared_namespace(kernel)
        result = build_kernel(kernel, chosen)
        typer.echo(f"{kernel.name}: {'built' if result.rebuilt else 'up to date'}")
        typer.echo(result.variant)
        if namespace:
            typer.echo(build_library(kernel, namespace, chosen))


@app.command()
def check(kernels: Kernels = None) -> None:
    """Check the Hub's rules: config, layout, imports, op names, copies of common/, ABI and loading."""
    failed = False
    for kernel in project.find(kernels or ()):
        for name, run in CHECKS.items():
            findings = list(run(kernel))
            failed |= bool(findings)
            typer.secho(f"{kernel.name}: {name} {'FAILED' if findings else 'ok'}", fg="red" if findings else None)
            for finding in findings:
                typer.echo(f"  {finding}")
    raise typer.Exit(int(failed))


@app.command()
def sync() -> None:
    """Copy common/ into the kernels that use it, and list the copies that changed."""
    root = project.root()
    if not (root / "common").is_dir():
        raise ToolError(f"{root} has no common/ to copy from: run this in a checkout")
    for path in sync_copies(root):
        typer.echo(path.relative_to(root))


@app.command()
def wheel(
    kernel: Kernel,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to put it.")] = Path("dist"),
    backend: Annotated[Device | None, typer.Option(help="By default, the one that torch was built for.")] = None,
    module: Annotated[str | None, typer.Option(metavar="NAME", help="What to import it as.")] = None,
) -> None:
    """Make an installable wheel, for programs that import the kernel by name. The last line is its path."""
    from .wheels import build_wheel

    (chosen,) = project.find([kernel])
    result = build_wheel(chosen, out, backend.value if backend else None, module)
    if result.warning:
        typer.secho(f"warning: {result.warning}", fg="yellow", err=True)
    typer.echo(result.path)


@app.command()
def publish(
    kernel: Kernel,
    repo_id: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="By default, build.toml's.")] = None,
    private: Annotated[
        bool, typer.Option("--private", help="Make a new repo private, and refuse a public one.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list, with no login or network.")] = False,
) -> None:
    """Check a kernel and its builds, and upload them to its version's branch on the Hub."""
    from .publish import check_client, find_token, upload
    from .release import prepare

    (chosen,) = project.find([kernel])
    if not dry_run:
        check_client()
    release = prepare(chosen, repo_id)
    token = None if dry_run else find_token()
    typer.echo(f"{'Would upload' if dry_run else 'Uploading'} to {release.repo_id}, branch {release.branch}:")
    for path in sorted({"/".join(path.split("/")[:2]) for path in release.files}):
        typer.echo(f"  {path}")
    typer.echo("and the card, as README.md on main, unless the repo has a later version.")
    if release.missing_backends:
        typer.secho(f"warning: no variant is for {', '.join(release.missing_backends)}", fg="yellow", err=True)
    if token:
        typer.echo(upload(release, token, private))


@app.command()
def owner(name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A Hub account.")] = None) -> None:
    """Show the kernels' Hub repos, or give them all to the account NAME."""
    from .owner import declared_repo_id, owned_together, set_owner

    if name is not None:
        set_owner(owned_together(), name)
    for kernel in owned_together():
        typer.echo(declared_repo_id(kernel))


def main() -> None:
    try:
        app(prog_name="hub-kernels")
    except (ToolError, OSError) as error:
        typer.secho(f"error: {error}", fg="red", err=True)
        sys.exit(1)
