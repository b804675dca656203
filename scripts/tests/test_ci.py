"""What CI skips: the real `.ci/run` and `.ci/passes.py`, in a toy repository where every tool is a stand-in."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPO = Path(__file__).parents[2]
KERNELS = ["hydra", "natten", "overhead-mre"]
TORCH = "environments/newest/lib/python3.11/site-packages/torch-{}.dist-info"
SETUP = """
cache=$XDG_CACHE_HOME
environments=$cache/environments
with() { if [ "${3-}" = .ci/passes.py ]; then "$PYTHON" -S "${@:3}"; else "$cache/tools/bin/stand-in" "${@:2}"; fi; }
with_builder() { with "$@"; }
"""
# It logs its command line, and runs $ACTION if that line contains $TRIGGER.
STAND_IN = """#!/usr/bin/env bash
echo "${0##*/} $*" >>"$XDG_CACHE_HOME/commands"
if [[ -n ${TRIGGER-} && "${0##*/} $*" == *"$TRIGGER"* ]]; then eval "$ACTION"; fi
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CI runs on Linux")


class Checkout:
    def __init__(self, folder, git):
        self.root = folder / "repository"
        self.cache = folder / "cache"
        self.git = git

    def write(self, name, text="changed"):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def commit(self):
        self.git(self.root, "add", ".")
        self.git(self.root, "commit", "-qm", "Change")

    def start(self, *command, **variables):
        variables |= {"PATH": os.environ["PATH"], "PYTHON": sys.executable, "XDG_CACHE_HOME": str(self.cache)}
        return subprocess.run(command, cwd=self.root, env=variables, capture_output=True, text=True)

    def run(self, status=0, **variables):
        """Run CI, and return the commands that it started."""
        (self.cache / "commands").write_text("")
        result = self.start("bash", ".ci/run", **variables)
        assert result.returncode == status, result.stdout + result.stderr
        return (self.cache / "commands").read_text()

    def due(self, **variables):
        """Return the steps that the next run would not skip."""
        result = self.start(sys.executable, "-S", ".ci/passes.py", self.cache, self.cache, "plan", **variables)
        assert result.returncode == 0, result.stderr
        return {line[6:].rpartition(": ")[0] for line in result.stdout.splitlines() if line.startswith("run ")}


@pytest.fixture
def ci(tmp_path, git):
    ci = Checkout(tmp_path, git)
    for name in [*(f"{kernel}/build.toml" for kernel in KERNELS), "hydra/code.py", "README.md"]:
        ci.write(name, "")
    for name in (".ci/run", ".ci/passes.py"):
        ci.write(name, (REPO / name).read_text())
    ci.write(".ci/setup", SETUP)
    (ci.cache / TORCH.format(1)).mkdir(parents=True)
    (ci.cache / "tools/bin").mkdir(parents=True)
    for tool in ("stand-in", "ruff", "clang-format", "lint-imports", "mypy"):
        (ci.cache / "tools/bin" / tool).write_text(STAND_IN)
        (ci.cache / "tools/bin" / tool).chmod(0o755)
    git(ci.root, "init", "-q")
    ci.commit()
    return ci


def test_a_fresh_machine_runs_everything_and_a_fresh_clone_then_only_what_is_quick(ci, git, tmp_path):
    first = ci.run()
    assert all(f"scripts/run {command} {kernel}" in first for command in ("check", "test") for kernel in KERNELS)
    assert f"{' '.join(KERNELS)} --test" in first and "pytest .ci/tests" in first
    assert "--deselect" not in first and "--without" not in first

    git(tmp_path, "clone", "-q", ci.root, "clone")
    ci.root = tmp_path / "clone"
    second = ci.run()
    assert all(quick in second for quick in ("ruff", "mypy", "lint-imports", "scripts/run test overhead-mre"))
    assert "--deselect=scripts/tests/test_native.py" in second
    assert not any(slow in second for slow in ("run check", "run test hydra", "real_builder", ".ci/tests"))


def test_a_change_to_one_kernel_runs_that_kernel(ci):
    ci.run()
    ci.write("hydra/code.py")
    ci.commit()
    commands = ci.run()
    assert all(part in commands for part in ("check hydra", "test hydra", "built hydra --test", "--without=natten"))
    assert not any(part in commands for part in ("test natten", "--without=hydra", "--without=packaging", "hydras_"))
    assert ci.due() == set()


def test_each_input_reaches_the_steps_that_depend_on_it(ci):
    everything = ci.due()
    ci.run()

    def starting(*prefixes):
        return {step for step in everything if step.startswith(prefixes)}

    examples = starting("tool scripts/tests/test_repository.py::test_the_examples_of_the_shared_pages")
    expected = dict.fromkeys(["scripts/run", "requirements/locked.txt", ".ci/new", "unheard-of"], everything)
    expected["common/launcher.py"] = starting("check")
    expected["scripts/tests/conftest.py"] = starting("tool")
    expected["scripts/tests/loopback_hub.py"] = starting("tool", "release")
    expected["docs/layers.md"] = examples
    for name, steps in expected.items():
        ci.write(name)  # It is not even added to git.
        assert ci.due() == steps, name
        (ci.root / name).unlink()

    assert ci.due(TORCH_CUDA_ARCH_LIST="9.0") == everything
    shutil.move(ci.cache / TORCH.format(1), ci.cache / TORCH.format(2))
    assert ci.due() == starting("release")
    (ci.root / "hydra/code.py").chmod(0o755)
    assert "test hydra" in ci.due()
    (ci.root / "hydra/code.py").unlink()
    assert "test hydra" in ci.due()


@pytest.mark.parametrize(
    ("command", "step"),
    [
        ("ruff check", "check hydra"),
        ("run check natten", "check natten"),
        ("run test natten", "test natten"),
        ("pytest scripts/tests", "tool scripts/tests/test_native.py"),
        ("real_builder.py /", "release hydra"),
        ("pytest .ci/tests", "release hydra"),
    ],
)
def test_a_failure_fails_the_run_and_is_not_recorded(ci, command, step):
    ci.run(status=3, TRIGGER=command, ACTION="exit 3")
    assert step in ci.due()


def test_the_switch_runs_everything_and_a_failure_then_outlasts_it(ci):
    ci.run()
    ci.run(status=3, CI_FULL="1", TRIGGER="run test natten", ACTION="exit 3")
    assert {"test hydra", "test natten"} & ci.due() == {"test natten"}


def test_a_partial_run_or_a_dirty_tree_records_nothing(ci):
    ci.run(PYTEST_ADDOPTS="-k one")
    ci.write("hydra/untracked.py")
    ci.run()
    assert not list(ci.cache.glob("passes/*"))


def test_an_edit_during_a_step_is_noticed_even_if_it_is_undone(ci):
    ci.run(TRIGGER="run test hydra", ACTION="echo edit >hydra/code.py; : >hydra/code.py")
    assert {"test hydra", "test natten"} & ci.due() == {"test hydra"}


def test_the_slow_tests_that_ci_names_exist():
    for test in runpy.run_path(str(REPO / ".ci/passes.py"))["SLOW_TOOL_TESTS"]:
        file, _, function = test.partition("[")[0].partition("::")
        assert f"def {function}" in (REPO / "scripts/tests" / file).read_text(), test
