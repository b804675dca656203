"""Every producer against the reference. Programs import `load_source_ops` from this module."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loading import load_source_ops
from support import (
    ADAPTIVE,
    DTYPES,
    LAYOUTS,
    NORMS,
    OPS,
    TENSORS,
    assert_same,
    make_tensors,
    producer,
    reference,
    run_and_judge,
    ties,
)

__all__ = ["load_source_ops"]


@pytest.mark.kernels_ci
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_against_the_reference(kernel, device, op, layout, dtype):
    run_and_judge(kernel, op, make_tensors(op, (51, 1152), device, dtype), scale_layout=layout)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", [128, 384, 7168, 12416, 17408, 32896, 65536])
def test_widths(kernel, device, op, width):
    for dtype in DTYPES:
        run_and_judge(kernel, op, make_tensors(op, (3, width), device, dtype))
        tensors = make_tensors(op, (3, width), device, dtype, torch.float32)
        run_and_judge(kernel, op, tensors, round_intermediate=True, scale_layout="column")


@pytest.mark.gpu
@pytest.mark.parametrize("op", NORMS)
def test_every_width(kernel, op):
    """With one row and with enough to change the plan. The reference runs on the GPU here."""
    pool = make_tensors(op, (150, 65536), "cuda")
    for width in range(128, 65537, 128):
        tensors = [tensor[..., :width] for tensor in pool]
        *_, codes, scales = results = producer(kernel, op)(*tensors)
        wanted_codes, wanted_scales = reference.quantize(reference.values(op, *tensors))
        steps = reference.steps_apart(codes, wanted_codes)
        assert steps.max() <= 1 and steps.float().mean() <= 0.005, width
        torch.testing.assert_close(scales, wanted_scales, rtol=1e-5, atol=0)
        alone = producer(kernel, op)(*(tensor[-1:] if tensor.dim() == 2 else tensor for tensor in tensors))
        assert_same(alone, [result[-1:] for result in results])


def test_a_norm_without_a_weight_gives_a_nearest_code_at_ties(kernel, device):
    torch.manual_seed(4)
    x = torch.randn(512).bfloat16() * 1e-3
    assert ties(x.double()).sum() == 6
    codes, _ = run_and_judge(kernel, "rms_norm", [x.to(device), None])
    groups = x.double().view(-1, 128)
    exact = (groups * 448 / groups.abs().amax(1, keepdim=True)).flatten()
    least_error = (exact.to(torch.float8_e4m3fn).double() - exact).abs()
    assert torch.equal((codes.cpu().double() - exact).abs(), least_error)


@pytest.mark.parametrize("op", [op for op in OPS if op != ADAPTIVE])  # test_adaptive.py has its mixes
@settings(max_examples=60)
@given(data=st.data())
def test_any_mix_of_options(kernel, device, op, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 2**31)))
    shape = (*data.draw(st.lists(st.integers(1, 7), max_size=3)), 128 * data.draw(st.integers(4, 40)))
    dtype = pick(*DTYPES)
    tensors = make_tensors(op, shape, device, dtype, torch.float32)
    for index, kind in enumerate(TENSORS[op]):
        if kind == "v":
            tensors[index] = pick(tensors[index].to(dtype), tensors[index], None)
        else:
            tensors[index] = tensors[index] * pick(1, 1e-3, 30)
    options = {
        "scale_layout": pick(*LAYOUTS),
        "power_of_two": pick(False, True),
        "round_intermediate": pick(False, True),
    }
    if op in NORMS:
        weighted = tensors[TENSORS[op].index("v")] is not None
        options |= {"eps": pick(1e-6, 0, 0.1), "weight_offset": pick(0.0, 1.0, -0.3) if weighted else 0.0}
    if op.startswith("silu"):
        options["limit"] = pick(None, 0.7, 7)
    run_and_judge(kernel, op, tensors, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_quantisation_of_every_value(kernel, device, dtype):
    """All finite values, in order and shuffled, which puts tiny ones beside huge ones."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.isfinite()]
    rows = torch.stack([values, *(values[torch.randperm(len(values))] for _ in range(7))]).to(device)
    run_and_judge(kernel, "quantize", [rows])
    run_and_judge(kernel, "quantize", [rows], power_of_two=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_quantisation_of_every_ratio(kernel, device, dtype):
    """Each mantissa of the peak, with each value that is near enough to it to get a code other than 0."""
    every = torch.arange(2**15).short().view(dtype)
    peaks = every[(every >= 64) & (every < 128)]
    values = every[(every >= 2**-14) & (every < 128)]
    values = torch.cat([values, values[: -len(values) % 127]]).view(1, -1, 127)
    peaks = peaks.view(-1, 1, 1).expand(-1, values.shape[1], 1)
    groups = torch.cat([peaks, -values.minimum(peaks)], -1).flatten(1)
    assert_same(kernel.quantize_fp8_block128_bf16(groups.to(device)), reference.quantize(groups))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_scale_of_every_peak(kernel, device, dtype):
    peaks = torch.arange(2**15).short().view(dtype)
    groups = (peaks[:, None].float() * torch.linspace(-1, 0.9, 128)).to(dtype)
    run_and_judge(kernel, "quantize", [groups.to(device)])
