"""The README's first command, on a machine with a bare Python 3.11, a C++ compiler, and neither uv nor nvcc."""

import os
import re
import shutil
from pathlib import Path

import pytest

from hub_kernels.project import cache_folder


@pytest.fixture
def checkout(run, repo, environments):
    """A fresh one, but for the `.venv` of an earlier run, which takes pip minutes to fill."""
    folder = environments / "first-command"
    folder.mkdir(exist_ok=True)
    run("find", folder, "-mindepth", "1", "-maxdepth", "1", "!", "-name", ".venv", "-exec", "rm", "-r", "{}", "+")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=repo).split("\0")
    for name in (name for name in listed if (repo / name).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(repo / name, folder / name)
    return folder


@pytest.mark.skipif(Path("/usr/local/cuda").exists(), reason="The tool would take this machine's nvcc.")
def test_the_first_command_works_the_first_time(run, repo, environments, checkout, tmp_path):
    path = os.pathsep.join([str(environments.parent / "python-3.11/bin"), os.defpath])
    assert not shutil.which("uv", path=path) and not shutil.which("nvcc", path=path)
    cache = tmp_path / "cache/hub-kernels"
    cache.mkdir(parents=True)
    (cache_folder() / "objects").mkdir(parents=True, exist_ok=True)
    (cache / "objects").symlink_to(cache_folder() / "objects")  # They take minutes to compile.
    variables = dict.fromkeys(["PYTHONPATH", "HUB_KERNELS_ROOT", "CUDA_HOME"])
    variables |= {"PATH": path, "XDG_CACHE_HOME": cache.parent, "PIP_NO_CACHE_DIR": "1"}

    command = re.search(r"```sh\n(.*)", (repo / "README.md").read_text())[1]
    table = run("bash", "-c", command, cwd=checkout, **variables)

    assert all(f"\n {config.parent.name} " in table for config in repo.glob("*/build.toml")), table
    assert "python 3.11." in table
    (installer,) = cache.glob("cuda-*/nvidia_cuda_nvcc-*/INSTALLER")
    assert installer.read_text() == "pip\n"
