"""Tests that need more than Python: the tools of `.ci/setup`, and in $BUILT the result of `.ci/real_builder.py`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REPO = Path(__file__).parents[2]
sys.path.append(str(REPO / "scripts/tests"))  # for the loopback Hub
from loopback_hub import serving  # noqa: E402


@pytest.fixture(params=sorted(config.parent.name for config in REPO.glob("*/build.toml")))
def kernel(request):
    return request.param


@pytest.fixture
def repo():
    return REPO


@pytest.fixture
def built():
    return Path(os.environ["BUILT"])


@pytest.fixture
def environments():
    """The folder in which `.ci/setup` makes its Python environments, this one included."""
    return Path(sys.prefix).parent


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


@pytest.fixture
def run(tmp_path):
    """Returns the output of a command that must succeed. A variable that is None is unset."""

    def run(*command, cwd=tmp_path, **variables):
        variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTEST_ADDOPTS": None} | variables
        variables = {name: str(value) for name, value in variables.items() if value is not None}
        result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
