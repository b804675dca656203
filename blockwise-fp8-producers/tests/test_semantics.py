"""Cases whose right answer is known without the reference."""

import math

import pytest
import torch
from support import (
    DTYPES,
    NORMS,
    OPS,
    TENSORS,
    assert_same,
    bits,
    dequantise,
    make_tensors,
    producer,
    reference,
    run_and_judge,
)
from torch.nn import functional

FLOOR = torch.tensor(1e-12).item()


def group(values, device, dtype=torch.bfloat16, fill=0.0):
    return torch.tensor([*values, *[fill] * (128 - len(values))], device=device, dtype=dtype)


def first(codes, count):
    return codes.float().flatten()[:count].tolist()


def quantize_fp32(kernel, device, values, **options):
    """An RMSNorm of ones hands its fp32 weight to the quantiser unchanged."""
    ones = torch.ones(128, device=device, dtype=torch.bfloat16)
    return kernel.rms_norm_fp8_block128_bf16(ones, group(values, device, torch.float32), 0, **options)


@pytest.mark.parametrize("op", OPS)
def test_zeros_give_zero_codes_and_the_smallest_scale(kernel, device, op):
    *_, codes, scales = producer(kernel, op)(*map(torch.zeros_like, make_tensors(op, (2, 256), device)))
    assert bits(codes).count_nonzero() == 0
    assert scales.unique().tolist() == [FLOOR]


def test_tiny_values_keep_their_precision(kernel, device):
    x = (torch.randn(4, 128) * 1e-8).bfloat16().to(device)
    codes, scales = kernel.quantize_fp8_block128_bf16(x)
    assert codes.float().abs().amax(-1).tolist() == [448] * 4
    assert (dequantise(codes, scales) - x).norm() < 0.04 * x.double().norm()


@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding(kernel, device, dtype):
    codes, scales = kernel.quantize_fp8_block128_bf16(group([448, -448, 17, 19, 2**-9, 2**-10, -0.0], device, dtype))
    assert (first(codes, 6), scales.item()) == ([448, -448, 16, 20, 2**-9, 0], 1)
    assert bits(codes)[6] == 0x80


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_largest_value_is_448(kernel, device, dtype):
    largest = torch.finfo(dtype).max
    codes, scales = kernel.quantize_fp8_block128_bf16(group([largest, -largest], device, dtype))
    assert first(codes, 2) == [448, -448]
    assert scales.item() == pytest.approx(largest / 448)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("options", [{}, {"power_of_two": True}, {"scale_layout": "packed_ue8m0"}])
def test_a_bad_value_stays_visible_and_in_its_place(kernel, device, op, bad, options):
    tensors = make_tensors(op, (3, 384), device)
    *_, clean, _ = producer(kernel, op)(*tensors, **options)
    tensors[0][1, 200] = bad
    *_, codes, scales = run_and_judge(kernel, op, tensors, **options)
    assert codes[1, 200].float().isnan()
    assert "scale_layout" in options or not scales[1, 1].isfinite()
    reach = slice(None) if op in NORMS else slice(128, 256)
    bits(codes)[1, reach] = bits(clean)[1, reach]
    assert_same([codes], [clean])


def test_a_limit_does_not_hide_a_nan(kernel, device):
    nan, one = group([math.nan], device), group([], device, fill=1)
    for gate, up in ((nan, one), (one, nan)):
        assert kernel.silu_mul_fp8_block128_bf16(gate, up, limit=7)[1].isnan().all()


@pytest.mark.parametrize(("round_intermediate", "code"), [(False, 18), (True, 16)])
def test_intermediate_rounding(kernel, device, round_intermediate, code):
    assert first(quantize_fp32(kernel, device, [448, 17.03], round_intermediate=round_intermediate)[0], 2) == [
        448,
        code,
    ]


def llama_norm(x, weight):
    return weight * (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gemma_norm(x, weight):
    return functional.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), 1e-6).to(x.dtype)


def adaptive_norm(x, gain, shift):
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + gain) + shift


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("op", "options", "unfused"),
    [
        ("adaptive_layer_norm", {}, adaptive_norm),
        ("rms_norm", {}, llama_norm),
        ("rms_norm", {"weight_offset": 1}, gemma_norm),
        ("residual_add_rms_norm", {}, lambda residual, x, weight: llama_norm(residual + x, weight)),
        ("layer_norm", {}, lambda x, weight, bias: functional.layer_norm(x, x.shape[-1:], weight, bias, 1e-6)),
        ("gelu_tanh_bias", {}, lambda x, bias: functional.gelu(x + bias, approximate="tanh")),
        ("silu_mul", {}, lambda gate, up: functional.silu(gate) * up),
        ("silu_mul", {"limit": 1.003}, lambda g, u: functional.silu(g.clamp(max=1.003)) * u.clamp(-1.003, 1.003)),
    ],
)
def test_intermediate_rounding_matches_an_unfused_model(kernel, device, dtype, op, options, unfused):
    tensors = make_tensors(op, (64, 2048), "cpu", dtype)
    wanted, _ = reference.quantize(unfused(*tensors))

    def share_that_differs(rounded):
        codes = producer(kernel, op)(*(x.to(device) for x in tensors), round_intermediate=rounded, **options)[-2]
        return reference.steps_apart(codes.cpu(), wanted).float().mean()

    assert share_that_differs(True) < min(2e-4, share_that_differs(False) / 10)


