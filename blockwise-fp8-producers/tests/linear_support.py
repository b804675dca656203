"""Operands for the linear layers, their exact products, and the paths that compute them."""

from functools import cache

import pytest
import torch
from common.loading import forget_calls, internal, poisoned

FP8 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
GPU_PATHS = ("portable", "hopper", "sm_80", "sm_89")
OLDER_GPUS = {"sm_80": ((8, 0), 166912), "sm_89": ((8, 9), 101376)}
# With so few multiprocessors, small products take wide tiles, and smaller ones are split.
INTERPRETED_GPU = {"capability": (8, 0), "multiprocessors": 6, "shared_memory": 166912}
# These are relative to a row's norm, and allow for rounding the result.
TOLERANCES = {torch.bfloat16: 0.004, torch.float16: 0.0006, torch.float32: 0.00001}
# FP8 tensor cores cut each term of a group's sum to about 13 bits below the largest, which a GPU's results may add.
SHORT_SUMS = 0.0008


def force_path(kernel, patch, name):
    import triton

    capability = torch.cuda.get_device_capability()
    if (name == "hopper" and capability != (9, 0)) or (name == "sm_89" and capability < (8, 9)):
        pytest.skip("needs a newer GPU")
    runtime = internal(kernel, "_common.runtime")
    forget_calls(kernel, patch)
    patch(internal(kernel, "_gpu.cublas"), "is_faster", lambda problem: False)
    if name != "hopper":
        patch(internal(kernel, "_gpu.hopper.launch"), "has_kernel", lambda device: False)
    patch(runtime, "allocate", poisoned_on_gpu)
    if name in OLDER_GPUS:
        real = runtime.describe(torch.device("cuda", 0))
        capability, shared_memory = OLDER_GPUS[name]
        older = real._replace(capability=capability, shared_memory=min(shared_memory, real.shared_memory))
        patch(runtime, "describe", lambda device: older)
        # The package's cache of compiled kernels does not know of the override.
        compile_kernel = internal(kernel, "_common.compiler").compile_kernel.__wrapped__
        patch(internal(kernel, "_common.launcher"), "compile_kernel", cache(compile_kernel))
        patch(triton.knobs.runtime, "override_arch", name.replace("_", ""))


def poisoned_on_gpu(*layout):
    with torch.device("cuda"):
        return poisoned(*layout)


def random_codes(*shape):
    """Codes of all magnitudes, subnormal ones too. Everything is drawn on the CPU, so all paths see the same."""
    return (torch.randn(shape) * 8 ** torch.randn(shape)).clamp(-448, 448).to(FP8)


def random_scales(*shape, dtype=torch.float32):
    """Neighbours differ widely, so that a misread scale shows."""
    scales = 3 ** torch.randn(shape) / 200
    return (scales.log2().round().exp2() if dtype == E8M0 else scales).to(dtype)


def random_rows(*shape, layout="row"):
    """Return codes of this shape, their scales in a producer's layout, and the values that they stand for."""
    *leading, k = shape
    codes = random_codes(*shape)
    exact = random_scales(*leading, k // 128, dtype=E8M0 if layout == "packed_ue8m0" else torch.float32)
    scales = exact
    if layout == "packed_ue8m0":
        scales = torch.nn.functional.pad(exact.view(torch.uint8), (0, -(k // 128) % 4)).view(torch.int32)
    if layout != "row":
        scales = scales.movedim(-1, 0).contiguous().movedim(0, -1)
    return codes, scales, codes.double() * exact.double().repeat_interleave(128, -1)


def random_weight(*shape, dtype=torch.float32):
    """Return codes of this shape, their scales, and the values that they stand for."""
    *experts, n, k = shape
    codes = random_codes(*shape)
    scales = random_scales(*experts, -(-n // 128), k // 128, dtype=dtype)
    return codes, scales, codes.double() * weight_factors(scales, n)


def weight_factors(scales, n):
    return scales.double().repeat_interleave(128, -1).repeat_interleave(128, -2)[..., :n, :]


def on(device, *tensors):
    """Move tensors with their strides, as long as they are dense."""
    return [None if x is None else x.to(device) for x in tensors]


def assert_rows_close(result, wanted, tolerance=None):
    """A row of zeros must be exact."""
    assert result.shape == wanted.shape and result.is_contiguous()
    error = (result.detach().cpu().double() - wanted.cpu()).norm(dim=-1)
    tolerance = tolerance or TOLERANCES[result.dtype] + SHORT_SUMS * result.is_cuda
    allowed = tolerance * wanted.cpu().norm(dim=-1)
    assert (error <= allowed).all(), f"rows {(~(error <= allowed)).nonzero()[:5].tolist()} are off"
