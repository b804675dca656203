"""Wheels, and the tool itself, installed where no checkout is in sight."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from hub_kernels.project import cache_folder

OUTSIDE = {"PYTHONPATH": None, "HUB_KERNELS_ROOT": None}
USES = """
import torch, blockwise_fp8_producers, hydra, kernel_lab, overhead_mre

x = torch.full((1, 1, 2, 128), 448.0, dtype=torch.bfloat16)
overhead_mre.guard_loop(x, 2)
print(hydra.hydra(x, x, x).mean().item(), kernel_lab.vector_add(x, x).mean().item())
print(blockwise_fp8_producers.quantize_fp8_block128_bf16(x)[1].mean().item())
"""
NATTEN = """
import importlib.metadata, importlib.util, shutil, torch, natten
from natten.functional import na2d

assert not importlib.util.find_spec("kernels") and not any(map(shutil.which, ["cc", "gcc", "c++", "nvcc"]))
assert importlib.metadata.version("natten") == natten.__version__  # how transformers 4 finds it
zeros, values = torch.zeros(1, 4, 4, 1, 8), torch.arange(4.0).view(1, 4, 1, 1, 1).expand(1, 4, 4, 1, 8)
print(natten.__version__, [round(x, 4) for x in na2d(zeros, zeros, values, 3)[0, :, 0, 0, 0].tolist()])
"""


@pytest.fixture
def install(run):
    """Leaves an environment with these packages, what they ask for, and nothing else. It is kept, to save time."""

    def install(name, *packages, again):
        environment = Path(sys.prefix).with_name(name)
        run("uv", "venv", "--allow-existing", "--python", sys.executable, environment)
        run("uv", "pip", "install", "--python", environment, "--exact", "--reinstall-package", again, *packages)
        return environment / "bin"

    return install


def test_the_kernels_wheels(run, repo, install, tmp_path):
    def wheel(kernel, *flags):
        return tmp_path / run(sys.executable, "-m", "hub_kernels", "wheel", repo / kernel, *flags).splitlines()[-1]

    # The torch of this Python, since a compiled wheel needs the same major version of CUDA.
    torch = f"torch=={version('torch')}"
    python = install("wheels", wheel("natten"), torch, again="hub-kernels-natten") / "python"
    assert run(python, "-c", NATTEN, PATH="", **OUTSIDE) == "0.21.7 [1.0, 1.0, 2.0, 2.0]\n"

    others = [wheel(c.parent.name, "--backend", "cpu") for c in repo.glob("*/build.toml") if c.parent.name != "natten"]
    run("uv", "pip", "install", "--python", python, *others)
    assert run(python, "-c", USES, PATH="", **OUTSIDE).split() == ["448.0", "896.0", "1.0"]


@pytest.mark.xdist_group("one environment")
@pytest.mark.parametrize(
    ("origin", "kernel"),
    [
        pytest.param("wheel", "overhead-mre", marks=pytest.mark.about("packaging")),  # It bundles every kernel.
        ("git", "hydra"),
    ],
)
def test_the_installed_tool_builds_in_the_users_cache(run, repo, install, tmp_path, origin, kernel):
    if origin == "wheel":
        run("uv", "build", "--wheel", "--out-dir", "dist", repo)
        (package,) = tmp_path.glob("dist/*.whl")
    else:
        package = f"hub-kernels @ git+{repo.as_uri()}"
    tool = install("installed", package, again="hub-kernels") / "hub-kernels"
    (site,) = tool.parents[1].glob("lib/*/site-packages")
    assert not (site / "hydra").exists() and not list(site.glob("hub_kernels/bundled/*/build"))

    cache = tmp_path / "a cache/hub-kernels"
    cache.mkdir(parents=True)
    for kept in (*cache_folder().glob("cuda-*"), *cache_folder().glob("objects")):  # too slow to make again
        (cache / kept.name).symlink_to(kept)
    variables = OUTSIDE | {"XDG_CACHE_HOME": cache.parent}
    run(tool, "bench", kernel, "--json", "out.json", **variables)
    assert {row["kernel"] for row in json.loads((tmp_path / "out.json").read_text())["rows"] if row["us"]} == {kernel}
    # One file shows that the tool finds the tests. All of them have run on this torch already.
    selection = "-k", "cpu and (test_semantics or test_operators)", "-m", "kernels_ci"
    assert " passed" in run(tool, "test", kernel, *selection, PYTEST_ADDOPTS="-n 0", **variables)
    assert len(list(cache.glob(f"*/{kernel}/build/*/metadata.json"))) == 1
    assert not list(site.glob("hub_kernels/bundled/*/build"))
