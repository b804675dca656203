"""The builder's variants, on their way through a loopback Hub to users."""

import json
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from loopback_hub import serving

from hub_kernels.project import Project

# The builds are for the CPU, and the loader goes by the backend that torch was built for.
AS_CPU_TORCH = "import torch; torch.version.cuda = None\n"
KERNELS_BENCHMARK = """
import sys
from importlib.metadata import entry_points

sys.argv = ["kernels", "benchmark", ".", "--iterations", "2", "--warmup", "0", "--output", {output!r}]
entry_points(group="console_scripts")["kernels"].load()()
"""


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def test_publish_uploads_what_the_builder_would_and_the_card_and_the_benchmark_run(run, hub, built, kernel, tmp_path):
    folder = shutil.copytree(built / kernel, tmp_path / kernel)  # Other workers read the original.
    variables = hub.environment(tmp_path)
    repo_id = Project.open(folder).general["hub"]["repo-id"]
    run("kernel-builder", "upload", folder, "--repo-id", "builder/kernel", **variables)
    run(sys.executable, "-m", "hub_kernels", "publish", folder, **variables)
    # To a noarch kernel, `publish` has added the CUDA variant.
    ours = {path: data for path, data in hub.files(repo_id, "v1").items() if not path.startswith("build/torch-cuda/")}
    assert ours == hub.files("builder/kernel", "v1")
    assert hub.files(repo_id, "main") == hub.files("builder/kernel", "main")

    card = hub.files(repo_id, "main")["README.md"].decode()
    (example,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    output = str(tmp_path / "benchmark.json")
    run(
        sys.executable,
        "-P",
        "-c",
        AS_CPU_TORCH + example + KERNELS_BENCHMARK.format(output=output),
        cwd=folder,
        **variables,
    )
    assert any(request.startswith(f"GET /kernels/{repo_id}/resolve/") for request in hub.requests)
    results = json.loads((tmp_path / "benchmark.json").read_text())["results"]
    assert len(results) >= 2 and all(result.get("verified") or kernel == "overhead-mre" for result in results)


def test_the_builders_ci_test_runs_tests_on_what_nix_sees(run, built, kernel, tmp_path):
    (variant,) = shutil.copytree(built / kernel / "build", tmp_path / "build").glob("torch*-cpu*")
    variables = {"PYTHONPATH": variant, "LOCAL_KERNELS": f"owner/{kernel}={variant.parent}"}
    arguments = [str(built / "sources" / kernel / "tests"), "-m", "kernels_ci", "-p", "no:cacheprovider", "-q"]
    arguments += ["-k", "not interpreter"]  # A CPU torch comes without Triton.
    code = f"{AS_CPU_TORCH}import pytest, sys; sys.exit(pytest.main({arguments}))"
    assert int(re.search(r"(\d+) passed", run(sys.executable, "-c", code, **variables))[1]) >= 5


def test_transformers_takes_hydra_from_the_hub(run, hub, built, tmp_path):
    """With the locked torch, and the older `kernels` that transformers needs."""
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    folder, variables, cache = built / "hydra", hub.environment(tmp_path), Path(sys.prefix).parent
    copy = shutil.copytree(folder, tmp_path / "hydra")  # `publish` builds in it
    run(sys.executable, "-m", "hub_kernels", "publish", copy, "--repo-id", "someone/hydra", **variables)
    variables |= {"HYDRA_REPO": "someone/hydra", "SMOLLM2": model, "KERNEL_VARIANT": copy / "build/torch-cuda"}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The newer huggingface_hub has one.
    # With any of these, `kernels` 0.16 writes a User-Agent that its HTTP client refuses. It goes to the loopback Hub.
    variables |= dict.fromkeys(["HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK"])
    python = partial(run, cache / "locked/bin/python", "-P", cwd=copy, PYTHONPATH=cache / "transformers", **variables)
    tests = "tests/test_transformers.py", "tests/test_resident_transformers.py"
    assert re.search(r"\d+ passed, \d+ deselected", python("-m", "pytest", *tests, "-q", "-m", "not gpu"))
    assert "73914" in python("example_generate.py", model)
    assert any(request.startswith("GET /kernels/someone/hydra/resolve/") for request in hub.requests)
