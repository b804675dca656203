"""Bad arguments are refused by name, and nothing is written."""

import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import OPS, assert_same, buffers_like, make_tensors, producer

E4M3 = torch.float8_e4m3fn


def as_codes(x):
    return x.view(E4M3)[:, :256]


def freed(x):
    """As FSDP leaves a parameter between uses."""
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


@pytest.fixture
def call(kernel, device):
    """The arguments of a good call with every buffer."""
    residual, x, weight = make_tensors("residual_add_rms_norm", (6, 256), device)
    results = kernel.residual_add_rms_norm_fp8_block128_bf16(residual, x, weight)
    return {"residual": residual, "input": x, "weight": weight, **buffers_like(results)}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("residual", lambda c: c["residual"].float(), "must be bfloat16 or float16, got float32"),
        (
            "residual",
            lambda c: c["residual"][:, :192],
            "must have a last dim that is a positive multiple of 128, got [6, 192]",
        ),
        ("residual", lambda c: c["residual"][:, :0], "must have a last dim"),
        ("residual", lambda c: c["residual"][0, 0], "must have a last dim"),
        ("residual", lambda c: c["residual"].new_zeros(1, 65664), "must be at most 65536 wide"),
        ("residual", lambda c: c["residual"][:1].expand(2**31, -1), "must have under 2^38 elements"),
        ("input", lambda c: c["input"].half(), "must be bfloat16, got float16"),
        ("input", lambda c: c["input"][:1], "must have the shape of residual, [6, 256], got [1, 256]"),
        ("input", lambda c: c["input"].to("meta"), "is on meta"),
        ("input", lambda c: c["input"].to_sparse(), "must be a dense tensor"),
        ("weight", lambda c: c["weight"].half(), "must be bfloat16 or float32, got float16"),
        ("weight", lambda c: c["weight"][:128], "must have shape [256], got [128]"),
        ("weight", lambda c: c["weight"][0], "must have shape [256], got []"),
        ("weight", lambda c: freed(c["weight"]), "has no storage"),
        ("input", lambda c: freed(c["input"]), "has no storage"),
        ("residual_out", lambda c: c["residual_out"].detach().requires_grad_(), "requires a gradient"),
        ("eps", lambda c: -1e-6, "must be finite and not negative, got -1e-06"),
        ("eps", lambda c: math.nan, "must be finite"),
        ("weight_offset", lambda c: math.inf, "must be finite"),
        ("scale_layout", lambda c: "col", "must be one of ['row', 'column', 'packed_ue8m0'], got 'col'"),
        ("scale_layout", lambda c: ["row"], "must be one of"),
        ("output", lambda c: c["output"].view(torch.uint8), "must be float8_e4m3fn, got uint8"),
        ("output", lambda c: c["output"][:5], "must have shape [6, 256], got [5, 256]"),
        ("output", lambda c: c["output"][0, 0], "must have shape [6, 256], got []"),
        ("output", lambda c: c["output"][:1].expand(6, -1), "overlaps itself"),
        ("output", lambda c: as_codes(c["input"]), "overlaps input"),
        ("output", lambda c: as_codes(c["residual"]), "overlaps residual"),
        ("scale", lambda c: c["scale"].view(torch.int32), "must be float32, got int32"),
        ("scale", lambda c: c["scale"][:, :1], "must have shape [6, 2], got [6, 1]"),
        ("scale", lambda c: c["scale"].view(2, 6).T, "must be row-major for this scale_layout"),
        ("scale", lambda c: c["weight"].view(torch.float32)[-12:].view(6, 2), "overlaps weight"),
        ("residual_out", lambda c: c["residual_out"].view(torch.float16), "must be bfloat16, got float16"),
        ("residual_out", lambda c: c["residual_out"][1:], "must have shape [6, 256]"),
        ("residual_out", lambda c: c["input"], "overlaps input"),
        ("residual_out", lambda c: c["residual"].view(256, 6).T, "overlaps residual"),
    ],
)
def test_a_bad_value(kernel, call, name, change, message):
    before = [tensor.clone() for tensor in call.values()]
    with pytest.raises(ValueError, match="^" + re.escape(f"{name} {message}")):
        kernel.residual_add_rms_norm_fp8_block128_bf16(**{**call, name: change(call)})
    assert_same(call.values(), before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, value) for name in ("residual", "input") for value in (None, [1.0], 2.0)),
        *((name, value) for name in ("weight", "output", "scale", "residual_out") for value in ([1.0], 2.0)),
        *((name, value) for name in ("eps", "weight_offset") for value in (None, "1")),
        ("power_of_two", "no"),
        ("round_intermediate", None),
    ],
)
def test_a_bad_type(kernel, call, name, value):
    with pytest.raises(TypeError, match=f"^{name} must be a"):
        kernel.residual_add_rms_norm_fp8_block128_bf16(**{**call, name: value})
    with pytest.raises(TypeError, match=f"^{name} must be a"):
        kernel.residual_add_rms_norm_fp8_block128_bf16(
            **{key: call[key] for key in ("residual", "input", "weight")} | {name: value}
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["input", "weight", "output", "scale", "residual_out"])
def test_a_tensor_on_another_device(kernel, call, device, name):
    other = "cuda:0" if device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"^{name} is on {other}, but residual is on {device}"):
        kernel.residual_add_rms_norm_fp8_block128_bf16(**{**call, name: call[name].to(other)})


