"""The builder's variants, on their way through a loopback Hub to users."""

import json
import re
import shutil
import sys

import pytest

from hub_kernels.project import Project
from hub_kernels.publish import OLDEST_CLIENT

# The builds are for the CPU, and the loader goes by the backend that torch was built for.
AS_CPU_TORCH = "import torch; torch.version.cuda = None\n"
KERNELS_BENCHMARK = """
import sys
from importlib.metadata import entry_points

sys.argv = ["kernels", "benchmark", ".", "--iterations", "2", "--warmup", "0", "--output", {output!r}]
entry_points(group="console_scripts")["kernels"].load()()
"""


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


@pytest.mark.about("kernel-lab")
def test_the_oldest_client_publishes(run, hub, repo, built, environments, tmp_path):
    assert (environments / f"oldest-hub-client/huggingface_hub-{OLDEST_CLIENT}.0.dist-info").exists()
    folder = shutil.copytree(built / "kernel-lab", tmp_path / "kernel-lab")
    variables = hub.environment(tmp_path) | {"PYTHONPATH": f"{environments / 'oldest-hub-client'}:{repo / 'scripts'}"}
    run(sys.executable, "-m", "hub_kernels", "publish", folder, "--repo-id", "someone/lab", **variables)
    assert any(path.endswith(".abi3.so") for path in hub.files("someone/lab", "v1"))
