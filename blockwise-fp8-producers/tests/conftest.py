"""Tests take a `device`: the CPU backend, or the GPU."""

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")
from loading import load_kernel  # noqa: E402

NO_GPU = "no GPU"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "kernels_ci: the subset that kernel-builder's `ci-test` runs")
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:torch")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(NO_GPU)


def pytest_terminal_summary(terminalreporter):
    if count := sum(NO_GPU in str(report.longrepr) for report in terminalreporter.stats.get("skipped", [])):
        terminalreporter.write_line(f"{count} GPU tests skipped: {NO_GPU}")


@pytest.fixture(scope="session")
def kernel():
    return load_kernel()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed_and_share_the_gpu():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()
