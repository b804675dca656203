"""Launching the kernel that widens a weight."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._common import prepared, runtime
from .._common.integers import ceil_div
from .._common.launcher import Launcher
from .._common.parameters import ALIGNED, pointer
from .._device.dequantise import blockwise_fp8_producers_dequantise
from .._layouts import GROUP
from . import records
from .layouts import Strides, code_strides_of, realigned


@dataclass(frozen=True)
class DequantiseConfig:
    rows: int = 32


def dequantise(weight_codes: Tensor, weight_scales: Tensor, dtype: torch.dtype) -> Tensor:
    key = dequantise, dtype, *[(x.shape, x.stride(), x.dtype, x.device) for x in (weight_codes, weight_scales)]
    launcher = prepared.known.get(key)
    if launcher is None:
        strides = code_strides_of(weight_codes, experts=1)
        if strides is None:
            return dequantise(weight_codes.clone(memory_format=torch.contiguous_format), weight_scales, dtype)
        launcher = prepared.remember(key, _launcher(weight_codes, strides, weight_scales, dtype))
    rows, k = weight_codes.shape
    index = weight_codes.get_device()
    out = weight_codes.new_empty((rows, k), dtype=dtype)
    with torch.cuda.device(index):
        launcher.run(
            ceil_div(rows, launcher.config.rows) * (k // GROUP),
            runtime.current_stream(index),
            weight_codes=realigned(weight_codes),
            weight_scales=weight_scales,
            out=out,
        )
    return out


def _launcher(weight_codes: Tensor, strides: Strides, weight_scales: Tensor, dtype: torch.dtype) -> Launcher:
    scale_strides = Strides(0, *weight_scales.stride())
    return Launcher(
        blockwise_fp8_producers_dequantise,
        DequantiseConfig(),
        weight_codes.device,
        weight=records.codes_of("weight_codes", strides, has_experts=False),
        scales=records.scales_of("weight_scales", weight_scales.dtype, scale_strides, has_experts=False),
        out=pointer("out", dtype, ALIGNED),
        rows=weight_codes.shape[0],
        groups=weight_codes.shape[1] // GROUP,
    )
