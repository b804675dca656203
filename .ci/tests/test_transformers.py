"""hydra's tests and example that need transformers: on its newest release, with the kernel from a loopback Hub."""

import shutil
import sys
from functools import partial
from xml.etree import ElementTree

import pytest
from huggingface_hub import snapshot_download


@pytest.mark.about("hydra")
def test_transformers_takes_hydra_from_the_hub(run, hub, built, environments, tmp_path):
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    variables = hub.environment(tmp_path)
    folder = shutil.copytree(built / "hydra", tmp_path / "hydra")  # `publish` builds in it.
    run(sys.executable, "-m", "hub_kernels", "publish", folder, "--repo-id", "someone/hydra", **variables)
    variables |= {
        "HYDRA_REPO": "someone/hydra",
        "SMOLLM2": model,
        "KERNEL_VARIANT": folder / "build/torch-cuda",
        "PYTHONPATH": environments / "transformers",
    }
    python = partial(run, environments / "locked/bin/python", "-P", cwd=folder, **variables)

    report = tmp_path / "report.xml"
    python("-m", "pytest", *folder.glob("tests/test_*transformers*.py"), "-q", "-m", "not gpu", "--junitxml", report)
    cases = list(ElementTree.parse(report).iter("testcase"))
    assert [(case.get("name"), skip.text) for case in cases for skip in case.iter("skipped")] == []
    assert any("smollm2" in case.get("name") for case in cases)

    assert "73914" in python("example_generate.py", model)
    assert any(request.startswith("GET /kernels/someone/hydra/resolve/") for request in hub.requests)
