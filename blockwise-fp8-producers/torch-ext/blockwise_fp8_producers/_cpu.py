"""The linear layers on the CPU, which dequantise a part of the weight at a time and multiply in fp32."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ._layouts import GROUP, unpack_ue8m0
from ._operands import Grouping, Multiply, Operands, new_result
from ._weight_parts import row_chunks


def prepare(operands: Operands, grouping: Grouping, out_dtype: torch.dtype) -> Multiply:
    return partial(_multiply, grouping=grouping, out_dtype=out_dtype)


def dequantise(weight_codes: Tensor, weight_scales: Tensor, dtype: torch.dtype) -> Tensor:
    row_scales = weight_scales.float().repeat_interleave(GROUP, 0)[: len(weight_codes)]
    return _scaled(weight_codes, row_scales).to(dtype)


def _scaled(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.float().unflatten(-1, (-1, GROUP)).mul_(scales[..., None]).flatten(-2)


def _multiply(*tensors: Tensor, grouping: Grouping, out_dtype: torch.dtype) -> Tensor:
    codes, scales, weight_codes, weight_scales, vector = tensors
    n, k = weight_codes.shape[-2:]
    result = new_result(codes, weight_codes, out_dtype)
    out = result.view(-1, n)
    codes = codes.reshape(-1, k)
    scales = scales.reshape(len(codes), scales.shape[-1])
    if scales.dtype == torch.int32:
        scales = unpack_ue8m0(scales, k // GROUP)
    if grouping is Grouping.DENSE:
        _write_product(out, _scaled(codes, scales), weight_codes, weight_scales, bias=vector)
        return result
    out.zero_()
    for expert, rows in enumerate(_rows_of_experts(grouping, vector.tolist(), len(codes))):
        if rows.start < rows.stop:
            x = _scaled(codes[rows], scales[rows])
            _write_product(out[rows], x, weight_codes[expert], weight_scales[expert], bias=None)
    return result


def _rows_of_experts(grouping: Grouping, bounds: list[int], rows: int) -> list[slice]:
    if grouping is Grouping.COUNTS:
        capacity = rows // len(bounds)
        starts = [expert * capacity for expert in range(len(bounds))]
        return [slice(start, start + min(count, capacity)) for start, count in zip(starts, bounds)]
    spans = list(zip([0, *bounds], bounds))
    for expert, (start, stop) in enumerate(spans):
        if stop < start:
            raise ValueError(f"offsets must not be negative or decrease, but offsets[{expert}] is {stop} after {start}")
    return [slice(start, min(stop, rows)) for start, stop in spans]


def _write_product(out: Tensor, x: Tensor, weight_codes: Tensor, weight_scales: Tensor, bias: Tensor | None) -> None:
    with torch.autocast("cpu", enabled=False):
        for part, bands in row_chunks(*weight_codes.shape):
            weight = dequantise(weight_codes[part], weight_scales[bands], torch.float32)
            out[:, part] = functional.linear(x, weight, None if bias is None else bias[part].float())
