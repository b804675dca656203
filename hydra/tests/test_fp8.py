"""The e4m3 cache. The reference gets the same codes, so quantisation is no part of the error."""

import pytest
import torch
from support import DTYPES, FP8, assert_right_flash, assert_same_bits, check, flip, paginate, random_qkv


def quantised_qkv(device, *shape, **named):
    q, k, v = random_qkv(device, *shape, **named)
    return q, (k * 50).to(FP8), (v * 50).to(FP8)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("queries", "dim"), [(1, 128), (3, 24), (70, 64)])
def test_every_dtype_of_q(kernel, device, dtype, queries, dim):
    qkv = quantised_qkv(device, queries=queries, keys=300, dim=dim, dtype=dtype)
    check(kernel, *qkv, k_scale=0.02, v_scale=0.03)


@pytest.mark.parametrize("shape", [(), (1,), (2,), (3, 2)], ids=str)
def test_scales_as_tensors(kernel, device, shape):
    k_scale, v_scale = torch.rand(*shape, 2, device=device).unbind(-1)
    options = {"softcap": 8.0, "kv_lengths": torch.tensor([7, 0, 150], device=device)}
    check(kernel, *quantised_qkv(device, 3, dim=32), k_scale=k_scale / -20, v_scale=v_scale.bfloat16(), **options)


@pytest.mark.parametrize("size", [1e-30, 1e-6, 1e6, 1e30])
def test_a_bf16_q_beyond_the_range_of_fp16(kernel, device, size):
    q, k, v = quantised_qkv(device, dim=32)
    q[0, 0], q[0, 1] = 0, q[0, 1] / 1000
    check(kernel, q * size, k, v, k_scale=0.02 / size)


def test_every_code_is_read_as_it_is(kernel, device):
    v = torch.arange(256, dtype=torch.uint8, device=device).view(FP8).view(2, 1, 1, 128)
    out = kernel.hydra(torch.zeros_like(v, dtype=torch.bfloat16), torch.zeros_like(v), v)
    torch.testing.assert_close(out, v.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_appending_rounds_to_even_and_saturates(kernel, device, scale):
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (codes[1:] + codes[:-1]) / 2
    edges = torch.tensor([464, 465, 1e9, torch.inf, torch.nan, 1e-9, 1e-40])
    x = torch.cat([codes, ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1]), edges])
    x = torch.cat([x, -x]).view(1, 4, 1, 256)
    expected = (x / torch.tensor([scale])).clamp(-448, 448).to(FP8).float()
    caches, x = torch.zeros(2, *x.shape, dtype=FP8, device=device), x.to(device)
    scales = {"k_scale": scale, "v_scale": torch.tensor([scale], device=device)}
    kernel.flash_attn_with_kvcache(x[:, :1] * 0, *caches, x, x, cache_seqlens=0, **scales)
    torch.testing.assert_close(caches.float().cpu(), torch.stack([expected] * 2), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("queries", [1, 40])
def test_pages(kernel, device, queries):
    q, k, v = map(flip, quantised_qkv(device, 2, queries=queries, keys=192))
    (pools, table), lengths = paginate([k, v], 8), torch.tensor([190, 61], device=device)
    scales = {"k_scale": torch.rand(2, 2, device=device) / 20, "v_scale": 0.1}
    options = {"cache_seqlens": lengths, "block_table": table, "causal": True, "return_softmax_lse": True}
    assert_right_flash(
        kernel.flash_attn_with_kvcache(q, *pools, **options, **scales), q, k, v, kv_lengths=lengths, **scales
    )


def test_unused_slots_may_hold_nan(kernel, device):
    (q, k, v), lengths = quantised_qkv(device, keys=128), torch.tensor([33], device=device)
    expected = kernel.hydra(q, k, v, kv_lengths=lengths)
    k.view(torch.uint8)[:, :, 33:] = v.view(torch.uint8)[:, :, 33:] = 0x7F
    assert_same_bits(kernel.hydra(q, k, v, kv_lengths=lengths), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 32, 8, 1, 40001, 128), (17, 32, 8, 4, 3001, 64), (2, 8, 2, 700, 3001, 256)])
def test_large_problems(kernel, shape):
    check(kernel, *quantised_qkv("cuda", *shape), k_scale=0.02, v_scale=0.02)
