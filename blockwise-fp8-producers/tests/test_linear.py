"""Weights in blocks of 128x128, and the linear layer."""

import re
import sys

import pytest
import torch
from support import LAYOUTS, assert_same, bits, dequantise, reference


@pytest.fixture
def linear_module(kernel):
    return sys.modules[kernel.fp8_linear.__module__]


def uneven(rows, k, device):
    """Neighbouring groups and blocks differ widely in size, so that a misread scale shows."""
    sizes = 4 ** torch.randn(-(-rows // 128), k // 128).repeat_interleave(128, 0)[:rows].repeat_interleave(128, 1)
    return (torch.randn(rows, k) * sizes * torch.rand(rows, 1)).bfloat16().to(device)


def exact_product(kernel, x, weight, layout):
    activations = dequantise(*kernel.quantize_fp8_block128_bf16(x, power_of_two=layout == "packed_ue8m0"))
    return activations @ dequantise(weight[0], weight[1].repeat_interleave(128, 0)).T


def assert_rows_close(result, wanted, tolerance=0.006):
    """Rounding to bf16 costs 0.002 of a row's norm, and rounding both operands to it as much again."""
    assert result.shape == wanted.shape
    assert ((result - wanted).norm(dim=-1) <= tolerance * wanted.norm(dim=-1)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_weight_block_is_quantised_like_one_long_group(kernel, linear_module, monkeypatch, device, dtype):
    monkeypatch.setattr(kernel._weight_parts, "CHUNK_ELEMENTS", 2 * 128 * 256)
    weight = uneven(256, 384, "cpu").to(dtype).T
    weight[:128, 128:] = 0
    codes, scales = kernel.quantize_weight_fp8_block128(torch.nn.Parameter(weight.to(device)))
    assert codes.is_contiguous() and scales.is_contiguous() and scales.requires_grad
    for i, j in ((i, j) for i in range(3) for j in range(2)):
        place = slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
        scale = (weight[place].float().abs().max() / 448).clamp(min=1e-12)
        wanted = (weight[place].float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert_same([codes[place], scales[i, j]], [wanted, scale])


@pytest.mark.kernels_ci
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n", "k"), [(128, 128), (384, 256), (128, 384), (256, 512), (640, 1152)])
def test_every_row_count(kernel, device, layout, n, k):
    weight = kernel.quantize_weight_fp8_block128(uneven(n, k, device))
    for rows in (0, 1, 2, 3, 4, 5, 51, 128, 277):
        x = uneven(rows, k, device)
        result = kernel.fp8_linear(*kernel.quantize_fp8_block128_bf16(x, scale_layout=layout), *weight)
        assert result.dtype == torch.bfloat16 and result.is_contiguous()
        assert_rows_close(result, exact_product(kernel, x, weight, layout))


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_bias_and_leading_dims(kernel, device, out_dtype, bias_dtype):
    x = torch.randn(3, 5, 384).bfloat16().to(device)
    weight = kernel.quantize_weight_fp8_block128(torch.randn(256, 384).to(device))
    bias = torch.nn.Parameter(20 * torch.randn(257).to(device, bias_dtype))[1:]
    quantised = kernel.quantize_fp8_block128_bf16(x, scale_layout="column")
    result = kernel.fp8_linear(*quantised, *weight, bias, out_dtype=out_dtype)
    assert result.dtype == out_dtype and result.requires_grad
    tolerance = 0.006 if out_dtype == torch.bfloat16 else 0.0006
    assert_rows_close(result, exact_product(kernel, x, weight, "column") + bias, tolerance)


def test_slices_beside_nans(kernel, device):
    """The layer may read past a view's last row, and must not let that show."""
    x, weight = uneven(16, 640, device), kernel.quantize_weight_fp8_block128(uneven(256, 640, device))
    for start, rows in ((0, 13), (1, 13), (3, 13), (4, 5)):
        codes, scales = kernel.quantize_fp8_block128_bf16(x, scale_layout="column")
        bits(codes)[start + rows :], scales[start + rows :] = 0x7F, torch.nan
        roomy = torch.full((2, 8), torch.nan, device=device)[:, :5].copy_(weight[1])
        part = slice(start, start + rows)
        result = kernel.fp8_linear(codes[part], scales[part], weight[0].T.contiguous().T, roomy)
        assert_rows_close(result, exact_product(kernel, x[part], weight, "column"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_nan_stays_in_its_row(kernel, device, layout):
    x, weight = uneven(5, 256, device), kernel.quantize_weight_fp8_block128(uneven(128, 256, device))
    x[4, 7] = torch.nan
    result = kernel.fp8_linear(*kernel.quantize_fp8_block128_bf16(x, scale_layout=layout), *weight)
    assert result[4].isnan().all() and result[:4].isfinite().all()


def test_the_dequantising_path(kernel, linear_module, monkeypatch, device):
    monkeypatch.setattr(kernel._weight_parts, "CHUNK_ELEMENTS", 2 * 128 * 384)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    monkeypatch.setattr(linear_module, "_has_blockwise_matmul", linear_module._has_blockwise_matmul.__wrapped__)
    x, weight = uneven(7, 384, device), kernel.quantize_weight_fp8_block128(uneven(640, 384, device))
    bias = torch.randn(640).to(device)
    with pytest.warns(UserWarning, match="dequantises") if device == "cuda" else torch.autocast("cpu"):
        result = kernel.fp8_linear(*reference.quantize(x), *weight, bias)
    assert_rows_close(result, exact_product(kernel, x, weight, "row") + bias)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("codes", lambda x: x.float(), "must be torch.float8_e4m3fn"),
        ("codes", lambda x: x[:, :128], "must be 256 wide"),
        ("codes", lambda x: None, "must be a tensor"),
        ("scales", lambda x: x[:2], "must have shape [3, 2]"),
        ("scales", lambda x: x.int(), "must have shape [3, 1]"),
        ("weight_codes", lambda x: x[:64], "must be [N, K], both positive multiples of 128"),
        ("weight_codes", lambda x: x.to("meta"), "is on meta"),
        ("weight_scales", lambda x: x.T, "must have shape [1, 2]"),
        ("bias", lambda x: x[:5], "must have shape [128]"),
        ("out_dtype", lambda x: torch.int8, "must be"),
    ],
)
def test_a_bad_argument(kernel, name, change, message):
    values = *reference.quantize(torch.randn(3, 256)), *kernel.quantize_weight_fp8_block128(torch.randn(128, 256))
    call = dict(zip(("codes", "scales", "weight_codes", "weight_scales"), values, strict=True))
    call |= {"bias": torch.ones(128), "out_dtype": torch.float32}
    with pytest.raises((TypeError, ValueError), match="^" + re.escape(f"{name} {message}")):
        kernel.fp8_linear(**{**call, name: change(call[name])})


@pytest.mark.parametrize(
    "weight", [torch.ones(128, 192), torch.ones(128), torch.ones(0, 128), torch.ones(128, 128).int()]
)
def test_a_bad_weight(kernel, weight):
    with pytest.raises(ValueError, match=r"^weight must be"):
        kernel.quantize_weight_fp8_block128(weight)
