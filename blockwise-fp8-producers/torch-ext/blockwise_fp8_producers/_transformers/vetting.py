"""Which of transformers' FP8 layers the kernel can serve. Each check raises `Unfit` with its reason."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

from .._layouts import GROUP
from .._linear_checks import FP8, MAX_EXPERTS, WEIGHT_SCALES, weight_scales_shape
from .modules import forward_slot
from .report import Unfit
from .source import is_stock


def check_linear(layer: Any) -> None:
    _check_layer(layer, FP8Linear, weights=["weight"], others=["bias"])
    if layer.activation_scale is not None:
        raise Unfit("its activations have a static scale")


def check_experts(experts: Any) -> None:
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    _check_layer(experts, FP8Experts, weights=[up, "down_proj"], others=[])
    if getattr(experts, "_is_expert_parallel", False):
        raise Unfit("its experts are spread over processes")
    if getattr(experts, "has_post_expert_norm", False):
        raise Unfit("it has a norm after each expert")
    if getattr(experts, "is_transposed", False) or not getattr(experts, "is_concatenated", True):
        raise Unfit("its weights are transposed or interleaved")
    if len(experts.down_proj) > MAX_EXPERTS:
        raise Unfit(f"it has more than {MAX_EXPERTS} experts")


def _check_layer(layer: Any, kind: Any, weights: list[str], others: list[str]) -> None:
    if type(layer) is not kind:
        raise Unfit(f"it is a {type(layer).__name__}, not a plain {kind.__name__}")
    if forward_slot(layer) is None or not is_stock(kind.forward):
        raise Unfit("other code has replaced its forward")
    if layer.activation_scheme != "dynamic":
        raise Unfit("its activations have a static scale")
    if layer.block_size is None:
        raise Unfit("it has one scale for each tensor")
    if tuple(layer.block_size) != (GROUP, GROUP):
        raise Unfit(f"its blocks are {list(layer.block_size)}, not [128, 128]")
    known = [*weights, *(f"{name}_scale_inv" for name in weights), *others]
    for name, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
        if name not in known:
            raise Unfit(f"the meaning of its {name} is unknown")
        if type(tensor) not in (Tensor, nn.Parameter):
            raise Unfit(f"its {name} is a {type(tensor).__name__}, as when it is sharded")
        if tensor.device.type not in ("cpu", "cuda"):
            raise Unfit(f"its {name} is offloaded, or on an unknown device: {tensor.device}")
    for name in weights:
        _check_weight(name, getattr(layer, name), getattr(layer, f"{name}_scale_inv"))


def _check_weight(name: str, codes: Tensor, scales: Tensor) -> None:
    if codes.dtype != FP8:
        raise Unfit(f"its {name} is {codes.dtype}, not e4m3")
    if codes.numel() == 0 or codes.shape[-1] % GROUP:
        raise Unfit(f"its {name} is {list(codes.shape)}, where K must be a multiple of 128")
    if scales.dtype not in WEIGHT_SCALES:
        raise Unfit(f"its {name}_scale_inv is {scales.dtype}, not fp32, bf16 or e8m0")
    if scales.shape != weight_scales_shape(codes):
        raise Unfit(f"its {name}_scale_inv is {list(scales.shape)}, not {list(weight_scales_shape(codes))}")
