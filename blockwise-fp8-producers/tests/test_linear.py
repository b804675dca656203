"""`fp8_linear`, against the product of its operands' values in fp64."""

import re

import pytest
import torch
from common.loading import forget_calls, internal
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_support import E8M0, FP8, assert_rows_close, on, random_rows, random_weight, weight_factors
from support import LAYOUTS, assert_same, bits, dequantise

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
WEIGHT_SCALES = [torch.float32, torch.bfloat16, E8M0]


def multiply_and_judge(kernel, device, shape, n, layout="row", scales_dtype=torch.float32, bias=None, **options):
    *rows, x = random_rows(*shape, layout=layout)
    *weight, w = random_weight(n, shape[-1], dtype=scales_dtype)
    result = kernel.fp8_linear(*on(device, *rows, *weight, bias), **options)
    assert result.dtype == options.get("out_dtype", torch.bfloat16)
    assert_rows_close(result, x @ w.T + (0 if bias is None else bias.double()))


@pytest.mark.kernels_ci
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_producers_results(kernel, path, layout):
    *weight, w = random_weight(576, 640)
    for rows in (0, 1, 5, 67):
        x = (torch.randn(rows, 640) * torch.rand(rows, 1)).bfloat16().to(path)
        result = kernel.fp8_linear(*kernel.quantize_fp8_block128_bf16(x, scale_layout=layout), *on(path, *weight))
        values = dequantise(*kernel.quantize_fp8_block128_bf16(x, power_of_two=layout == "packed_ue8m0"))
        assert_rows_close(result, values.cpu() @ w.T)


@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [(1, 64, 128), (3, 100, 1152), (16, 129, 2304), (33, 72, 1024), (64, 776, 256), (130, 136, 384), (257, 520, 256)],
)
def test_sizes(kernel, path, rows, n, k):
    multiply_and_judge(kernel, path, (rows, k), n)


@settings(max_examples=12)
@given(
    rows=st.integers(1, 140),
    n=st.integers(8, 280) | st.integers(1, 35).map(lambda eighths: 8 * eighths),
    groups=st.integers(1, 9),
    layout=st.sampled_from(LAYOUTS),
    scales_dtype=st.sampled_from(WEIGHT_SCALES),
    seed=st.integers(0, 999),
)
def test_random_products(kernel, path, rows, n, groups, layout, scales_dtype, seed):
    torch.manual_seed(seed)
    multiply_and_judge(kernel, path, (rows, 128 * groups), n, layout, scales_dtype)


@pytest.mark.parametrize(
    ("out_dtype", "bias_dtype"), list(zip(FLOATS * 2, FLOATS + FLOATS[1:] + FLOATS[:1], strict=True))
)
def test_bias_and_leading_dims(kernel, path, out_dtype, bias_dtype):
    bias = (torch.randn(200) / 2).to(bias_dtype)
    multiply_and_judge(kernel, path, (3, 5, 1024), 200, "column", bias=bias, out_dtype=out_dtype)
    multiply_and_judge(kernel, path, (1024,), 200, bias=bias, out_dtype=out_dtype)


def test_every_code_has_its_value(kernel, path):
    """Each sum has one term, and is exact. A NaN code spoils its row of the input, or its column."""
    every = torch.arange(256, dtype=torch.uint8)
    place = torch.arange(256) % 128
    codes = torch.zeros(256, 128, dtype=torch.uint8).index_put((torch.arange(256), place), every).view(FP8)
    ones = torch.ones(8, 128).to(FP8)
    wanted = every.view(FP8).float()[:, None].expand(256, 8)
    as_rows = kernel.fp8_linear(*on(path, codes, torch.ones(256, 1), ones, torch.ones(1, 1)), out_dtype=torch.float32)
    as_weight = kernel.fp8_linear(*on(path, ones, torch.ones(8, 1), codes, torch.ones(2, 1)), out_dtype=torch.float32)
    torch.testing.assert_close([as_rows.cpu(), as_weight.cpu().T], [wanted, wanted], rtol=0, atol=0, equal_nan=True)


