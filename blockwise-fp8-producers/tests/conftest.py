"""Tests take a `device`: the CPU backend, or the GPU.

Those of the linear layers take a `path` instead, which is also a device, but says which code runs there:

- `interpreter`: the portable kernel in Triton's interpreter, if there is no GPU.
- `portable` and `hopper`: that family, wherever it can run, however slowly.
- `sm_80` and `sm_89`: the portable kernel as it is planned and compiled for that GPU, but assembled for this one.
"""

import os

import pytest
import torch
from common import loading
from common.quick_interpreter import speed_up_interpreter
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.

pytest.register_assert_rewrite("support", "linear_support")
from linear_support import GPU_PATHS, INTERPRETED_GPU, force_path  # noqa: E402
from loading import load_kernel  # noqa: E402

NO_GPU = "no GPU"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "kernels_ci: the subset that kernel-builder's `ci-test` runs")
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:(triton|torch)")
    # The interpreter computes with NumPy, which remarks on infinities and NaN.
    config.addinivalue_line(
        "filterwarnings", "ignore::RuntimeWarning:(triton.runtime.interpreter|common.quick_interpreter)"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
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


ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in GPU_PATHS]


@pytest.fixture(params=["cpu", "interpreter", *ON_GPU])
def path(request, kernel, monkeypatch):
    return select(request.param, kernel, monkeypatch)


@pytest.fixture(params=["interpreter", *ON_GPU])
def triton_path(request, kernel, monkeypatch):
    return select(request.param, kernel, monkeypatch)


@pytest.fixture(params=ON_GPU)
def gpu_path(request, kernel, monkeypatch):
    return select(request.param, kernel, monkeypatch)


def select(name, kernel, monkeypatch):
    if name == "cpu":
        return "cpu"
    if name != "interpreter":
        force_path(kernel, monkeypatch.setattr, name)
        return "cuda"
    if reason := "the GPU runs this code instead" if HAS_GPU else loading.why_no_interpreter():
        pytest.skip(reason)
    speed_up_interpreter()
    loading.send_to_gpu_backend(kernel, monkeypatch.setattr, loading.make_gpu(kernel, **INTERPRETED_GPU))
    return "cpu"


@pytest.fixture(autouse=True)
def _seed_and_share_the_gpu():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()
