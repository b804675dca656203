"""Tests take a `device`: the CPU backend, the Triton code in the interpreter (without a GPU), or the GPU."""

import os

import pytest
import torch
from common import loading
from common.quick_interpreter import speed_up_interpreter
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
NO_GPU = "no GPU"
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

pytest.register_assert_rewrite("support")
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
        "filterwarnings", "ignore::RuntimeWarning:(triton.runtime.interpreter|numpy|common.quick_interpreter)"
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
    return loading.load_build() or loading.load_copy(loading.SOURCE, tmp_path_factory.mktemp("build"), "_natten_test")


@pytest.fixture
def interpreter(kernel, monkeypatch):
    """Sends CPU tensors through the GPU backend and the real device code."""
    if HAS_GPU:
        pytest.skip("the GPU runs this code instead")
    if reason := loading.why_no_interpreter():
        pytest.skip(reason)
    speed_up_interpreter()
    support.pretend_gpu(kernel, monkeypatch.setattr, **support.INTERPRETED_GPU)


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request):
    return select(request)


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return select(request)


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in ("portable", "hopper")])
def gpu_path(request, kernel, monkeypatch):
    """The portable kernels, or those for Hopper wherever they can run, however slowly."""
    if request.param == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    support.choose_family(kernel, monkeypatch.setattr, gluon=request.param == "hopper")
    loading.forget_calls(kernel, monkeypatch.setattr)


@pytest.fixture
def few_blocks(kernel, gpu_path, monkeypatch, request):
    """Each block gets much work of a small problem. Every pass must reach the path that the test is named for."""
    runtime = loading.internal(kernel, "_common.runtime")
    checker = loading.internal(kernel, "_common.trust")
    gpu = runtime.describe(torch.device("cuda"))._replace(multiprocessors=3)
    prefer = checker.prefer
    answers = []
    monkeypatch.setattr(runtime, "describe", lambda device: gpu)
    monkeypatch.setattr(checker, "prefer", lambda *given: answers.append(given[1]) or prefer(*given))
    yield
    assert {hasattr(answer, "run") for answer in answers} == {request.node.callspec.params["gpu_path"] == "hopper"}


def select(request):
    if request.param == "interpreter":
        request.getfixturevalue("interpreter")
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    yield
    torch.cuda.empty_cache()
