"""The operators do what they are named for, and nothing else."""

import ctypes
import time

import pytest
import torch

pytestmark = pytest.mark.kernels_ci


def test_guard_loop_changes_nothing(kernel, device):
    x = torch.arange(5.0, device=device)
    for count in (0, 1, 64):
        assert kernel.guard_loop(x, count) is None
        assert kernel.guard_loop(tensor=x[:0], inner_loops=count) is None
    assert x.tolist() == [0, 1, 2, 3, 4]


def test_the_loop_is_really_run(kernel, device):
    """No processor enters and leaves a guard in half a nanosecond, and a busy one only takes longer."""
    x = torch.empty(1, device=device)
    kernel.guard_loop(x, 1)
    start = time.perf_counter_ns()
    kernel.guard_loop(x, 4_000_000)
    assert time.perf_counter_ns() - start > 2_000_000


def test_torch_compile_keeps_every_call(kernel, device):
    parts = sum(kernel.Part) if device == "cuda" else int(kernel.Part.ALLOCATE)

    def calls(x):
        kernel.guard_loop(x, 3)
        kernel.empty_call(x, 0)
        return x + 1, kernel.empty_call(x, parts)

    x = torch.zeros(2, 3, device=device)
    compiled = torch.compile(calls, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert compiled(x)[1].shape == x.shape
    with torch.autograd.profiler.profile() as profile:
        compiled(x)
    names = [event.name.partition("::")[2] for event in profile.function_events]
    assert (names.count("guard_loop"), names.count("empty_call")) == (1, 2)


def test_bad_arguments_are_named(kernel, device):
    x = torch.empty(1, device=device)
    for function, error in (kernel.guard_loop, ValueError), (kernel.ops.guard_loop, RuntimeError):
        with pytest.raises(error, match=r"inner_loops must not be negative.* got -1"):
            function(x, -1)
    with pytest.raises(ValueError, match=r"inner_loops .* 64 bits"):
        kernel.guard_loop(x, 2**63)
    for count in 1.0, True, "1", None:
        with pytest.raises(TypeError, match="inner_loops must be an int"):
            kernel.guard_loop(x, count)
    with pytest.raises(TypeError, match="tensor must be a tensor, got NoneType"):
        kernel.guard_loop(None, 1)
    with pytest.raises(ValueError, match="parts must be a combination"):
        kernel.empty_call(x, 16)


def test_only_allocate_returns_a_tensor(kernel, device):
    x, part = torch.ones(2, 3, dtype=torch.float16, device=device), kernel.Part
    assert kernel.empty_call(x, 0) is None and kernel.empty_call(x, part.GUARD) is None
    out = kernel.empty_call(x, part.GUARD | part.ALLOCATE)
    assert (out.shape, out.dtype, out.device) == (x.shape, x.dtype, x.device) and out.data_ptr() != x.data_ptr()


def test_a_cpu_tensor_has_no_stream(kernel):
    with pytest.raises(ValueError, match="tensor must be on a GPU for STREAM and LAUNCH, got cpu"):
        kernel.empty_call(torch.empty(1), kernel.Part.STREAM)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_only_launch_launches(kernel):
    x, part = torch.empty(1, device="cuda"), kernel.Part
    with pytest.raises(ValueError, match="parts has LAUNCH without GUARD and STREAM"):
        kernel.empty_call(x, part.LAUNCH)

    def kernels_in(call):
        call()
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(graph):
            call()
        handle, nodes = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
        assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(nodes)) == 0
        return nodes.value

    everything = sum(part)
    assert kernels_in(lambda: kernel.guard_loop(x, 9)) == 0
    assert kernels_in(lambda: kernel.empty_call(x, everything - part.LAUNCH)) == 0
    assert kernels_in(lambda: kernel.empty_call(x, everything)) == 1


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_the_guard_restores_the_current_device(kernel):
    kernel.guard_loop(torch.empty(1, device="cuda:1"), 3)
    assert torch.cuda.current_device() == 0
