"""Compiled kernels, on the toy."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from kernels import get_local_kernel

from hub_kernels import toolchain
from hub_kernels.check import CHECKS
from hub_kernels.errors import ToolError
from hub_kernels.project import Project
from hub_kernels.recipe import Recipe

pytestmark = pytest.mark.usefixtures("compiled")
needs_cuda_torch = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")


def build(tool, backend="cpu"):
    """The variant, and the files that were compiled for it."""
    result = tool("build", "--backend", backend)
    assert result.status == 0, result.err
    units = sorted(line.rpartition("/")[2] for line in result.err.splitlines() if line.startswith("Compiling"))
    return Path(result.out.splitlines()[-1]), units


def as_release(variant):
    metadata = json.loads((variant / "metadata.json").read_text())
    del metadata["compiled-from"]
    (variant / "metadata.json").write_text(json.dumps(metadata))


def test_only_what_changed_is_compiled_and_both_builds_load(tool, toy, edit):
    variant, units = build(tool)
    assert variant.name.startswith("torch-stable-abi211-cpu-")
    assert units == ["binding.cpp", "factor.cpp"]
    old = get_local_kernel(toy, backend="cpu")
    assert tool("build", "--backend", "cpu").out.startswith("toy-op: up to date")
    edit(toy / "csrc/include/factor.h", "2", "3")
    assert build(tool)[1] == ["binding.cpp", "factor.cpp"]  # the binding, for its new namespace
    assert (old.times(7), get_local_kernel(toy, backend="cpu").times(7)) == (14, 21)
    edit(toy / "torch-ext/toy_op/__init__.py", "times =", "times  =")
    assert build(tool)[1] == ["binding.cpp"]
    (library,) = variant.glob("*.so")
    library.unlink()
    assert build(tool)[1] == []
    assert library.exists()


def test_a_failed_build_leaves_the_last_one(tool, toy, edit):
    variant, _ = build(tool)
    before = (variant / "metadata.json").read_bytes()
    edit(toy / "build.toml", ', "csrc/include/factor.h"', "")
    result = tool("build", "--backend", "cpu")
    assert result.status == 1
    assert "cannot compile csrc/factor.cpp" in result.err and "lists in `src`" in result.err
    assert (variant / "metadata.json").read_bytes() == before


def test_a_release_is_kept_until_a_source_is_edited(tool, toy):
    as_release(build(tool)[0])
    assert tool("build", "--backend", "cpu").out.startswith("toy-op: up to date")
    os.utime(toy / "csrc/factor.cpp", (time.time() + 5,) * 2)
    assert "Replacing the Nix build" in tool("build", "--backend", "cpu").err


def test_unused_objects_leave_the_cache(tool, tmp_path):
    old = tmp_path / "a cache/hub-kernels/objects/old.o"
    old.parent.mkdir(parents=True)
    old.touch()
    os.utime(old, (0, 0))
    build(tool)
    assert len(list(old.parent.iterdir())) == 2 and not old.exists()


@needs_cuda_torch
def test_cuda_is_compiled_for_every_declared_architecture(tool, toy, monkeypatch):
    variant, units = build(tool, "cuda")
    assert units == ["binding.cpp", "factor.cu"]
    assert get_local_kernel(variant, check_arch=False).times(1) == 5
    assert json.loads((variant / "metadata.json").read_text())["backend"]["archs"] == ["8.0", "8.9", "9.0a", "12.0+PTX"]
    library = next(variant.glob("*.so")).read_bytes()
    assert all(f"-arch sm_{name} ".encode() in library for name in ("80", "89", "90a", "120"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.9")
    assert build(tool, "cuda")[1] == []
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6")
    assert build(tool, "cuda")[1] == ["binding.cpp", "factor.cu"]


@pytest.mark.parametrize(
    ("cuda", "gpus", "wanted"),
    [
        ("13.0", [(8, 6)], ["8.0"]),
        ("13.0", [(9, 0), (8, 9)], ["8.9", "9.0a"]),
        ("13.0", [(12, 1)], ["12.0+PTX"]),
        ("13.0", [(7, 5)], ["8.0", "8.9", "9.0a", "12.0+PTX"]),
        ("12.6", [], ["8.0", "8.9", "9.0a"]),
    ],
)
def test_architectures_follow_the_machine(toy, monkeypatch, cuda, gpus, wanted):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
    assert Recipe.of(Project.open(toy), "cuda").capabilities == wanted


@needs_cuda_torch
def test_an_arch_list_is_held_to_what_the_code_serves(toy, edit, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5 8.6;9.0")
    assert Recipe.of(Project.open(toy), "cuda").capabilities == ["8.6", "9.0a"]
    edit(toy / "build.toml", '"8.0", "8.9", "9.0a", "12.0+PTX"', '"9.0a"')
    assert Recipe.of(Project.open(toy), "cuda").capabilities == ["9.0a"]
    for value, message in (("7.5", "has nothing that a kernel for 9.0a"), ("Hopper", "'Hopper' is not like")):
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", value)
        with pytest.raises(ToolError, match=f"^TORCH_CUDA_ARCH_LIST:? {message}"):
            Recipe.of(Project.open(toy), "cuda")


def test_without_the_stable_abi_the_variant_names_torch(toy, edit):
    edit(toy / "build.toml", 'stable-abi = "2.11"', 'stable-abi = { cuda = "2.11" }')
    major, minor, *_ = torch.__version__.split(".")
    assert Recipe.of(Project.open(toy), "cpu").variant.startswith(f"torch{major}{minor}-")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("csrc/factor.cpp", "csrc/typo.cpp", "`src` lists csrc/typo.cpp, which is not a file"),
        ("csrc/factor.cpp", "../toy-op/csrc/factor.cpp", "which is not a file in"),
        ("csrc/factor.cpp", "csrc/factor.cu", "is CUDA code, in a section of the cpu backend"),
        ('["csrc/include"]', '"csrc/include"', "`include` in [kernel.cpu] must be a list of strings"),
        ('backend = "cpu"', 'backend = "xpu"', "no [kernel.*] section for cpu"),
        ('"2.11"', '"9.1"', "needs torch 9.1 or later"),
        ('"2.11"', "2.11", "`stable-abi` in [torch] must be a version"),
    ],
)
def test_a_bad_config_builds_nothing(tool, toy, edit, old, new, message):
    edit(toy / "build.toml", old, new)
    result = tool("build", "--backend", "cpu")
    assert result.status == 1
    assert message in result.err
    assert not (toy / "build").exists()


def test_another_compiler_makes_a_build_stale(tool, monkeypatch):
    build(tool)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "'no-such-compiler' is not on the PATH" in tool("build", "--backend", "cpu").err


def test_nvcc_is_installed_once_and_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    statuses, commands = [1, 0], []

    def install(command, **options):
        commands.append(command)
        command[command.index("--target") + 1].mkdir()
        return subprocess.CompletedProcess(command, statuses.pop(0), "", "no network")

    monkeypatch.setattr(subprocess, "run", install)
    monkeypatch.setattr("shutil.which", lambda name: None)
    with pytest.raises(ToolError, match="set CUDA_HOME"):
        toolchain._download("13.0.2")
    assert toolchain._download("13.0.2") == toolchain._download("13.0.2") == tmp_path / "hub-kernels/cuda-13.0.2"
    assert [command[-1] for command in commands] == ["cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.2"] * 2


@pytest.mark.parametrize("uv", [None, "exit 127", "echo uv 1.0"])
def test_nvcc_comes_from_a_uv_that_works_or_from_pip_which_is_never_imported(tmp_path, uv):
    """Looking pip up as a module is enough to break setuptools, and with it torch's `cpp_extension`."""
    (tmp_path / "pip").mkdir()
    (tmp_path / "pip/__init__.py").touch()
    (tmp_path / "pip/__main__.py").write_text("import os, sys\nos.makedirs(sys.argv[-2] + '/from pip')")
    if uv:
        (tmp_path / "uv").write_text(f'#!/bin/sh\n{uv}\n[ "$1" = --version ] || /bin/mkdir -p "$7/from uv"')
        (tmp_path / "uv").chmod(0o755)
    code = """
from hub_kernels import toolchain
(made,) = toolchain._download("0.0").iterdir()
import setuptools
print(made.name)
"""
    path = os.pathsep.join([str(tmp_path), str(Path(toolchain.__file__).parents[1])])
    variables = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": path}
    printed = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert printed == ("from uv\n" if uv == "echo uv 1.0" else "from pip\n")


