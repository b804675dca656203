"""Gradients where one fp32 number cannot hold both a row's largest score and the log of its sum."""

import pytest
import torch
from support import DTYPES, random_qkv, reference


def value_gradient(function, q, k, v, d_out):
    v = v.detach().requires_grad_()
    return torch.autograd.grad(function(q, k, v), v, d_out.to(v.dtype))[0]


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "scale"), [(30, None), (700, None), (7000, None), (7000, -0.3)])
def test_identical_tokens_share_their_gradient(kernel, device, dtype, size, scale):
    _, _, v = random_qkv(device, heads=2, kv_heads=2, keys=32, dim=128, dtype=dtype)
    token, d_out = (v[:, :, :1] * size).expand(v.shape).contiguous(), torch.randn_like(v)
    dv = value_gradient(lambda *x: kernel.hydra(*x, scale=scale), token, token, v, d_out)
    expected = value_gradient(lambda *x: reference(*x, scale=scale)[0], token * 0.0, token, v.double(), d_out)
    assert (dv - expected).norm() <= (1e-4 if dtype == torch.float32 else torch.finfo(dtype).eps) * expected.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("queries", "dim"), [(1, 64), (20, 256), (300, 128)])
def test_each_rows_weights_add_up_to_one(kernel, device, dtype, queries, dim):
    """Huge scores leave the weights to rounding, but the backward pass must round as the forward pass did.

    With one-hot values and gradients, the output and the values' gradient both hold the weights. Keys are a few
    clusters, so scores nearly tie, and every third query is an ordinary one.
    """
    keys = 300
    q, k, _ = random_qkv(device, 1, 2, 2, queries, keys, dim, torch.float32)
    q[:, :, torch.arange(queries) % 3 != 2] *= 3e6 if dtype != torch.float16 else 1e4
    k = k[:, :, :5].repeat(1, 1, keys // 5, 1) + k * 1e-6
    v, d_out = (torch.eye(dim, device=device)[torch.arange(n) % dim].expand(1, 2, n, dim) for n in (keys, queries))
    q, k, v, d_out = (x.to(dtype) for x in (q, k, v, d_out))
    out, dv = kernel.hydra(q.requires_grad_(), k, v), value_gradient(kernel.hydra, q, k, v, d_out)
    by_forward, by_backward = out.double().mT @ d_out.double(), v.double().mT @ dv.double()
    eps = 1e-4 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(by_backward, by_forward, rtol=eps, atol=eps)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_shared_offset_of_the_scores_changes_no_gradient(kernel, device, dtype):
    """All products are small integers, so adding 2^20 to every score rounds nothing."""
    q, k, v = (x.round().clamp(-1, 1) for x in random_qkv(device, queries=150, keys=150, dim=128, dtype=dtype))
    d_out, sinks = torch.randn_like(q), torch.full((4,), -30.0, device=device)

    def gradients(offset):
        q[..., 0] = k[..., 0] = offset
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        out = kernel.hydra(*leaves, scale=0.25, sliding_window=100, sink_logits=sinks)
        return [grad[..., 1:].float() for grad in torch.autograd.grad(out, leaves, d_out)]

    eps = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
    for shifted, plain in zip(gradients(2048), gradients(0), strict=True):
        assert (shifted - plain).norm() <= eps * plain.norm()
