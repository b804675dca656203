import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from kernels import get_local_kernel

from hub_kernels.build import build as build_kernel
from hub_kernels.project import Project


def build(tool):
    result = tool("build", "--backend", "cpu")
    assert result.status == 0
    state, path = result.out.splitlines()
    return state, Path(path)


def test_the_loader_accepts_a_build(tool, toy):
    state, variant = build(tool)
    assert (state, variant) == ("toy-op: built", toy / "build" / "torch-cpu")
    assert get_local_kernel(toy, backend="cpu").double(torch.ones(1)).item() == 2
    assert build(tool)[0] == "toy-op: up to date"


def test_a_changed_source_gets_a_new_identity(tool, toy, edit):
    old = get_local_kernel(build(tool)[1], backend="cpu")
    edit(toy / "torch-ext/toy_op/__init__.py", "x + x", "x * x")
    new = get_local_kernel(build(tool)[1], backend="cpu")
    assert (old.double(3), new.double(3)) == (6, 9)


def test_deleted_sources_leave_the_build(tool, toy):
    extra = toy / "torch-ext/toy_op/extra.py"
    extra.touch()
    assert (build(tool)[1] / "extra.py").exists()
    extra.unlink()
    assert not (build(tool)[1] / "extra.py").exists()


@pytest.mark.parametrize("name", ["__init__.py", "_ops.py", "metadata.json"])
@pytest.mark.parametrize("text", ["[]", '{"backend": 1}', pytest.param("[" * 100_000, id="deep")])
def test_a_damaged_build_is_repaired(tool, toy, name, text):
    file = build(tool)[1] / name
    whole = file.read_bytes()
    file.write_text(text)
    assert build(tool)[0] == "toy-op: built"
    assert file.read_bytes() == whole


def test_concurrent_builds_build_once(toy):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(build_kernel, [Project.open(toy)] * 8, ["cpu"] * 8))
    assert sum(result.rebuilt for result in results) == 1


def test_a_new_version_reaches_the_metadata(tool, toy, edit):
    build(tool)
    edit(toy / "build.toml", "version = 1", "version = 2")
    assert json.loads((build(tool)[1] / "metadata.json").read_text())["version"] == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["cpu", "cuda"]', '["cuda"]', "--backend cpu: toy-op declares only cuda"),
        ("[torch-noarch]", "[torch]", "compiled kernel"),
    ],
)
def test_a_bad_config_builds_nothing(tool, toy, edit, old, new, message):
    edit(toy / "build.toml", old, new)
    result = tool("build", "--backend", "cpu")
    assert result.status == 1
    assert message in result.err
    assert not (toy / "build").exists()


def test_kernels_by_name_or_folder(tool, toy):
    assert tool("build", "toy-op", toy).out.count("toy-op:") == 1
    result = tool("build", "toy-op", "typo")
    assert (result.status, result.out) == (1, "")
    assert "'typo' is neither one of toy-op" in result.err


def test_the_test_command_reports_pytests_verdict(tool, toy, edit):
    result = tool("test")
    assert result.status == 0
    assert "1 passed" in result.out
    edit(toy / "tests/test_toy.py", "assert", "assert not")
    result = tool("test", "toy-op")
    assert result.status == 1
    assert "tests failed for toy-op" in result.err
    assert "no test was selected" in tool("test", "-k", "nothing").err


def test_the_users_number_of_workers_counts(tool, toy, monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "2")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-n 1")
    test = "import os\ndef test_workers():\n    assert os.environ['PYTEST_XDIST_WORKER_COUNT'] == '1'\n"
    (toy / "tests/test_toy.py").write_text(test)
    assert "1 passed" in tool("test", "toy-op").out


LOADING_WRITES_NOTHING = """
import os, pathlib, kernels

def test_loading():
    variant = pathlib.Path(os.environ["KERNEL_VARIANT"])
    before = {path: path.stat().st_mtime_ns for path in variant.rglob("*")}
    kernels.get_local_kernel(variant)
    assert {path: path.stat().st_mtime_ns for path in variant.rglob("*")} == before
"""


def test_no_worker_writes_into_the_variant_that_the_others_hash(tool, toy, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    monkeypatch.setenv("PYTEST_ADDOPTS", "-n 2")
    (toy / "tests/test_toy.py").write_text(LOADING_WRITES_NOTHING)
    result = tool("test", "toy-op")
    assert result.status == 0 and "1 passed" in result.out, result.out