def test_the_ends_of_e8m0(kernel, path):
    exponents = torch.tensor([0, 1, 127, 200, 255], dtype=torch.uint8)
    codes = torch.eye(1, 128).to(FP8)
    operands = codes, torch.full((1, 1), 2.0**20), codes.expand(640, 128), exponents.view(E8M0)[:, None]
    result = kernel.fp8_linear(*on(path, *operands), out_dtype=torch.float32)
    wanted = torch.tensor([2.0**-107, 2.0**-106, 2.0**20, 2.0**93, torch.nan]).repeat_interleave(128)
    torch.testing.assert_close(result.cpu()[0], wanted, rtol=0, atol=0, equal_nan=True)


def test_the_ends_of_packed_scales(kernel, path):
    words = torch.tensor([[0], [1], [127], [255]], dtype=torch.int32)
    codes = torch.eye(1, 128).to(FP8)
    operands = codes.expand(4, 128), words, codes.expand(8, 128), torch.full((1, 1), 2.0**20)
    result = kernel.fp8_linear(*on(path, *operands), out_dtype=torch.float32)
    wanted = torch.tensor([2.0**-107, 2.0**-106, 2.0**20, torch.nan])
    torch.testing.assert_close(result.cpu()[:, 0], wanted, rtol=0, atol=0, equal_nan=True)


