# Generated from common/tests/loading.py by `scripts/run sync`. Edit that file, not this one.
"""Loading the kernel under test, and reaching into it."""

import importlib
import importlib.util
import os
import shutil
import sys
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import torch

from . import PACKAGE

SOURCE = Path(__file__).parents[2] / "torch-ext" / PACKAGE


def variant_under_test():
    """The build that `hub-kernels test` or kernel-builder's shells name, if any."""
    entries = [entry.partition("=") for entry in os.environ.get("LOCAL_KERNELS", "").split(":")]
    paths = [os.environ.get("KERNEL_VARIANT"), *(path for repo, _, path in entries if repo.endswith(f"/{PACKAGE}"))]
    return next((Path(path) for path in paths if path), None)


def load_build():
    if variant := variant_under_test():
        from kernels import get_local_kernel

        return get_local_kernel(variant, backend="cuda" if torch.version.cuda else "cpu")


def load_copy(package, folder, name):
    """Import a copy of the package under a generated name, with the `_ops.py` that a build would add."""
    shutil.copytree(package, folder / name, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("_ops.py"))
    (folder / name).chmod(0o755)
    (folder / name / "_ops.py").write_text(f"def add_op_namespace_prefix(op):\n    return '{name}::' + op\n")
    return import_package(folder / name, name)


def import_package(folder, name):
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def internal(kernel, name):
    return importlib.import_module(f"{kernel.__name__}.{name}")


def why_no_interpreter():
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    triton, numpy = (tuple(map(int, version(name).split(".")[:2])) for name in ("triton", "numpy"))
    if triton < (3, 7) and numpy >= (2, 4):
        return "the interpreter of Triton 3.6 needs numpy below 2.4"


def forget_calls(kernel, patch):
    """Make every call prepare again, as it must after a test has changed a plan."""
    patch(internal(kernel, "_common.prepared"), "known", {})


def make_gpu(kernel, capability, multiprocessors, shared_memory=232448, bandwidth=0.0):
    return internal(kernel, "_common.gpu").Gpu(capability, multiprocessors, shared_memory, bandwidth)


def send_to_gpu_backend(kernel, patch, gpu):
    """Send CPU tensors through the GPU backend, which then believes that it has this GPU."""
    runtime = internal(kernel, "_common.runtime")
    backend = internal(kernel, "_gpu")
    forget_calls(kernel, patch)
    patch(internal(kernel, "_route.calls"), "backend", lambda tensor: backend)
    patch(runtime, "describe", lambda device: gpu)
    patch(runtime, "current_device", lambda: -1)
    patch(runtime, "current_stream", lambda index: 0)
    patch(runtime, "allocate", poisoned)
    patch(torch.cuda, "is_current_stream_capturing", lambda: False)


def poisoned(shape, strides, dtype):
    """Allocate memory that spoils any result which reads it before it is written."""
    poison = (
        torch.nan if dtype.is_floating_point else 255 if dtype is torch.uint8 else 99 if dtype is torch.int8 else 999
    )
    return torch.empty_strided(shape, strides, dtype=dtype).fill_(poison)


@contextmanager
def deterministic(mode=True):
    torch.use_deterministic_algorithms(mode)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def pass_first_use(kernel, chooser="_gpu.choose"):
    """Run the comparison that an untested Triton gets, whose kernels would otherwise appear among a test's own."""
    assert internal(kernel, "_common.trust")._passes(internal(kernel, chooser)._SAMPLE, torch.device("cuda", 0))


def kernels_of(function):
    """The names of the package's own kernels that it launches, without their prefix."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    prefix = f"{PACKAGE}_"
    return {event.key.removeprefix(prefix) for event in profile.key_averages() if event.key.startswith(prefix)}
