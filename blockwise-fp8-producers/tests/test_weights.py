"""Quantising weights in blocks of 128x128."""

from itertools import product

import pytest
import torch
from support import assert_same


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("n", [384, 300])
def test_a_block_is_quantised_like_one_long_group(kernel, monkeypatch, device, dtype, n):
    monkeypatch.setattr(kernel._weight_parts, "CHUNK_ELEMENTS", 2 * 128 * 256)
    sizes = (4 ** torch.randn(2, 3)).repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :n]
    weight = (torch.randn(256, n) * sizes).to(dtype).T
    weight[:128, 128:] = 0
    codes, scales = kernel.quantize_weight_fp8_block128(torch.nn.Parameter(weight.to(device)))
    assert codes.is_contiguous() and scales.is_contiguous() and scales.requires_grad
    assert (codes.shape, scales.shape) == ((n, 256), (3, 2))
    for i, j in product(range(3), range(2)):
        place = slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
        scale = (weight[place].float().abs().max() / 448).clamp(min=1e-12)
        wanted = (weight[place].float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert_same([codes[place], scales[i, j]], [wanted, scale])


def test_experts_are_quantised_one_by_one(kernel, device):
    weight = (torch.randn(3, 200, 256) * torch.tensor([1, 100, 0.01])[:, None, None]).to(device)
    codes, scales = kernel.quantize_weight_fp8_block128(weight)
    for expert in range(3):
        assert_same([codes[expert], scales[expert]], kernel.quantize_weight_fp8_block128(weight[expert]))


@pytest.mark.parametrize(
    "weight",
    [torch.ones(128, 192), torch.ones(128), torch.ones(0, 128), torch.ones(128, 128).int(), torch.ones(1, 1, 1, 128)],
)
def test_a_bad_weight(kernel, weight):
    with pytest.raises(ValueError, match=r"^weight must be"):
        kernel.quantize_weight_fp8_block128(weight)
