"""Other projects' models, unmodified and from their own packages, on natten and on its plain reference.

They run on a GPU if there is one. CALLERS names another folder for what `.ci/setup` installs for them, and then they
run on this Python and not on the locked one.
"""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from hub_kernels.build import build
from hub_kernels.project import Project
from hub_kernels.wheels import build_wheel

PACKAGES = Path(os.environ.get("CALLERS") or Path(sys.prefix).parent)
PYTHON = sys.executable if os.environ.get("CALLERS") else PACKAGES / "locked/bin/python"
pytestmark = pytest.mark.about("natten")


@pytest.fixture
def wheel(repo, tmp_path):
    """Build natten's wheel, and return the folder that it is unpacked in."""
    with zipfile.ZipFile(build_wheel(Project.open(repo / "natten"), tmp_path, "cpu").path) as archive:
        archive.extractall(tmp_path / "site")
    return tmp_path / "site"


@pytest.fixture
def call(run):
    def call(name, *folders, **variables):
        path = os.pathsep.join(str(PACKAGES / folder) for folder in (*folders, "callers"))
        script = Path(__file__).with_name("callers") / f"run_{name}.py"
        output = run(PYTHON, script, PYTHONPATH=path, HF_HUB_OFFLINE=1, **variables)
        print(name, output)
        return output

    return call


def test_dinat_on_the_wheel(call, wheel):
    assert call("dinat", wheel, "transformers-4.52").startswith("4.52.4 agrees")


def test_dinat_of_transformers_4_57_raises_before_it_reaches_natten(call, wheel):
    assert call("dinat", wheel, "transformers-4.57").startswith("4.57.6 raises in modeling_dinat.py: too many values")


def test_dinat_of_the_newest_transformers_is_refused_for_its_layout(call, wheel):
    output = call("dinat", wheel, "transformers")
    assert "raises in natten: " in output and "heads-first" in output


def test_allin1_on_the_wheel(call, wheel):
    assert call("allin1", wheel).startswith("agrees")


def test_diffusers_takes_the_build_in_place_of_nattens_hub_kernel(call, repo, tmp_path):
    ignored = shutil.ignore_patterns("build", "__pycache__", ".*")
    copy = shutil.copytree(repo / "natten", tmp_path / "natten", ignore=ignored)
    build(Project.open(copy))
    assert call("ltx2", LOCAL_KERNELS=f"shi-labs/natten={copy}").startswith("agrees")
