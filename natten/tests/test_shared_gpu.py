"""Another process's turn on the GPU saves and restores a running kernel's state, which must change no result."""

import pytest
import torch
from common.busy_gpu import disturbed_runs
from support import bind, random_inputs, with_gradients


def nearly_same(result, expected):
    """Hopper's backward pass sums in any order, which may change a rounding."""
    return torch.allclose(result, expected, rtol=2**-6, atol=1e-5)


def test_a_video_beside_a_busy_process(kernel, gpu_path):
    inputs = random_inputs("cuda", (30, 44, 80), heads=1, dim=128, dtype=torch.bfloat16)
    function = bind(kernel.na3d, (18, 24, 24), is_causal=(False, True, True))
    cotangents = [torch.randn_like(inputs[0])]
    assert disturbed_runs(lambda: with_gradients(function, inputs, cotangents), nearly_same, repeats=100) == 0


@pytest.mark.parametrize("dim", [72, 256])
def test_text_tokens_beside_a_busy_process(kernel, gpu_path, dim):
    inputs = random_inputs("cuda", (16, 32, 48), heads=2, dim=dim, extras=200, dtype=torch.bfloat16)
    function = bind(kernel.na3d, (8, 16, 16), additional_padding_mask=torch.rand(1, 200, device="cuda") < 0.3)
    cotangents = [torch.randn_like(inputs[0])]
    assert disturbed_runs(lambda: with_gradients(function, inputs, cotangents), nearly_same, repeats=50) == 0


def test_small_windows_beside_a_busy_process(kernel, gpu_path):
    inputs = random_inputs("cuda", (128, 128), batch=16, heads=4, dim=32, dtype=torch.bfloat16)
    cotangents = [torch.randn_like(inputs[0])]
    function = bind(kernel.na2d, 7)
    assert disturbed_runs(lambda: with_gradients(function, inputs, cotangents), torch.equal, repeats=100) == 0