def test_a_long_sum_of_equal_signs_loses_nothing(kernel, path):
    """Hopper's FP8 accumulators drop low bits, so a sum that stayed in them would fall far short."""
    k = 128 * 112
    codes, weight = (torch.rand(rows, k).add(1).to(FP8) for rows in (2, 64))
    operands = codes, torch.ones(2, k // 128), weight, torch.ones(1, k // 128)
    result = kernel.fp8_linear(*on(path, *operands), out_dtype=torch.float32)
    assert_rows_close(result, codes.double() @ weight.double().T, tolerance=0.001)


def surrounded(x, device, before, gap):
    """Return `x` as a view of a larger tensor of NaN, with `gap` more elements in each row."""
    width = x.shape[1] + gap
    storage = torch.full((before + (len(x) + 3) * width,), torch.nan).to(x.dtype).to(device)
    return storage[before:].view(-1, width)[1 : 1 + len(x), : x.shape[1]].copy_(x)


@pytest.mark.parametrize(("before", "gap"), [(0, 16), (3, 16), (0, 5)], ids=["aligned", "shifted", "odd rows"])
def test_views_among_nans(kernel, path, before, gap):
    *rows, x = random_rows(13, 1024)
    *weight, w = random_weight(136, 1024)
    bias = torch.randn(136, 1)
    *operands, bias_view = (surrounded(each, path, before, gap) for each in (*rows, *weight, bias))
    for _ in range(2):  # The second call finds a guard.
        assert_rows_close(kernel.fp8_linear(*operands, bias_view[:, 0]), x @ w.T + bias.T)


def test_one_prepared_call_meets_any_address(kernel, path):
    *rows, x = random_rows(4, 256)
    *weight, w = random_weight(64, 256)
    for before in (0, 0, 7, 16):
        assert_rows_close(kernel.fp8_linear(*(surrounded(each, path, before, 0) for each in (*rows, *weight))), x @ w.T)


def test_strides_that_need_copies(kernel, path):
    codes, scales, x = on(path, *random_rows(4, 6, 256))
    weight, weight_scales, w = on(path, *random_weight(200, 256))
    transposed = weight.T.contiguous().T, weight_scales.T.contiguous().T
    assert_rows_close(kernel.fp8_linear(codes[:, 1:4], scales[:, 1:4], *transposed), x[:, 1:4] @ w.T)
    repeated = (each[0, :1].expand(5, -1) for each in (codes, scales))
    assert_rows_close(kernel.fp8_linear(*repeated, weight, weight_scales), x[0, :1].expand(5, -1) @ w.T)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_in_its_row(kernel, path, layout, value):
    x = torch.randn(5, 1024).bfloat16()
    x[3, 7] = value
    weight = on(path, *random_weight(64, 1024)[:2])
    result = kernel.fp8_linear(*kernel.quantize_fp8_block128_bf16(x.to(path), scale_layout=layout), *weight)
    assert result[3].isnan().all() and result[[0, 1, 2, 4]].isfinite().all()


def test_up_to_64_rows_do_not_depend_on_their_batch(kernel, triton_path):
    codes, scales, *weight = on(triton_path, *random_rows(64, 2048)[:2], *random_weight(136, 2048)[:2])
    whole = kernel.fp8_linear(codes, scales, *weight, out_dtype=torch.float32)
    for part in (slice(5, 6), slice(3, 19), slice(30, 50), slice(0, 40)):
        assert_same([kernel.fp8_linear(codes[part], scales[part], *weight, out_dtype=torch.float32)], [whole[part]])


@pytest.mark.parametrize("splits", [2, 3, 5, 8])
def test_any_number_of_splits(kernel, triton_path, monkeypatch, splits):
    """Seven groups do not divide evenly. The counters must be ready for the next launch."""
    monkeypatch.setattr(internal(kernel, "_gpu.portable.plan"), "_splits", lambda problem, gpu: splits)
    for _ in range(2):
        multiply_and_judge(kernel, triton_path, (66, 896), 72, bias=torch.randn(72))


def test_the_cpu_takes_a_weight_in_parts(kernel, monkeypatch):
    monkeypatch.setattr(kernel._weight_parts, "CHUNK_ELEMENTS", 2 * 128 * 384)
    with torch.autocast("cpu"):
        multiply_and_judge(kernel, "cpu", (7, 384), 600, bias=torch.randn(600), out_dtype=torch.float32)


def test_a_call_that_was_prepared_follows_its_tensors(kernel, path):
    forget_calls(kernel, setattr)
    codes, scales, x = on(path, *random_rows(4, 256))
    weight, weight_scales, _ = on(path, *random_weight(64, 256))
    for _ in range(3):
        weight_scales.mul_(2)
        bits(weight).bitwise_xor_(0x80)
        wanted = x @ (weight.double() * weight_factors(weight_scales, 64)).T
        assert_rows_close(kernel.fp8_linear(codes, scales, weight, weight_scales), wanted)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("codes", lambda x: x.float(), "must be torch.float8_e4m3fn"),
        ("codes", lambda x: x[:, :128], "must be 256 wide"),
        ("codes", lambda x: None, "must be a tensor"),
        ("scales", lambda x: x[:2], "must have shape [3, 2]"),
        ("scales", lambda x: x.int(), "must have shape [3, 1]"),
        ("scales", lambda x: x.to_sparse(), "must be a dense tensor"),
        ("weight_codes", lambda x: x[:, :64], "must be [N, K], not empty and with K a multiple of 128"),
        ("weight_codes", lambda x: x[None], "must be [N, K]"),
        ("weight_codes", lambda x: x.to("meta"), "is on meta"),
        ("weight_codes", lambda x: [1], "must be a tensor"),
        ("weight_scales", lambda x: x.T, "must have shape [1, 2]"),
        ("weight_scales", lambda x: x.half(), "must be torch.float32 or torch.bfloat16 or torch.float8_e8m0fnu"),
        ("weight_scales", lambda x: None, "must be a tensor"),
        ("bias", lambda x: x[:5], "must have shape [128]"),
        ("bias", lambda x: 1.0, "must be a tensor"),
        ("out_dtype", lambda x: torch.int8, "must be"),
        ("out_dtype", lambda x: [], "must be"),
    ],
)
def test_a_bad_argument(kernel, device, name, change, message):
    values = on(device, *random_rows(3, 256)[:2], *random_weight(128, 256)[:2], torch.ones(128))
    call = dict(zip(("codes", "scales", "weight_codes", "weight_scales", "bias"), values, strict=True))
    call["out_dtype"] = torch.float32
    kernel.fp8_linear(**call)  # The bad call must get past this one's guard.
    with pytest.raises((TypeError, ValueError), match="^" + re.escape(f"{name} {message}")):
        kernel.fp8_linear(**{**call, name: change(call[name])})


@pytest.mark.gpu
def test_an_old_gpu_is_refused(kernel, monkeypatch):
    forget_calls(kernel, monkeypatch.setattr)
    operands = on("cuda", *random_rows(3, 128)[:2], *random_weight(8, 128)[:2])
    turing = type("Properties", (), {"name": "Tesla T4", "major": 7, "minor": 5})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: turing)
    internal(kernel, "_common.runtime").describe.cache_clear()
    with pytest.raises(NotImplementedError, match=r"^cuda:0 is a Tesla T4, but .* compute capability 8.0 or newer"):
        kernel.fp8_linear(*operands)


def test_too_many_rows_are_refused_at_once(kernel):
    rows = (each.expand(2**30 + 1, -1) for each in random_rows(1, 128)[:2])
    with pytest.raises(ValueError, match=r"^codes must have at most 2\^30 rows"):
        kernel.fp8_linear(*rows, *random_weight(128, 128)[:2])
