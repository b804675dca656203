"""What only a GPU machine can show: streams, graphs, huge tensors, and compute-sanitizer's view."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import OPS, assert_right, inputs_for, version

pytestmark = pytest.mark.gpu
our_versions = pytest.mark.parametrize("name", ["triton-cuda", "hub-cuda"])


@our_versions
@pytest.mark.parametrize("op", OPS)
def test_a_graph_replays_on_new_values_with_the_same_bits(kernel, name, op):
    """Capture also shows that the launch goes to the current stream."""
    function, inputs = getattr(version(name, kernel), op), inputs_for(op, (70, 70_001), "cuda", torch.bfloat16)
    function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(*inputs)
    for _ in range(3):
        inputs[0].normal_()
        graph.replay()
        assert torch.equal(out, function(*inputs))
    assert_right(op, out, *inputs)


@our_versions
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_a_tensor_on_another_gpu(kernel, name):
    for op in OPS:
        inputs = inputs_for(op, (3, 70_001), "cuda:1")
        assert_right(op, getattr(version(name, kernel), op)(*inputs), *inputs)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("name", ["triton-cuda", "hub-cuda", "hub-cpu"])
def test_more_than_2_to_the_31_elements(kernel, name):
    """In 13 GB. The data repeats with a prime period, so an index that wraps around reads something else."""
    ops, period = version(name, kernel), 1_000_003
    pattern = torch.randn(period, device=ops.device).bfloat16()
    data, threads = pattern.repeat(2150), torch.get_num_threads()
    torch.set_num_threads(os.cpu_count())
    try:
        out = ops.vector_add(data[:-1], data[1:])
        assert torch.equal(out[:period], pattern + pattern.roll(-1)) and torch.equal(out[period:], out[:-period])
        del out
        shapes = [(46_351, 46_349), (2**17 + 9, 2**14), (2**31 + 5, 1), (1, 2**31 + 5)]
        for rows, columns in shapes if ops.device == "cuda" else shapes[:1]:
            x = data[: rows * columns].view(rows, columns)
            out, some = ops.transpose(x), slice(None, None, 1 if ops.device == "cuda" else 50)
            assert torch.equal(out[some], x.t()[some]) and torch.equal(out[-1], x[:, -1])
            del out
            out = ops.row_softmax(x)
            if rows > 1:
                for part in slice(0, 9), slice(rows // 2, rows // 2 + 9), slice(-9, None):
                    assert_right("row_softmax", out[part], x[part])
            else:
                weights = pattern.double().exp()
                total = weights.sum() * (columns // period) + weights[: columns % period].sum()
                torch.testing.assert_close(
                    out[0, -9999:].double(), x[0, -9999:].double().exp() / total, rtol=5e-3, atol=0
                )
            del out
    finally:
        torch.set_num_threads(threads)
        data = x = None
        torch.cuda.empty_cache()


SANITIZED = """
import torch
from loading import load_kernel
from support import DTYPES, OPS, inputs_for, version

for name in "hub-cuda", "triton-cuda":
    ops = version(name, load_kernel())
    for op in OPS:
        for shape in (1, 1), (67, 3), (19, 131), (3, 2051), (3, 40_001), (2, 200_003):
            for dtype in DTYPES[:2]:
                getattr(ops, op)(*(x.cuda() for x in inputs_for(op, shape, "cpu", dtype))).cpu()
print("done")
"""


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
def test_the_sanitizer_finds_nothing(kernel, tool):
    version("triton-cuda", kernel)  # skips if that is missing
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable, "-c", SANITIZED]
    # Without torch's allocator, each tensor ends where its allocation does.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "KERNEL_VARIANT": str(Path(kernel.__file__).parent)}
    result = subprocess.run(
        command, cwd=Path(__file__).parent, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0 and "done\n" in result.stdout, result.stdout[-3000:] + result.stderr[-3000:]
