"""Whatever a build.toml holds, every command takes it or refuses it in one line."""

import json
import re

import pytest
import tomlkit
import torch
from kernels import get_local_kernel

from hub_kernels.project import Project

COMMANDS = ["build"], ["check"], ["test"], ["bench"], ["wheel", "toy-op"], ["publish", "toy-op"], ["owner", "acme"]
NOARCH = "[torch-noarch]"


def refusal(result):
    assert (result.status, result.out) == (1, "")
    (line,) = result.err.splitlines()
    assert "build.toml" in line and len(line) < 500
    return line


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = true", "`version` in [general] must be an integer from 0"),
        ("version = 1", "version = -1", "got -1"),
        ("version = 1", "version = 1.0", "got 1.0"),
        ("version = 1", 'version = "1"', "got '1'"),
        pytest.param("version = 1", f"version = {'9' * 400}", "`version` in [general]", id="400 digits"),
        pytest.param("version = 1", f"version = 0x{'f' * 9000}", "`version` in [general]", id="too long to print"),
        ("version = 1", "", "[general] needs `version`"),
        ('"toy-op"', '"../toy"', "`name` in [general] must be"),
        ('["cpu", "cuda"]', "[1, 2]", "`backends` in [general] must be a list with some of"),
        ('["cpu", "cuda"]', '["cpu", "../../x"]', "`backends`"),
        ('["cpu", "cuda"]', "[]", "`backends`"),
        ('/toy-op"', '/toy-op"\nbranch = "a b"', "`branch` in [general.hub] must be a branch name"),
        ('/toy-op"', '/toy-op"\nbranch = "a..b"', "`branch`"),
        (NOARCH, "[[torch-noarch]]", "`torch-noarch` in the top level must be a table"),
        (NOARCH, "", "needs either a [torch] or a [torch-noarch]"),
        (NOARCH, f"{NOARCH}\n[torch]", "needs either a [torch] or a [torch-noarch]"),
        (NOARCH, f'{NOARCH}\npyext = "py"', "`pyext` in [torch-noarch] must be a list of strings"),
        (NOARCH, f"{NOARCH}\ncuda_capabilities = [8.0]", "`cuda_capabilities`"),
        (NOARCH, f'{NOARCH}\ncuda_capabilities = ["sm_80"]', "`cuda_capabilities`"),
        (NOARCH, f'{NOARCH}\ncuda-capabilities = ["8.0"]', "spelled `cuda_capabilities`"),
        (NOARCH, f'{NOARCH}\n[kernel."two\\nlines"]', "needs `backend`"),
        ("[general]", "[general", "cannot read"),
        pytest.param(NOARCH, f"a = {'[' * 20_000}", "nested too deeply", id="deep"),
        pytest.param(NOARCH, "#" * 70_000, "larger than the limit of 64 KiB", id="large"),
    ],
)
def test_a_bad_config_is_refused_and_nothing_is_made(tool, toy, edit, old, new, message):
    edit(toy / "build.toml", old, new)
    before = (toy / "build.toml").read_bytes()
    for command in COMMANDS:
        assert message in refusal(tool(*command))
    assert not (toy / "build").exists() and (toy / "build.toml").read_bytes() == before


def keys(table, path=()):
    for key, value in table.items():
        yield *path, key
        if isinstance(value, dict):
            yield from keys(value, (*path, key))


@pytest.mark.parametrize("wrong", [True, 1.5, [[]], [{"a": 1}], "\0"])
def test_every_key_that_the_tool_reads_has_its_type_checked(tool, toy, compiled, wrong):
    config = Project.open(toy).config
    config["general"] |= {"python-depends": [], "upstream": "", "source": ""}
    config["general"]["hub"]["branch"] = "v1"
    config["torch"] |= {"pyext": [], "include": [], "cxx-flags": [], "stable-abi": {"cpu": "2.11"}}
    config["kernel"]["cuda"] |= {"cuda-flags": [], "cuda-minver": "12.8"}
    left_to_the_builder = "edition", "depends"
    for *parents, key in keys(config):
        spoiled = table = json.loads(json.dumps(config))
        for parent in parents:
            table = table[parent]
        table[key] = wrong
        (toy / "build.toml").write_text(tomlkit.dumps(spoiled))
        if key not in left_to_the_builder:
            blamed = "stable-abi" if "stable-abi" in parents else key
            assert f"`{blamed}` in " in refusal(tool("build"))


@pytest.mark.parametrize(("file", "command"), [("library.toml", ["build"]), ("wheel.toml", ["wheel", "toy-op"])])
def test_an_endless_config_is_refused(tool, toy, file, command):
    (toy / file).symlink_to("/dev/zero")
    assert re.fullmatch(f"error: cannot read .*{file}: it is larger than the limit.*\n", tool(*command).err)


@pytest.mark.skipif(not torch.version.cuda, reason="The loader checks the GPU only with a CUDA build of torch.")
@pytest.mark.parametrize("kernel", ["hydra", "natten"])
def test_the_loader_takes_the_attention_kernels_from_ampere_on(tool, toy, repo, edit, monkeypatch, kernel):
    """The toy stands in for the kernel, with its declaration."""
    assert tool("build").status == 0
    declared = Project.open(repo / kernel).noarch_capabilities("cuda")
    edit(toy / "build.toml", NOARCH, f"{NOARCH}\ncuda_capabilities = {json.dumps(declared)}")
    assert tool("build").out.startswith("toy-op: built")
    assert tool("build").out.startswith("toy-op: up to date")
    assert tool("build", "--backend", "cpu").status == 0

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for capability in (7, 0), (7, 5):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda capability=capability: capability)
        with pytest.raises(RuntimeError, match="does not support the current device"):
            get_local_kernel(toy)
        assert get_local_kernel(toy, backend="cpu").double(1) == 2
    for capability in (8, 0), (8, 9), (9, 0), (10, 3), (11, 0), (12, 1), (15, 0):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda capability=capability: capability)
        assert get_local_kernel(toy).double(1) == 2
