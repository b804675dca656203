"""What only the adaptive layer norm has: a gain and a shift for each sample. The other modules test it as any norm."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    ADAPTIVE,
    DTYPES,
    LAYOUTS,
    assert_right,
    assert_same,
    buffers_like,
    dequantise,
    make_tensors,
    producer,
    reference,
    run_and_judge,
)
from torch.nn import functional


@pytest.fixture
def run(kernel):
    return producer(kernel, ADAPTIVE)


@settings(max_examples=120)
@given(data=st.data())
def test_any_mix_of_options(kernel, device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 2**31)))
    leading = data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=3))
    width, dtype = 128 * data.draw(st.integers(4, 40)), pick(*DTYPES)
    x = (torch.randn(*leading, width) + pick(0, 0.5)) * pick(1, 1e-3, 30)
    modulations = []
    for _ in range(2):
        projection = (torch.randn(leading[0], 6 * width) * pick(1, 0.05)).to(device, pick(dtype, torch.float32))
        chunk = projection.chunk(6, 1)[pick(0, 1, 5)]
        modulations.append(pick(chunk, chunk.contiguous(), chunk.view(len(x), *[1] * (len(leading) - 1), width)))
    options = {
        "eps": pick(1e-6, 0, 0.1),
        "scale_layout": pick(*LAYOUTS),
        "power_of_two": pick(False, True),
        "round_intermediate": pick(False, True),
    }
    run_and_judge(kernel, ADAPTIVE, [x.to(device, dtype), *modulations], **options)


@pytest.mark.parametrize("vector_dtype", [None, torch.float32])
def test_against_torchs_layer_norm_in_fp64(run, device, vector_dtype):
    """A code has three bits of mantissa, and its smallest step is 2^-9."""
    tensors = make_tensors(ADAPTIVE, (3, 17, 1152), device, vector_dtype=vector_dtype)
    x, gain, shift = (tensor.double() for tensor in tensors)
    wanted = functional.layer_norm(x, (1152,), eps=1e-6) * (1 + gain[:, None]) + shift[:, None]
    codes, scales = run(*tensors)
    torch.testing.assert_close(scales.double() * 448, wanted.unflatten(-1, (-1, 128)).abs().amax(-1), rtol=1e-5, atol=0)
    torch.testing.assert_close(dequantise(codes, scales), wanted, rtol=2**-4, atol=2**-10 * scales.max().item())


@pytest.mark.parametrize(("batches", "tokens", "width"), [(5, 3, 128), (3, 67, 384), (2, 700, 3072)])
@pytest.mark.parametrize("vector_dtype", [None, torch.float32])
def test_each_sample_is_as_if_alone(run, device, batches, tokens, width, vector_dtype):
    """With narrow rows, one block holds rows of several samples."""
    tensors = make_tensors(ADAPTIVE, (batches, tokens, width), device, vector_dtype=vector_dtype)
    tensors[0][:, ::3] += 5
    whole = run(*tensors, scale_layout="column")
    for sample in range(batches):
        x, gain, shift = (tensor[sample : sample + 1] for tensor in tensors)
        for part in slice(0, 1), slice(-2, None):
            assert_same(run(x[:, part], gain, shift), [result[sample : sample + 1, part] for result in whole])
    assert_right(ADAPTIVE, tensors, whole)


@pytest.mark.parametrize("between", [(), (1,)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_chunks_of_a_projection_are_read_in_place(run, device, monkeypatch, between, dtype):
    """A call that needs a copy goes through an operator."""
    (x,) = make_tensors("quantize", (3, 5, 384), device)
    shift, gain, *_ = torch.randn(3, *between, 6 * 384).to(device, dtype).chunk(6, -1)
    wanted = run(x, gain.reshape(3, 384).clone(), shift.reshape(3, 384).clone())
    monkeypatch.delattr(torch._ops.OpOverload, "__call__")
    assert_same(run(x, gain, shift, **buffers_like(wanted)), wanted)


def test_one_modulation_expanded_over_the_batch(run, device):
    x, gain, shift = make_tensors(ADAPTIVE, (3, 5, 384), device)
    assert_same(run(x, gain[:1].expand(3, -1), shift), run(x, gain[:1].repeat(3, 1), shift))


@pytest.mark.parametrize(("round_intermediate", "peak"), [(False, 1 + 2**-10), (True, 1)])
def test_one_is_added_in_fp32(run, device, round_intermediate, peak):
    x = torch.tensor([1, -1], dtype=torch.bfloat16, device=device).repeat(1, 1, 64)
    gain = torch.full_like(x, 2**-10)
    _, scales = run(x, gain, torch.zeros_like(gain), 0, round_intermediate=round_intermediate)
    assert scales.item() * 448 == pytest.approx(peak, rel=1e-6)


def test_a_gain_of_minus_one_leaves_the_shift(kernel, run, device):
    x, gain, shift = make_tensors(ADAPTIVE, (3, 4, 384), device)
    results = run(x, gain.fill_(-1), shift, round_intermediate=True)
    assert_same(results, kernel.quantize_fp8_block128_bf16(shift[:, None].expand_as(x)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wide", [("gain",), ("shift",), ("gain", "shift")], ids="-".join)
def test_rounding_follows_torchs_promotion(run, device, dtype, wide):
    x, gain, shift = make_tensors(ADAPTIVE, (4, 16, 2048), "cpu", dtype, torch.float32)
    gain, shift = (
        m[:, None] if name in wide else m[:, None].to(dtype) for name, m in (("gain", gain), ("shift", shift))
    )
    wanted, _ = reference.quantize((functional.layer_norm(x, (2048,), eps=1e-6) * (1 + gain) + shift).to(dtype))

    def share_that_differs(rounded):
        codes, _ = run(x.to(device), gain.to(device), shift.to(device), round_intermediate=rounded)
        return reference.steps_apart(codes.cpu(), wanted).float().mean()

    assert share_that_differs(True) < min(2e-4, share_that_differs(False) / 10)


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 0.001), (torch.float16, 0.005)])
def test_few_values_are_excused_as_near_ties(dtype, most):
    x = torch.randn(64, 4096).to(dtype)
    assert 0 < reference.near_ties(ADAPTIVE, x, round_intermediate=True).float().mean() < most
    assert not reference.near_ties(ADAPTIVE, x).any()
    assert not reference.near_ties("layer_norm", x, round_intermediate=True).any()


@pytest.mark.parametrize("name", ["gain", "shift"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda m: m.half(), ValueError, "must be bfloat16 or float32, got float16"),
        (lambda m: m[0], ValueError, "must have shape [3, 256] or [3, 1, 256], got [256]"),
        (lambda m: m[:1], ValueError, "must have shape [3, 256] or [3, 1, 256], got [1, 256]"),
        (lambda m: m[:, :128], ValueError, "must have shape [3, 256] or [3, 1, 256], got [3, 128]"),
        (lambda m: m[None], ValueError, "must have shape [3, 256] or [3, 1, 256], got [1, 3, 256]"),
        (lambda m: m.expand(3, 3, 256), ValueError, "must have shape [3, 256] or [3, 1, 256], got [3, 3, 256]"),
        (lambda m: m[:, None, None], ValueError, "must have shape [3, 256] or [3, 1, 256], got [3, 1, 1, 256]"),
        (lambda m: m[0, 0], ValueError, "must have shape [3, 256] or [3, 1, 256], got []"),
        (lambda m: m.to("meta"), ValueError, "is on meta"),
        (lambda m: None, TypeError, "must be a tensor, got NoneType"),
        (lambda m: 1.0, TypeError, "must be a tensor, got float"),
    ],
)
def test_a_bad_modulation(run, device, name, change, error, message):
    call = dict(zip(("input", "gain", "shift"), make_tensors(ADAPTIVE, (3, 3, 256), device), strict=True))
    buffers = buffers_like(run(**call))
    for given_buffers in {}, buffers:
        with pytest.raises(error, match="^" + re.escape(f"{name} {message}")):
            run(**{**call, name: change(call[name])}, **given_buffers)
    assert_same(buffers.values(), buffers_like(list(buffers.values())).values())


def test_other_bad_arguments(run, device):
    x, gain, shift = make_tensors(ADAPTIVE, (3, 2, 256), device)
    with pytest.raises(ValueError, match=re.escape("input must have shape [batch, ..., dim], got [256]")):
        run(x[0, 0], gain[0], shift[0])
    with pytest.raises(ValueError, match=r"^eps must be finite and not negative"):
        run(x, gain, shift, -1)
    with pytest.raises(ValueError, match=r"^output overlaps shift"):
        run(x, gain, shift, output=shift.view(torch.float8_e4m3fn).view(3, 2, 256))
    with pytest.raises(ValueError, match=r"^input must be at most 65536 wide"):
        run(*make_tensors(ADAPTIVE, (1, 1, 65664), device))


def test_compiled_with_any_batch_and_token_count(run, device):
    def block(x, projection):
        shift, gain, *_ = projection[:, None].chunk(6, -1)
        return run(x, gain, shift, scale_layout="column")

    torch._dynamo.reset()
    compiled = torch.compile(
        block, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for batches, tokens in (2, 5), (3, 8), (1, 3):
        x, projection = (torch.randn(batches, *shape).bfloat16().to(device) for shape in ((tokens, 384), (6 * 384,)))
        assert_same(compiled(x, projection), block(x, projection))
