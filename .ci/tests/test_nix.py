"""The flakes, evaluated offline against a stub of the builder. This proves their wiring, and builds nothing."""

import ast
import json
import shutil
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

# What the builder puts into its development shell, with what those packages bring.
IN_THE_SHELL = {"torch", "triton", "jinja2", "pytest", "kernels", "huggingface-hub", "tomlkit"}


@pytest.fixture
def nix(run, repo, tmp_path):
    (tmp_path / "registry.json").write_text('{"flakes": [], "version": 2}')
    settings = {
        "experimental-features": "nix-command flakes",
        "store": tmp_path / "store",
        "flake-registry": tmp_path / "registry.json",
        "substituters": "",
        "build-users-group": "",
    }
    variables = {"NIX_CONFIG": "\n".join(f"{k} = {v}" for k, v in settings.items()), "XDG_CACHE_HOME": tmp_path}
    stub = shutil.copytree(repo / ".ci/builder-stub", tmp_path / "stub")

    def nix(*command, cwd, stubbed=True):
        flags = ["--offline", "--no-write-lock-file", "--override-input", "kernel-builder", f"path:{stub}"]
        return run(*command, *(flags if stubbed else []), cwd=cwd, **variables)

    return nix


@pytest.fixture
def root(run, repo, tmp_path):
    """The flakes and configs, in a repository, as Nix wants them."""
    for pattern in ("flake.*", "*/flake.*", "*/build.toml"):
        for file in repo.glob(pattern):
            (tmp_path / "root" / file.relative_to(repo)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, tmp_path / "root" / file.relative_to(repo))
    run("git", "init", cwd=tmp_path / "root")
    run("git", "add", ".", cwd=tmp_path / "root")
    return tmp_path / "root"


def check_flake(nix, folder):
    nix("nix-instantiate", "--parse", "flake.nix", cwd=folder, stubbed=False)
    metadata = nix(
        "nix", "flake", "metadata", "--json", "--offline", "--no-update-lock-file", cwd=folder, stubbed=False
    )
    assert json.loads(metadata)["locks"] == json.loads((folder / "flake.lock").read_text())
    nix("nix", "flake", "check", "--no-build", cwd=folder)


def test_the_root_flake(nix, root):
    check_flake(nix, root)
    kernels = sorted(config.parent.name for config in root.glob("*/build.toml"))
    for system in ("x86_64-linux", "aarch64-linux", "aarch64-darwin"):
        listed = nix("nix", "eval", "--json", f".#packages.{system}", "--apply", "builtins.attrNames", cwd=root)
        assert json.loads(listed) == kernels
    assert nix("nix", "eval", "--raw", ".#devShells.x86_64-linux.default.name", cwd=root).endswith("-default")


def test_a_kernels_outputs_from_the_root_and_alone(nix, root, built, kernel):
    def name(attribute, cwd):
        return nix("nix", "eval", "--raw", f".#{attribute}.name", cwd=cwd)

    check_flake(nix, built / kernel)
    assert name(kernel, root) == f"{kernel}-bundle"
    assert name(f"devShells.x86_64-linux.{kernel}", root) == f"{kernel}-default"
    assert name(f"{kernel}.build-and-copy", root) == name("build-and-copy", root / kernel) == f"{kernel}-build-and-copy"


def test_the_check_inputs_cover_the_tests_and_the_tool(nix, repo, built, kernel):
    inputs = set(json.loads(nix("nix", "eval", "--json", ".#ci-test.checkInputs", cwd=built / kernel)))
    tests = list((repo / kernel / "tests").rglob("*.py"))
    own = {file.stem for file in tests} | {file.parent.name for file in tests}
    nodes = [node for file in tests for node in ast.walk(ast.parse(file.read_bytes()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    imported = {name.partition(".")[0] for name in names} - sys.stdlib_module_names - own
    assert {"torch", "kernels"} <= imported <= inputs | {"torch", "triton", "pytest"}

    tool = tomllib.loads((repo / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {Requirement(line).name for line in tool} - inputs - IN_THE_SHELL == {"kernel-abi-check"}
