"""Which Python `scripts/run` takes, inside and outside the builder's Nix shell."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hub_kernels import check
from hub_kernels.project import Project

# The shell's packages are as old as the builder's pin, and lack some that only stand in for the builder.
SITE = """
import importlib.metadata as metadata, os

def version(name, installed=metadata.version):
    if name in os.environ["MISSING"].split():
        raise metadata.PackageNotFoundError(name)
    return "0.17.0.dev0" if name == "kernels" else installed(name)

metadata.version = version
"""


@pytest.fixture
def run(repo, toy, tmp_path):
    shutil.copytree(repo / "scripts", tmp_path / "scripts", ignore=shutil.ignore_patterns("tests", "__pycache__", ".*"))
    shutil.copy(repo / "pyproject.toml", tmp_path)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SITE)

    def run(*arguments, **variables):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        variables = os.environ | {"PATH": path, "PYTHONPATH": str(tmp_path / "site"), "MISSING": ""} | variables
        command = [tmp_path / "scripts/run", *arguments]
        return subprocess.run(command, cwd=toy, env=variables, capture_output=True, text=True)

    return run


def test_the_shells_python_is_used_as_it_is(run, tmp_path):
    result = run("build", "--backend", "cpu", IN_NIX_SHELL="impure", MISSING="triton kernel-abi-check")
    assert result.stdout.startswith("toy-op: built"), result.stderr
    assert not list(tmp_path.rglob(".venv"))


def test_what_the_shell_lacks_is_named_and_not_installed(run, tmp_path):
    result = run("test", IN_NIX_SHELL="impure", MISSING="rich pytest-xdist")
    assert result.returncode == 1
    assert result.stderr.startswith("error: this Nix shell lacks pytest-xdist, rich: add them to pythonCheckInputs")
    assert not list(tmp_path.rglob(".venv"))


def test_outside_the_shell_its_venv_is_left_alone(run, tmp_path):
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/pyvenv.cfg").write_text("home = /nix/store/a-python3/bin\ninclude-system-site-packages = true\n")
    assert "belongs to the Nix shell" in run("test", IN_NIX_SHELL="").stderr
    assert [path.name for path in (tmp_path / ".venv").iterdir()] == ["pyvenv.cfg"]


def test_check_asks_the_builder_where_its_stand_ins_are_missing(toy, compiled, monkeypatch, tmp_path):
    def findings():
        return [*check.check_config(Project.open(toy)), *check.library_findings(Project.open(toy))]

    for name in ("kernels._rust", "kernel_abi_check"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [finding.startswith("cannot be checked without") for finding in findings()] == [True, True]
    (tmp_path / "kernel-builder").write_text('#!/bin/sh\necho "no good" >&2\n[ "$1" = check-config ]\n')
    (tmp_path / "kernel-builder").chmod(0o755)
    assert findings() == ["kernel-builder check-abi: no good"]