@pytest.mark.parametrize(("peak", "scale", "code"), [(300, 1, 288), (448, 1, 448), (450, 2, 224), (0, 2**-39, 0)])
def test_powers_of_two_round_up_before_quantising(kernel, device, peak, scale, code):
    codes, scales = kernel.quantize_fp8_block128_bf16(group([peak], device), power_of_two=True)
    assert (first(codes, 1), scales.item()) == ([code], scale)


def test_a_scale_one_float_above_a_power_of_two(kernel, device):
    peak = torch.tensor(448 * 256.0).nextafter(torch.tensor(math.inf)).item()
    assert quantize_fp32(kernel, device, [peak])[1].item() == 256 + 2**-15
    assert quantize_fp32(kernel, device, [peak], power_of_two=True)[1].item() == 512


def test_packed_exponents(kernel, device):
    x = torch.cat([group([448 * 2.0**power], device) for power in (0, 1, -3, 10, 2)])
    _, scales = kernel.quantize_fp8_block128_bf16(x[None], scale_layout="packed_ue8m0")
    assert scales.cpu().contiguous().numpy().tobytes() == bytes([127, 128, 124, 137, 129, 0, 0, 0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mean", [0.9, 1.1, 30, 1000])
def test_layer_norm_far_from_zero(kernel, device, dtype, mean):
    """Every other row is moved, so that a block holds both kinds."""
    x, weight, bias = make_tensors("layer_norm", (6, 384), device, torch.float32)
    x[::2] += mean
    run_and_judge(kernel, "layer_norm", [x.to(dtype), weight.to(dtype), bias.to(dtype)])


@pytest.mark.parametrize("width", [384, 7168, 65408])
def test_layer_norm_of_a_constant_row_is_the_bias(kernel, device, width):
    x, weight, bias = make_tensors("layer_norm", (1, width), device, torch.float16)
    results = kernel.layer_norm_fp8_block128_bf16(x.fill_(999.5), weight, bias, round_intermediate=True)
    assert_same(results, kernel.quantize_fp8_block128_bf16(bias[None]))


@pytest.mark.parametrize("op", NORMS)
def test_fp16_is_not_squared_in_fp16(kernel, device, op):
    tensors = make_tensors(op, (2, 256), device, torch.float16)
    tensors[0] *= 300
    assert run_and_judge(kernel, op, tensors)[-1].isfinite().all()


def test_the_offset_is_added_in_fp32(kernel, device):
    ones = group([], device, fill=1)
    _, scales = kernel.rms_norm_fp8_block128_bf16(ones, ones * 2**-10, 0, weight_offset=1)
    assert scales.item() * 448 == pytest.approx(1 + 2**-10, rel=1e-6)


def test_the_norm_sees_the_rounded_sum(kernel, device):
    residual, x, weight = make_tensors("residual_add_rms_norm", (5, 1024), device)
    total, *results = kernel.residual_add_rms_norm_fp8_block128_bf16(residual, x, weight)
    assert_same([total, *results], [residual + x, *kernel.rms_norm_fp8_block128_bf16(residual + x, weight)])


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "residual_add_rms_norm", "gelu_tanh_bias"])
def test_absent_vectors_are_neutral(kernel, device, op):
    rows = make_tensors(op, (5, 384), device)[: TENSORS[op].count("r")]
    neutral = {"layer_norm": (1, 0), "gelu_tanh_bias": (0,)}.get(op, (1,))
    given = producer(kernel, op)(*rows, *(torch.full((384,), float(value), device=device) for value in neutral))
    assert_same(producer(kernel, op)(*rows, *[None] * len(neutral)), given)


@pytest.mark.parametrize("x", [-3, -5.5])
def test_gelu_is_the_tanh_form_down_its_tail(kernel, device, x):
    wanted = x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    assert x != -3 or round(wanted, 4) == -0.0036
    assert first(dequantise(*kernel.gelu_tanh_fp8_block128_bf16(group([x], device))), 1) == pytest.approx(
        [wanted], rel=1e-5
    )


def test_a_closed_gate_is_zero(kernel, device):
    codes, scales = kernel.silu_mul_fp8_block128_bf16(group([-100, -1e30], device), group([], device, fill=1))
    assert (first(codes, 2), scales.item()) == ([0, 0], FLOOR)


@pytest.mark.parametrize(
    ("gate", "up", "limit", "wanted"),
    [
        (20, 20, None, 400),
        (20, 20, 10, 99.995),
        (20, -20, 10, -99.995),
        (-12, 20, 10, -120 / (1 + math.exp(12))),
        (20, -1, None, -20),
    ],
)
def test_the_gate_comes_first_and_is_capped_above_only(kernel, device, gate, up, limit, wanted):
    gate_up = torch.cat([group([gate], device), group([up], device)])
    results = kernel.silu_mul_merged_fp8_block128_bf16(gate_up, limit=limit)
    assert first(dequantise(*results), 1) == pytest.approx([wanted], rel=1e-5)
