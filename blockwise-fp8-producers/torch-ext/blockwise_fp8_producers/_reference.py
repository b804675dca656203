"""The definition of the producers, in plain PyTorch. Tests and benchmarks judge both backends by it.

It imports nothing from the package, so that it can be loaded without a build.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def quantize(values: Tensor, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """Codes, and scales in the row layout."""
    groups = values.float().unflatten(-1, (-1, 128))
    peaks = groups.abs().amax(-1)
    scales = (peaks / torch.full_like(peaks, 448)).clamp(min=1e-12)  # CUDA does not divide exactly by a Python number
    if power_of_two:
        mantissas, _ = torch.frexp(scales)
        scales = torch.where(scales.isfinite() & (mantissas != 0.5), scales / mantissas, scales)
    return (groups / scales[..., None]).clamp(-448, 448).flatten(-2).to(torch.float8_e4m3fn), scales


def _round_once(x: Tensor, dtype: torch.dtype) -> Tensor:
    """torch rounds fp64 to 16 bits by way of fp32, which makes ties that were none. Rounding to odd first does not."""
    near = x.float()
    odd = near.nextafter(torch.where(x > near, torch.inf, -torch.inf))
    return torch.where((near != x) & (near.view(torch.int32) % 2 == 0), odd, near).to(dtype)


def _normalized(x: Tensor, eps: float, centred: bool) -> Tensor:
    if centred:
        x = x - x.mean(-1, keepdim=True)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def near_ties(op: str, first: Tensor, eps: float = 1e-6, round_intermediate: bool = False, **_: object) -> Tensor:
    """Where fp32's own error decides which way an adaptive norm rounds its normalised value.

    The shift may cancel most of that value, and the two outcomes are then several codes apart.
    """
    if op != "adaptive_layer_norm" or not round_intermediate:
        return torch.zeros_like(first[..., :1], dtype=torch.bool)
    x = _normalized(first.double(), eps, centred=True)
    error = 4 * torch.finfo(torch.float32).eps * (x.abs() + 1 / 8)
    return _round_once(x - error, first.dtype) != _round_once(x + error, first.dtype)


def values(
    op: str,
    *tensors: Tensor | None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    limit: float | None = None,
    round_intermediate: bool = False,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """What `<op>_fp8_block128_bf16(*tensors)` quantises, computed in `precision`."""
    first, *rest = tensors
    assert first is not None
    dtype = first.dtype

    def rounded(x: Tensor) -> Tensor:
        return _round_once(x, dtype).to(precision) if round_intermediate else x

    if op == "residual_add_rms_norm":
        first = first + rest.pop(0)  # type: ignore[operator]
    x = first.to(precision)
    a, b, *_ = [None if tensor is None else tensor.to(precision) for tensor in (*rest, None, None)]

    if op.endswith("norm"):
        x = _normalized(x, eps, centred=op.endswith("layer_norm"))
        if op == "adaptive_layer_norm":
            assert a is not None and b is not None and rest[0] is not None
            gain, shift = (m.reshape(len(x), *[1] * (x.dim() - 2), x.shape[-1]) for m in (a, b))
            if rest[0].dtype == torch.float32:  # An unfused model's product is then fp32 too.
                return rounded(rounded(x) * (1 + gain) + shift)
            return rounded(rounded(rounded(x) * rounded(1 + gain)) + shift)
        if a is not None:
            x = (x if op == "layer_norm" or weight_offset else rounded(x)) * (a + weight_offset)
        return rounded(x if b is None else x + b)
    if op.startswith("gelu_tanh"):
        return rounded(functional.gelu(x if a is None else rounded(x + a), approximate="tanh"))
    if op.startswith("silu_mul"):
        gate, up = x.chunk(2, -1) if a is None else (x, a)
        if limit is not None:
            gate, up = rounded(gate.clamp(max=limit)), rounded(up.clamp(-limit, limit))
        return rounded(rounded(functional.silu(gate)) * up)
    if op != "quantize":
        raise ValueError(f"op {op!r} is no producer")
    return x


def steps_apart(codes: Tensor, others: Tensor) -> Tensor:
    """How many e4m3 values lie between each pair of codes: 0 for two NaNs, and over 100 for one."""

    def rank(x: Tensor) -> Tensor:
        byte = x.view(torch.uint8).short()
        magnitude = byte & 0x7F
        return torch.where(magnitude == 0x7F, 1000, torch.where(byte > 0x7F, -magnitude, magnitude))

    return (rank(codes) - rank(others)).abs()


def pack_ue8m0(scales: Tensor) -> Tensor:
    """int32 words of four exponents, the first in the low byte, from powers of two."""
    exponents = (scales.view(torch.int32) >> 23 & 0xFF).clamp(1, 254).to(torch.uint8)
    return functional.pad(exponents, (0, -scales.shape[-1] % 4)).contiguous().view(torch.int32)
