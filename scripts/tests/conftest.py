"""The tool is tested on a toy kernel, which also shows that it knows nothing about ours."""

import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from compiled_toy import SECTIONS, SOURCES

from hub_kernels import cli
from hub_kernels.project import cache_folder

REPO = Path(__file__).parents[2]

BUILD_TOML = """
[general]
name = "toy-op"
version = 1
edition = 5
license = "Apache-2.0"
backends = ["cpu", "cuda"]

[general.hub]
repo-id = "someone/toy-op"

[torch-noarch]
"""
PACKAGE = """
__all__ = ["double"]

def double(x):
    return x + x
"""
WORKLOADS = """
import torch
from hub_kernels.bench import Workload, WrongResult

def judge(x):
    def error(out):
        if not torch.equal(out, x * 2):
            raise WrongResult("not twice the input")
        return 0.0
    return error

def workloads(kernel, device, suite):
    peers = {"multiply": lambda x: x * 2, "mistaken": lambda x: x * 3, "broken": lambda x: x.missing}
    peers["other"] = lambda x: x * 4
    for name in ["[bold]small $\\\\x$", "large"][: 2 if suite == "full" else 1]:
        inputs = lambda count: [(torch.randn(2**18, device=device),) for _ in range(count)]
        yield Workload(name, "2^18", inputs, kernel.double, judge, 2**21, ["call"], peers, unjudged=["other"])
"""


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")


@pytest.fixture
def repo():
    return REPO


@pytest.fixture
def toy(tmp_path, monkeypatch):
    folder = tmp_path / "my kernels: a=b" / "toy-op"
    files = {
        "build.toml": BUILD_TOML,
        "torch-ext/toy_op/__init__.py": PACKAGE,
        "benchmarks/workloads.py": WORKLOADS,
        "tests/test_toy.py": "import os\ndef test_variant():\n    assert os.listdir(os.environ['KERNEL_VARIANT'])\n",
        **dict.fromkeys(["CARD.md", "README.md", "example.py"], ""),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for name in ("flake.nix", "flake.lock"):
        shutil.copy(REPO / name, folder)
    monkeypatch.setenv("HUB_KERNELS_ROOT", str(folder.parent))
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.fixture
def tool(monkeypatch, capfd):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hub-kernels", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capfd.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def edit():
    def replace(path, old, new):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    return replace


@pytest.fixture
def compiled(toy, edit, tmp_path, monkeypatch):
    edit(toy / "build.toml", "[torch-noarch]", SECTIONS)
    for name, text in SOURCES.items():
        (toy / name).parent.mkdir(parents=True, exist_ok=True)
        (toy / name).write_text(text)
    toolkits = list(cache_folder().glob("cuda-*"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    cache_folder().mkdir(parents=True)
    for toolkit in toolkits:  # too large to download again
        (cache_folder() / toolkit.name).symlink_to(toolkit)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.fixture
def git():
    def run(folder, *arguments):
        author = "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"
        return subprocess.check_output(["git", *author, *arguments], cwd=folder, text=True).strip()

    return run