@pytest.mark.parametrize("op", OPS)
def test_a_width_with_a_tail(kernel, device, op):
    with pytest.raises(ValueError, match=r"^(input|residual|gate|gate_up) must have a last dim"):
        producer(kernel, op)(*make_tensors(op, (2, 2880), device))


def test_options_that_contradict_each_other(kernel, call):
    with pytest.raises(ValueError, match=r"^scale must be column-major"):
        kernel.residual_add_rms_norm_fp8_block128_bf16(**call, scale_layout="column")
    with pytest.raises(ValueError, match=r"^scale must be int32"):
        kernel.residual_add_rms_norm_fp8_block128_bf16(**call, scale_layout="packed_ue8m0")
    with pytest.raises(ValueError, match=r"^weight_offset must be 0 without a weight"):
        kernel.rms_norm_fp8_block128_bf16(call["input"], None, weight_offset=1)
    with pytest.raises(ValueError, match=r"^output overlaps scale"):
        kernel.quantize_fp8_block128_bf16(
            call["input"], output=call["output"], scale=call["output"].view(torch.float32)[:, :2]
        )


@pytest.mark.gpu
def test_out_of_memory_is_torchs_own_error(kernel):
    x = torch.ones(1, 256, dtype=torch.bfloat16, device="cuda").expand(2**30 - 1024, -1)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        kernel.quantize_fp8_block128_bf16(x)


@pytest.mark.parametrize("limit", [0, -1, math.nan])
def test_a_bad_limit(kernel, call, limit):
    with pytest.raises(ValueError, match=r"^limit must be positive"):
        kernel.silu_mul_merged_fp8_block128_bf16(call["input"], limit=limit)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 9), st.integers(0, 9)), min_size=2, max_size=2))
def test_no_overlap_goes_unnoticed(kernel, places):
    """Two views of one storage, judged by listing their elements."""
    storage, index = torch.zeros(4096, dtype=torch.bfloat16), torch.arange(4096)
    geometry = [((2, 3, 128), (64 * outer, 64 * inner, 1), 64 * offset) for offset, outer, inner in places]
    read, written = (index.as_strided(*place).flatten().tolist() for place in geometry)
    x, out = (storage.as_strided(*place) for place in geometry)
    harmless = len(set(written)) == len(written) and not set(written) & set(read)
    try:
        kernel.residual_add_rms_norm_fp8_block128_bf16(torch.ones_like(x), x, None, residual_out=out)
    except ValueError as error:
        assert str(error).startswith("residual_out overlaps")
        assert storage.count_nonzero() == 0
    else:
        assert harmless
        assert storage.nonzero().flatten().tolist() == sorted(written)
