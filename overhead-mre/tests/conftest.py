"""Tests take a `device`: the CPU, or the GPU."""

import pytest
import torch
from loading import load_kernel

NO_GPU = "no GPU"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "kernels_ci: the subset that kernel-builder's `ci-test` runs")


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
