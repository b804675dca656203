"""The FP8 kernel's tests that need transformers, on its newest release, and that kernel together with hydra."""

import os
import shutil
import sys
from functools import partial
from xml.etree import ElementTree

import pytest

NAME = "blockwise-fp8-producers"

pytestmark = pytest.mark.about(NAME)


@pytest.fixture
def folder(built, tmp_path):
    """A copy, since Python would leave bytecode in the build that other tests upload."""
    return shutil.copytree(built / NAME, tmp_path / NAME)


@pytest.fixture
def python(run, environments, folder):
    def python(*arguments, paths):
        (variant,) = folder.glob("build/torch*-cpu-*")
        path = os.pathsep.join(map(str, [environments / "transformers", *paths]))
        program = environments / "locked/bin/python"
        return run(program, "-P", *arguments, cwd=folder, KERNEL_VARIANT=variant, PYTHONPATH=path)

    return python


def test_fp8_models_run_on_the_kernel(run, python, folder, environments, tmp_path):
    extras = tmp_path / "extras"
    install = partial(run, "uv", "pip", "install", "--python", environments / "locked", "--target", extras)
    install("--no-deps", "accelerate", "peft")
    report = tmp_path / "report.xml"
    files = sorted(folder.glob("tests/test_transformers*.py"))
    python("-m", "pytest", *files, "-q", "-m", "not gpu", "--junitxml", report, paths=[extras])
    cases = list(ElementTree.parse(report).iter("testcase"))
    assert [(case.get("name"), skip.text) for case in cases for skip in case.iter("skipped")] == []
    assert {case.get("classname").rpartition(".")[2] for case in cases} == {file.stem for file in files}


def test_hydra_still_decodes_from_the_latent_cache(run, python, folder, repo, tmp_path):
    """CI may have left out hydra's build, so this makes one. There is nothing in it to compile."""
    hydra = shutil.copytree(repo / "hydra", tmp_path / "hydra", ignore=shutil.ignore_patterns("build", "__pycache__"))
    run(sys.executable, "-m", "hub_kernels", "build", hydra)
    script = repo / ".ci/tests/callers/fp8_with_hydra.py"
    printed = python(script, hydra / "build/torch-cuda", paths=[folder / "tests"])
    assert printed.count("is right") == 4
