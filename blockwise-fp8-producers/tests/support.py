"""Inputs for every producer, and the rules that results are judged by."""

import runpy
from types import SimpleNamespace

import torch
from loading import PROJECT

# From the source, so that the build under test does not judge itself.
reference = SimpleNamespace(**runpy.run_path(str(PROJECT / "torch-ext/blockwise_fp8_producers/_reference.py")))

# Each producer's tensors: r has rows, R has rows of twice the width, v is a vector, and m has a vector
# for each index of the first dim.
TENSORS = {
    "quantize": "r",
    "layer_norm": "rvv",
    "rms_norm": "rv",
    "residual_add_rms_norm": "rrv",
    "gelu_tanh": "r",
    "gelu_tanh_bias": "rv",
    "silu_mul": "rr",
    "silu_mul_merged": "R",
    "adaptive_layer_norm": "rmm",
}
OPS = list(TENSORS)
NORMS = [op for op in OPS if op.endswith("norm")]
ADAPTIVE = "adaptive_layer_norm"
COUNTED = ["quantize", "silu_mul", "silu_mul_merged"]
LAYOUTS = ["row", "column", "packed_ue8m0"]
DTYPES = [torch.bfloat16, torch.float16]
MAX_SHARE_OF_CODES = 0.005


def producer(kernel, op):
    return getattr(kernel, f"{op}_fp8_block128_bf16")


def make_tensors(op, shape, device, dtype=torch.bfloat16, vector_dtype=None):
    """Drawn on the CPU, so that every device sees the same numbers."""
    shapes = {"r": shape, "R": (*shape[:-1], 2 * shape[-1]), "v": shape[-1:], "m": (shape[0], shape[-1])}
    dtypes = {"r": dtype, "R": dtype, "v": vector_dtype or dtype, "m": vector_dtype or dtype}
    return [torch.randn(shapes[kind]).to(dtypes[kind]).to(device) for kind in TENSORS[op]]


def to_cpu(tensors):
    return [None if tensor is None else tensor.detach().cpu() for tensor in tensors]


def bits(x):
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


def assert_same(results, others):
    """Bit for bit."""
    for result, other in zip(results, others, strict=True):
        assert (result.shape, result.dtype) == (other.shape, other.dtype)
        differing = (bits(result) != bits(other.to(result.device))).nonzero()
        assert len(differing) == 0, f"{len(differing)} elements differ, the first at {differing[0].tolist()}"


def ties(values):
    """Return which fp64 values lie exactly midway between two codes, so that both are right.

    An RMSNorm without a weight has some, since its factor cancels and leaves ratios of 16-bit numbers.
    """
    groups = values.unflatten(-1, (-1, 128)).abs()
    scaled = (groups * 448 / groups.amax(-1, keepdim=True)).flatten(-2)
    step = (scaled.log2().floor().clamp(min=-6) - 3).exp2()
    return (scaled / step % 1 - 0.5).abs() < 1e-12


def assert_right(op, tensors, results, scale_layout="row", power_of_two=False, **options):
    """Against the CPU reference, in fp32 as defined and in fp64. Where those two part, either one will do."""
    tensors, (*total, codes, scales) = to_cpu(tensors), to_cpu(results)
    wanted_total = [tensors[0] + tensors[1]] if op == "residual_add_rms_norm" else []
    torch.testing.assert_close(total, wanted_total, rtol=0, atol=0, equal_nan=True)
    packed = scale_layout == "packed_ue8m0"
    (codes32, scales32), (codes64, scales64) = (
        reference.quantize(reference.values(op, *tensors, precision=precision, **options), power_of_two or packed)
        for precision in (torch.float32, torch.float64)
    )
    assert (codes.shape, codes.dtype) == (codes32.shape, torch.float8_e4m3fn)
    if op == "quantize":
        numbers = ~codes32.float().isnan()  # which sign a NaN has is up to the hardware
        assert_same([bits(codes)[numbers]], [bits(codes32)[numbers]])
    steps = torch.stack([reference.steps_apart(codes, wanted) for wanted in (codes32, codes64)])
    parted = reference.steps_apart(codes32, codes64) > 1
    near_ties = reference.near_ties(op, tensors[0], **options)
    assert ((torch.where(parted, steps.amin(0), steps.amax(0)) > 1) & ~near_ties).sum() == 0
    if not (power_of_two or packed or options.get("round_intermediate")):
        steps[:, ties(reference.values(op, *tensors, precision=torch.float64, **options))] = 0
    assert all(each.count_nonzero() <= MAX_SHARE_OF_CODES * each.numel() for each in steps)

    if packed:
        assert_same([scales], [reference.pack_ue8m0(scales32)])
        return
    # Rounding a peak the other way moves it by a whole step of the input's type, and it may be rounded twice.
    rounding = 2 * torch.finfo(tensors[0].dtype).eps if options.get("round_intermediate") else 1e-5
    nearest = scales.clamp(scales32.minimum(scales64), scales32.maximum(scales64))
    tolerance = 0 if op == "quantize" or power_of_two else rounding
    torch.testing.assert_close(scales, nearest, rtol=tolerance, atol=0, equal_nan=True)
    assert torch.equal(scales.isnan(), scales32.isnan())


def run_and_judge(kernel, op, tensors, **options):
    results = producer(kernel, op)(*tensors, **options)
    assert_right(op, tensors, results, **options)
    return results


def dequantise(codes, scales):
    return (codes.double().unflatten(-1, (-1, 128)) * scales.double()[..., None]).flatten(-2)


def rows_that_count(x, counts):
    """A mask over the first two dims of `x`."""
    return torch.arange(x.shape[1], device=counts.device) < counts[:, None]


def buffers_like(results):
    """Poisoned, under the names that the producers take them by."""
    names = ["residual_out", "output", "scale"][-len(results) :]
    buffers = [result.new_empty_strided(result.shape, result.stride()) for result in results]
    for buffer in buffers:
        bits(buffer).fill_(0x7F if buffer.itemsize == 1 else -1)
    return dict(zip(names, buffers, strict=True))
