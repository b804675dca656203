"""Tests that need more than Python: the tools of `.ci/setup`, and in $BUILT the result of `.ci/real_builder.py`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REPO = Path(__file__).parents[2]
sys.path.append(str(REPO / "scripts/tests"))  # for the loopback Hub
from loopback_hub import serving  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--without",
        action="append",
        default=[],
        metavar="SUBJECT",
        help="leave out the tests about this kernel, or with `packaging` those about the whole repository",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "about(subject): the only kernel that the test reads, or `packaging`")


def subject(item):
    """Return the only kernel that the test reads, or `packaging` if it may read them all."""
    if marker := item.get_closest_marker("about"):
        return marker.args[0]
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("kernel", "packaging")


def pytest_collection_modifyitems(config, items):
    unwanted = config.getoption("without")
    config.hook.pytest_deselected(items=[item for item in items if subject(item) in unwanted])
    items[:] = [item for item in items if subject(item) not in unwanted]
    # The longest test starts first, or it would end alone while the other cores are idle.
    items.sort(key=lambda item: item.path.name != "test_transformers.py")


@pytest.fixture(params=sorted(config.parent.name for config in REPO.glob("*/build.toml")))
def kernel(request):
    return request.param


@pytest.fixture
def repo():
    return REPO


@pytest.fixture
def built():
    """The builds. A test may rely only on that of the kernel that it is about, since CI leaves the others out."""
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
