"""Tests take a `device`: the CPU backend, the Triton code in the interpreter (without a GPU), or the GPU.

There `cuda` takes the portable kernels, and `hopper` the warp-specialised ones wherever they can run, however slowly.
"""

import os

import pytest
import torch
from common import loading
from common.quick_interpreter import speed_up_interpreter
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
NO_GPU = "no GPU"
GPU_PATHS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "hopper")]
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

pytest.register_assert_rewrite("support", "gradient_checks")
import support  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "kernels_ci: the subset that kernel-builder's `ci-test` runs")
    # The interpreter computes with NumPy, which remarks on infinities that the kernels discard.
    config.addinivalue_line(
        "filterwarnings", "ignore::RuntimeWarning:(triton.runtime.interpreter|common.quick_interpreter)"
    )
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:(triton|torch)")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip(NO_GPU)


def pytest_terminal_summary(terminalreporter):
    reasons = [str(report.longrepr) for report in terminalreporter.stats.get("skipped", [])]
    for kind, reason in (("GPU", NO_GPU), ("interpreter", loading.why_no_interpreter())):
        if reason and (count := sum(reason in text for text in reasons)):
            terminalreporter.write_line(f"{count} {kind} tests skipped: {reason}")


@pytest.fixture(scope="session")
def kernel(tmp_path_factory):
    return loading.load_build() or loading.load_copy(loading.SOURCE, tmp_path_factory.mktemp("build"), "_hydra_test")


@pytest.fixture
def interpreter(kernel, monkeypatch):
    """Sends CPU tensors through the GPU backend and the real device code."""
    if HAS_GPU:
        pytest.skip("the GPU runs this code instead")
    if reason := loading.why_no_interpreter():
        pytest.skip(reason)
    speed_up_interpreter()
    support.pretend_gpu(kernel, monkeypatch.setattr, **support.INTERPRETED_GPU)


@pytest.fixture(params=GPU_PATHS)
def gpu_path(request):
    return select(request)


@pytest.fixture(params=["interpreter", GPU_PATHS[0]])
def triton_device(request):
    return select(request)


@pytest.fixture(params=["interpreter", *GPU_PATHS])
def blind_device(request):
    """The backends whose host does not read the indices."""
    return select(request)


@pytest.fixture(params=["cpu", "interpreter", GPU_PATHS[0]])
def portable_device(request):
    return select(request)


@pytest.fixture(params=["cpu", "interpreter", *GPU_PATHS])
def device(request):
    return select(request)


def select(request):
    if request.param == "interpreter":
        request.getfixturevalue("interpreter")
    if request.param in ("cpu", "interpreter"):
        return "cpu"
    if request.param == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    kernel, monkeypatch = map(request.getfixturevalue, ("kernel", "monkeypatch"))
    support.force_path(kernel, monkeypatch.setattr, hopper=request.param == "hopper")
    return "cuda"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    yield
    torch.cuda.empty_cache()
