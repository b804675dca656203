"""One suite for every version: a test that takes `ops` runs on PyTorch, Triton and the Hub ops, on each device."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
NO_GPU = "no GPU"
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

pytest.register_assert_rewrite("support")
from loading import load_kernel  # noqa: E402
from support import version  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "kernels_ci: the subset that kernel-builder's `ci-test` runs")
    # The interpreter computes with NumPy, which remarks on infinities.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:(triton|numpy)")
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:(triton|torch)")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip(NO_GPU)


def pytest_terminal_summary(terminalreporter):
    if count := sum(NO_GPU in str(report.longrepr) for report in terminalreporter.stats.get("skipped", [])):
        terminalreporter.write_line(f"{count} GPU tests skipped: {NO_GPU}")


@pytest.fixture(scope="session")
def kernel():
    return load_kernel()


@pytest.fixture(
    params=[
        *("torch-cpu", "triton-cpu", "hub-cpu"),
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("torch-cuda", "triton-cuda", "hub-cuda")),
    ]
)
def ops(request, kernel):
    return version(request.param, kernel)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
