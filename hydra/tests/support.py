"""Loading the kernel, making inputs, and judging outputs."""

import gc
import importlib
import importlib.util
import os
import runpy
import shutil
import sys
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import torch

SOURCE = Path(__file__).parents[1] / "torch-ext" / "hydra"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def variant_under_test():
    """The build that `hub-kernels test` or kernel-builder's shells name, if any."""
    entries = [entry.partition("=") for entry in os.environ.get("LOCAL_KERNELS", "").split(":")]
    paths = [os.environ.get("KERNEL_VARIANT"), *(path for repo, _, path in entries if repo.endswith("/hydra"))]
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


def pretend_gpu(kernel, patch, capability, multiprocessors, shared_memory):
    dispatch, launch, runtime = (internal(kernel, name) for name in ("_dispatch", "_launch", "_runtime"))
    gpu = internal(kernel, "_problem").Gpu(capability, multiprocessors, shared_memory)
    patch(dispatch, "_calls", {})
    patch(dispatch, "backend", lambda tensor: launch)
    patch(internal(kernel, "_resident.cache"), "backend", lambda device: internal(kernel, "_resident.launch"))
    patch(runtime, "describe", lambda device: gpu)
    patch(runtime, "current_device", lambda: -1)
    patch(torch.cuda, "is_current_stream_capturing", lambda: False)
    patch(runtime, "current_stream", lambda index: 0)
    patch(runtime, "allocate", lambda shape, strides, dtype: poisoned(shape, dtype))


def poisoned(shape, dtype):
    return torch.full(shape, torch.nan if dtype.is_floating_point else 999, dtype=dtype)


def force_schedule(kernel, monkeypatch, *, tiles=None, splits=1, shares=False):
    """Replace the tuned tiles and split count, so that small inputs reach every path."""
    plan, tuning = internal(kernel, "_plan"), internal(kernel, "_tuning")

    def schedule(problem, gpu):
        chosen = tuning.Tiles(*tiles) if tiles else tuning.schedule(problem, gpu).tiles
        return tuning.Schedule(chosen, splits, 1, shares)

    monkeypatch.setattr(plan, "schedule", schedule)
    monkeypatch.setattr(internal(kernel, "_dispatch"), "_calls", {})


def force_path(kernel, patch, hopper):
    for rule in ("forward_pays", "backward_pays"):
        patch(internal(kernel, "_plan_hopper"), rule, lambda *_: hopper)
    patch(internal(kernel, "_dispatch"), "_calls", {})


@contextmanager
def deterministic(mode=True):
    torch.use_deterministic_algorithms(mode)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def kernels_of(function):
    """The names of hydra's kernels that it launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return {event.key.removeprefix("hydra_") for event in profile.key_averages() if event.key.startswith("hydra_")}


reference = runpy.run_path(str((SOURCE if SOURCE.exists() else variant_under_test()) / "_reference.py"))["attention"]


def random_qkv(device, batch=1, heads=4, kv_heads=2, queries=1, keys=200, dim=64, dtype=torch.bfloat16):
    shapes = (heads, queries), (kv_heads, keys), (kv_heads, keys)
    return [torch.randn(batch, *shape, dim, dtype=dtype, device=device) for shape in shapes]


def index_qkv(device, queries, keys, batch=1):
    """With q = 0 and V[j] = j, the output is the mean index of the visible keys."""
    q, k, _ = random_qkv(device, batch, 1, 1, queries, keys, 16, torch.float32)
    return q * 0, k, torch.arange(keys, device=device)[:, None] + k * 0


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_right(result, q, k, v, **options):
    """`result` is an output, or an output and its lse.

    Rounding the weights and then the output moves an element by at most eps times the weighted mean of |v|. That bound
    is loose for long rows, whose errors cancel, so the RMS error must also be within eps of the RMS output.
    """
    out, lse = result if isinstance(result, tuple) else (result, None)
    expected, expected_lse = reference(q, k, v, **options)
    magnitude, _ = reference(q, k, v.double().abs(), **options)
    eps = 1e-5 if q.dtype == torch.float32 else torch.finfo(q.dtype).eps  # In fp32, the scores' error dominates.
    assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
    assert out.is_contiguous()
    wrong = ~((out - expected).abs() <= 1.05 * eps * magnitude.abs() + 1e-7)
    assert not wrong.any(), f"{wrong.sum()} wrong, first at {wrong.nonzero()[0].tolist()}"
    assert (out - expected).norm() <= eps * expected.norm() + 1e-7
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=2e-5)


def flip(x):
    """Between hydra's order of dims and FlashAttention's."""
    return x.transpose(1, 2)


def assert_right_flash(result, q, k, v, **options):
    """For tensors in FlashAttention's order, and `options` in hydra's terms."""
    out, lse = result[:2]
    assert out.is_contiguous()
    assert_right((flip(out).contiguous(), lse), flip(q), flip(k), flip(v), **options)


def starts(lengths, device):
    return torch.tensor([0, *lengths], dtype=torch.int32, device=device).cumsum(0, dtype=torch.int32)


def paginate(caches, page_size):
    """Caches `[B, T, Hkv, D]` as shuffled pages, among some that hold NaN, and their table."""
    batch, tokens = caches[0].shape[:2]
    count, device = batch * tokens // page_size, caches[0].device
    table = torch.randperm(count + 2, device=device)[:count]
    pools = [torch.full((count + 2, page_size, *x.shape[2:]), torch.nan, device=device) for x in caches]
    for pool, dense in zip(pools, caches, strict=True):
        pool[table] = dense.float().reshape(count, *pool.shape[1:])
    return [pool.to(caches[0].dtype) for pool in pools], table.view(batch, -1).int()


def capture(function):
    gc.collect()  # A failed test leaves its graphs behind, and one that died during a capture would break it.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def check(kernel, q, k, v, **options):
    assert_right(kernel.hydra(q, k, v, return_lse=True, **options), q, k, v, **options)
