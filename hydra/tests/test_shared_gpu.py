"""Another process's turn on the GPU saves and restores a running kernel's state, which must change no result."""

import pytest
import torch
from common.busy_gpu import disturbed_runs
from support import random_qkv


def nearly_same(result, expected):
    """Hopper's backward pass sums in any order, which may change a rounding."""
    return torch.allclose(result, expected, rtol=2**-6, atol=1e-5)


@pytest.mark.parametrize(("heads", "dim"), [(32, 128), (8, 256)])  # On Hopper, one is fused and the other has sweeps.
def test_training_beside_a_busy_process(kernel, gpu_path, heads, dim):
    leaves = [x.requires_grad_() for x in random_qkv("cuda", heads=heads, kv_heads=8, queries=8192, keys=8192, dim=dim)]
    d_out = torch.randn_like(leaves[0])

    def step():
        out = kernel.hydra(*leaves, is_causal=True)
        return out, *torch.autograd.grad(out, leaves, d_out)

    assert disturbed_runs(step, nearly_same, repeats=150) == 0


@pytest.mark.gpu
def test_decoding_beside_a_busy_process(kernel):
    qkv = random_qkv("cuda", batch=2, heads=32, kv_heads=8, keys=65536, dim=128)
    assert disturbed_runs(lambda: [kernel.hydra(*qkv) for _ in range(20)], torch.equal, repeats=20) == 0