def test_an_equal_installation_elsewhere_compiles_nothing(tool, toy, tmp_path, monkeypatch):
    variant, _ = build(tool)
    shutil.rmtree(variant)
    (tmp_path / "include").symlink_to(toolchain.find_python_headers())
    monkeypatch.setattr(toolchain, "find_python_headers", lambda: tmp_path / "include")
    assert build(tool)[1] == []
    shutil.rmtree(variant)
    monkeypatch.setattr("torch.version.git_version", "another torch")
    assert build(tool)[1] == ["binding.cpp", "factor.cpp"]


@pytest.mark.skipif(sys.platform != "linux", reason="manylinux")
def test_the_abi_check(tool, toy, edit):
    pytest.importorskip("kernel_abi_check")
    edit(toy / "build.toml", '"cpu", "cuda"', '"cpu"')
    assert list(CHECKS["ABI"](Project.open(toy))) == []
    declarations = 'extern "C" { int PyGen_New(), PyType_GetName(), pthread_clockjoin_np(); }\n'
    edit(
        toy / "csrc/factor.cpp",
        "int factor() {",
        declarations + "int factor() { PyGen_New(); PyType_GetName(); pthread_clockjoin_np();",
    )
    assert sorted(finding.partition(": ")[2] for finding in CHECKS["ABI"](Project.open(toy))) == [
        "PyGen_New is not in Python's stable ABI",
        "PyType_GetName is not in Python's stable ABI before 3.11",
    ]
    as_release(build(tool)[0])
    assert "pthread_clockjoin_np needs GLIBC" in "\n".join(CHECKS["ABI"](Project.open(toy)))


