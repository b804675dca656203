"""Deciding what `publish` may upload. Nothing here uses the network."""

import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import check
from .build import build, loadable_backends
from .card import fill_card
from .errors import ToolError
from .owner import check_repo_id, declared_repo_id
from .project import Project, exclusive, read_tree
from .recipe import Recipe
from .variant import COMPILED_FROM, backend_metadata, changed_since_release, read_metadata, why_not_current


@dataclass(frozen=True)
class Release:
    repo_id: str
    version: int
    branch: str
    variants: list[str]
    files: dict[str, bytes]
    """For the version branch, by path."""
    card: str
    """For `main`."""
    missing_backends: list[str]


def prepare(project: Project, repo_id: str | None) -> Release:
    """Checks the kernel and its builds. A noarch kernel is built here; a compiled one must come from kernel-builder."""
    if repo_id is None:
        repo_id = check_repo_id(declared_repo_id(project), "build.toml: repo-id")
    check_repo_id(repo_id, "--repo-id")
    _refuse(project, [finding for run in check.SOURCE_CHECKS.values() for finding in run(project)])
    _refuse(project, [f"git does not track {name}: add it, or delete it" for name in _untracked(project)])
    card = fill_card(project, repo_id)
    variants = [build(project, backend).variant for backend in project.backends] if project.noarch else None

    with exclusive(project.path):  # so that what is uploaded is what was checked
        variants = variants or _released_variants(project)
        _refuse(project, list(_findings(project, variants)))
        files = {f"build/{v.name}/{name}": data for v in variants for name, data in read_tree(v).items()}
    files |= {f"benchmarks/{path.name}": path.read_bytes() for path in project.path.glob("benchmarks/benchmark*.py")}
    branch = project.general["hub"].get("branch") or f"v{project.general['version']}"
    missing = sorted(set(project.backends) - {backend_metadata(read_metadata(v)).get("type") for v in variants})
    return Release(repo_id, project.general["version"], branch, [v.name for v in variants], files, card, missing)


def _untracked(project: Project) -> list[str]:
    """Files of the package that Nix would not see. A kernel that is not in git has none."""
    try:
        listed = subprocess.run(["git", "ls-files", "-z"], cwd=project.path, capture_output=True, text=True).stdout
    except OSError:
        return []
    tracked = set(listed.split("\0"))
    names = (f"torch-ext/{project.module}/{name}" for name in project.package_files())
    return [name for name in names if name not in tracked] if "build.toml" in tracked else []


def _released_variants(project: Project) -> list[Path]:
    variants = sorted(path for path in project.path.glob("build/torch*") if path.is_dir())
    findings = [f"{v.name}: {why}" for v in variants if (why := _why_no_release(project, v))]
    if findings or not variants:
        advice = f"Commit, delete {project.path / 'build'}, and run `nix run .#build-and-copy` in the kernel's folder."
        _refuse(project, [*(findings or ["it has no build"]), advice])
    return variants


def _why_no_release(project: Project, variant: Path) -> str | None:
    metadata = read_metadata(variant)
    if COMPILED_FROM in metadata:
        return "it is a development build, which depends on this machine's C library"
    if why := why_not_current(project, variant):
        return why
    if "digest" not in metadata or not (variant / f"{metadata.get('id')}.abi3.so").is_file():
        return "it is unchecked, without the digest or the library that a Nix build has"
    changed = changed_since_release(project, metadata)
    if changed is None:
        return f"its sources are unknown, since its id {metadata.get('id')} ends in no commit of this repository"
    return f"{', '.join(changed)} changed since it was built" if changed else None


def _findings(project: Project, variants: list[Path]) -> Iterator[str]:
    yield from check.library_findings(project)
    # Nix has loaded every variant with its own torch. This machine can repeat that for those that fit its own.
    for backend in loadable_backends(project):
        name = f"torch-{backend}" if project.noarch else Recipe.of(project, backend).variant
        if (variant := project.path / "build" / name) in variants:
            yield from check.load_findings(variant, backend)


def _refuse(project: Project, findings: list[str]) -> None:
    if findings:
        raise ToolError("\n  ".join([f"{project.name} cannot be published:", *findings]))
