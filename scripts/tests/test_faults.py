"""Whatever goes wrong, the tool gives the right result or a one-line cause, and no half-written build loads."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from kernels import get_local_kernel

from hub_kernels import toolchain
from hub_kernels.check import CHECKS
from hub_kernels.project import Project

INIT = "torch-ext/toy_op/__init__.py"
BUILD = "build", "--backend", "cpu"

# Dies, with no chance to clean up, at the given call of a method of Path.
KILLED = """
import os, signal, sys
from pathlib import Path
from hub_kernels.build import build
from hub_kernels.project import Project

folder, method, count = sys.argv[1:]
original, calls = getattr(Path, method), []

def dying(*arguments):
    calls.append(arguments)
    if len(calls) == int(count):
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments)

setattr(Path, method, dying)
build(Project.open(Path(folder)), "cpu")
"""


def one_line(result):
    assert result.status == 1
    (line,) = (line for line in result.err.splitlines() if not line.startswith("Compiling"))
    return line


def test_two_processes_build_once(toy, compiled):
    command = [sys.executable, "-m", "hub_kernels", *BUILD]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(run.communicate()[0].splitlines()[0] for run in runs) == ["toy-op: built", "toy-op: up to date"]
    assert get_local_kernel(toy, backend="cpu").times(2) == 4


@pytest.mark.parametrize(
    ("method", "count", "left"), [("write_bytes", 1, 6), ("write_bytes", 3, 6), ("rename", 1, 6), ("rename", 2, None)]
)
def test_a_killed_build_leaves_the_old_one_or_none(tool, toy, edit, method, count, left):
    tool(*BUILD)
    edit(toy / INIT, "x + x", "x * x")
    assert subprocess.run([sys.executable, "-c", KILLED, toy, method, str(count)]).returncode == -9
    if left:
        assert get_local_kernel(toy, backend="cpu").double(3) == left
    else:
        with pytest.raises(FileNotFoundError):
            get_local_kernel(toy, backend="cpu")
    assert tool(*BUILD).status == 0
    assert get_local_kernel(toy, backend="cpu").double(3) == 9
    assert [path.name for path in (toy / "build").iterdir()] == ["torch-cpu"]


def test_a_killed_compiler_leaves_no_object_for_the_next_build(tool, toy, compiled, monkeypatch):
    compiler, flag = Path("my c++").absolute(), Path("die").absolute()
    compiler.write_text(
        f'#!/bin/bash\nif [ -e "{flag}" ] && [ "$1" != --version ]; then echo half > "${{@: -1}}"; kill -9 $$; fi\n'
        'exec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    flag.touch()
    assert one_line(tool(*BUILD)).endswith("was killed by signal 9")
    assert not (toy / "build").exists()
    flag.unlink()
    assert tool(*BUILD).status == 0
    assert get_local_kernel(toy, backend="cpu").times(2) == 4


@pytest.mark.parametrize("command", [BUILD, ["test"], ["bench"], ["wheel", "toy-op"]])
def test_a_missing_compiler(tool, toy, compiled, monkeypatch, command):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(toolchain, "find_cuda", lambda: pytest.fail("nvcc is fetched in vain"))
    assert one_line(tool(*command)) == "error: the C++ compiler 'c++' is not on the PATH: install g++, or set CXX"
    assert not (toy / "build").exists()


def test_missing_python_headers(tool, compiled, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setattr(toolchain, "find_cuda", lambda: pytest.fail("nvcc is fetched in vain"))
    for command in BUILD, ["bench"]:
        assert "has no Python.h" in one_line(tool(*command))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8-sig", "\r\n")])
def test_a_config_from_windows_builds(tool, toy, encoding, newline):
    config = toy / "build.toml"
    config.write_text(config.read_text(), encoding=encoding, newline=newline)
    assert tool(*BUILD).status == 0
    assert get_local_kernel(toy, backend="cpu").double(3) == 6
    findings = list(CHECKS["config"](Project.open(toy)))
    assert ["byte order mark" in finding for finding in findings] == [True] * (encoding == "utf-8-sig")


def test_a_config_in_utf16(tool, toy):
    (toy / "build.toml").write_text((toy / "build.toml").read_text(), encoding="utf-16")
    assert "it must be TOML, in UTF-8" in one_line(tool(*BUILD))