def test_a_listed_registration_header_is_found(toy, edit):
    edit(toy / "build.toml", '"torch-ext/binding.cpp"', '"torch-ext/binding.cpp", "torch-ext/registration.h"')
    assert "must not list registration.h" in "\n".join(CHECKS["layout"](Project.open(toy)))


def test_a_declared_library_is_the_last_line_and_follows_its_sources(tool, toy, edit):
    def library():
        result = tool("build", "--backend", "cpu")
        *_, variant, last = result.out.splitlines()
        assert Path(variant).parent == toy / "build" and not list(Path(variant).parent.rglob("toy_fixed*"))
        return Path(last)

    (toy / "library.toml").write_text('namespace = "toy_fixed"')
    first = library().stat()
    assert library().stat().st_ino == first.st_ino
    library().write_bytes(b"cut short")
    assert library().stat().st_size == first.st_size
    edit(toy / "csrc/include/factor.h", "2", "7")
    torch.ops.load_library(library())
    assert torch.ops.toy_fixed.times(3) == 21


@pytest.mark.parametrize("text", ["", "namespace = 3", 'namespace = "a b"', 'namespace = "../a"', "namespace"])
def test_a_bad_namespace_builds_nothing(tool, toy, text):
    (toy / "library.toml").write_text(text)
    result = tool("build")
    assert result.status == 1 and "library.toml" in result.err
    assert not (toy / "build").exists() and not (toy / "lib").exists()
