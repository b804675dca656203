"""The producers.

They share these keyword arguments:

- `output` and `scale`: buffers to write to and return, with the results' shapes or with their leading dims flattened.
- `scale_layout`: "row" is contiguous fp32. "column" is fp32 with strides `(1, rows rounded up to 4)`. "packed_ue8m0"
  has those strides and int32 words of four exponents, and implies `power_of_two`.
- `power_of_two`: round each scale up to a power of two before quantising.
- `round_intermediate`: round to the input's dtype wherever an unfused model would.

Those that take `counts` are for a mixture of experts. The input is then `[experts, rows, dim]`, and `counts` is int32
or int64 `[experts]` on the same device. Only the first `counts[e]` rows of expert `e` are read. The other rows stay as
they are in given buffers, and have codes of 0 and scales of 1 in new results.
"""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling as traced

from ._dispatch import make_producer

_quantize = make_producer("quantize")
_gelu_tanh = make_producer("gelu_tanh")
_silu_mul = make_producer("silu_mul")
_silu_mul_merged = make_producer("silu_mul_merged")
_layer_norm = make_producer("layer_norm")
_rms_norm = make_producer("rms_norm")
_residual_add_rms_norm = make_producer("residual_add_rms_norm")
_adaptive_layer_norm = make_producer("adaptive_layer_norm")
_quantize_counted = make_producer("quantize_counted")
_silu_mul_counted = make_producer("silu_mul_counted")
_silu_mul_merged_counted = make_producer("silu_mul_merged_counted")


def quantize_fp8_block128_bf16(
    input: Tensor,
    *,
    counts: Tensor | None = None,
    output: Tensor | None = None,
    scale: Tensor | None = None,
    scale_layout: str = "row",
    power_of_two: bool = False,
    round_intermediate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises bf16 or fp16 `[..., dim]` to e4m3 codes `[..., dim]` and fp32 scales `[..., dim / 128]`.

    For each group of 128, `scale = max(amax / 448, 1e-12)` and `code = e4m3(input / scale)`.
    """
    if counts is not None:
        return _quantize_counted[traced()](
            (input, counts), output, scale, scale_layout, power_of_two, round_intermediate
        )
    return _quantize[traced()]((input,), output, scale, scale_layout, power_of_two, round_intermediate)


def layer_norm_fp8_block128_bf16(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    output: Tensor | None = None,
    scale: Tensor | None = None,
    scale_layout: str = "row",
    power_of_two: bool = False,
    round_intermediate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises `(input - mean) / sqrt(variance + eps) * (weight + weight_offset) + bias`, over the last dim."""
    return _layer_norm[traced()](
        (input, weight, bias, eps, weight_offset), output, scale, scale_layout, power_of_two, round_intermediate
    )


def adaptive_layer_norm_fp8_block128_bf16(
    input: Tensor,
    gain: Tensor,
    shift: Tensor,
    eps: float = 1e-6,
    *,
    output: Tensor | None = None,
    scale: Tensor | None = None,
    scale_layout: str = "row",
    power_of_two: bool = False,
    round_intermediate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises `(input - mean) / sqrt(variance + eps) * (1 + gain) + shift`, for `input` `[batch, tokens, dim]`.

    `gain` and `shift` are `[batch, dim]` or `[batch, 1, dim]`, in the input's dtype or in fp32.
    """
    return _adaptive_layer_norm[traced()](
        (input, gain, shift, eps), output, scale, scale_layout, power_of_two, round_intermediate
    )


def rms_norm_fp8_block128_bf16(
    input: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    output: Tensor | None = None,
    scale: Tensor | None = None,
    scale_layout: str = "row",
    power_of_two: bool = False,
    round_intermediate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises `input / sqrt(mean(input^2) + eps) * (weight + weight_offset)`, over the last dim."""
    return _rms_norm[traced()](
        (input, weight, eps, weight_offset), output, scale, scale_layout, power_of_two, round_intermediate
    )


def residual_add_rms_norm_fp8_block128_bf16(
    residual: Tensor,
    input: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    output: Tensor | None = None,
    scale: Tensor | None = None,
    scale_layout: str = "row",
    power_of_two: bool = False,
    round_intermediate: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `residual + input` in their dtype, and the codes and scales of that rounded sum's RMSNorm.

    `residual_out` receives the sum, and may be `residual`.
    """
    return _residual_add_rms_norm[traced()](
        (residual, input, weight, eps, weight_offset),
        output,
        scale,
        scale_layout,
        power_of_two,
        round_intermediate,
        residual_out,
    )


def gelu_tanh_fp8_block128_bf16(
    input: Tensor,
    *,
    output: Tensor | None = None,
    scale: Tensor | None = None,
    scale_layout: str = "row",
    power_of_two: bool = False,
    round_intermediate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises `gelu(input, approximate="tanh")`."""
    return _gelu_tanh[traced()]((input, None), output, scale, scale_layout, power_of_two, round_intermediate)


def gelu_tanh_bias_fp8_block128_bf16(
    input: Tensor,
    bias: Tensor | None,
    *,
    output: Tensor | None = None,
    scale: Tensor | None = None,
    scale_layout: str = "row",
    power_of_two: bool = False,
    round_intermediate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises `gelu(input + bias, approximate="tanh")`."""
    return _gelu_tanh[traced()]((input, bias), output, scale, scale_layout, power_of_two, round_intermediate)


def silu_mul_fp8_block128_bf16(
    gate: Tensor,
    up: Tensor,
    *,
    counts: Tensor | None = None,
    limit: float | None = None,
    output: Tensor | None = None,
    scale: Tensor | None = None,
    scale_layout: str = "row",
    power_of_two: bool = False,
    round_intermediate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises `silu(gate) * up`. `limit` first caps `gate` from above, and `up` on both sides."""
    if counts is not None:
        return _silu_mul_counted[traced()](
            (gate, up, limit, counts), output, scale, scale_layout, power_of_two, round_intermediate
        )
    return _silu_mul[traced()]((gate, up, limit), output, scale, scale_layout, power_of_two, round_intermediate)


def silu_mul_merged_fp8_block128_bf16(
    gate_up: Tensor,
    *,
    counts: Tensor | None = None,
    limit: float | None = None,
    output: Tensor | None = None,
    scale: Tensor | None = None,
    scale_layout: str = "row",
    power_of_two: bool = False,
    round_intermediate: bool = False,
) -> tuple[Tensor, Tensor]:
    """`silu_mul_fp8_block128_bf16` on `[..., 2 * dim]`, whose first half is the gate."""
    if counts is not None:
        return _silu_mul_merged_counted[traced()](
            (gate_up, limit, counts), output, scale, scale_layout, power_of_two, round_intermediate
        )
    return _silu_mul_merged[traced()]((gate_up, limit), output, scale, scale_layout, power_of_two, round_intermediate)
