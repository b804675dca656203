"""Running test suites, each in a process of its own, since they share file names and set up Triton differently."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from .build import build, precompile
from .project import Project

NO_TESTS_SELECTED = 5  # pytest's exit status
# Every worker loads torch and, on a GPU, opens a context.
MAX_WORKERS = 12


def test_kernel(project: Project, arguments: Sequence[str]) -> int:
    return test_variant(project, build(project).variant, arguments)


def test_variant(project: Project, variant: Path, arguments: Sequence[str], **environment: str) -> int:
    precompile(variant)
    return run_pytest(project.path / "tests", arguments, {"KERNEL_VARIANT": str(variant), **environment})


def run_pytest(folder: Path, arguments: Sequence[str], environment: Mapping[str, str] | None = None) -> int:
    # As arguments of their own, these would outrank the user's PYTEST_ADDOPTS.
    options = ["-o", f"addopts=-n auto --maxprocesses {MAX_WORKERS} --dist worksteal"]
    options += ["-p", "no:benchmark"]  # If installed, that plugin warns in every worker.
    command = [sys.executable, "-P", "-m", "pytest", folder.name, "--rootdir", ".", "-q", *options, *arguments]
    variables = {"OMP_NUM_THREADS": "1", **os.environ, **(environment or {})}
    return subprocess.run(command, cwd=folder.parent, env=variables).returncode
