"""The records that the kernels take, as a launcher's arguments. `extras` has a `TensorLayout` for each tensor.

A launch gives the tensors under their own names, and the optional ones as `extras`.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from .._call.arguments import Options
from .._call.dropout import threshold
from .._common.parameters import ALIGNED, INT32, INT64, Fixed, Type, int64, per_call, pointer
from .._common.runtime import TensorLayout
from .._device.dropout import Dropout
from .._device.e4m3 import Scale
from .._device.geometry import Mask
from .._device.memory import ResultShape, Strides, View
from .._device.scores import AttnMask, Scoring, Slopes
from .._device.sequences import Batch, Lost
from .._device.softmax import Results
from .layouts import CacheSize, ForwardCall, Placed, cells_layout, mask_strides
from .problem import Layout, Problem


def view_of(name: str, dtype: torch.dtype, placed: Placed) -> View:
    """Describe a tensor that has the same strides in every launch."""
    return View(pointer(name, dtype, _alignment(placed.layout)), Strides._make(map(int64, placed.strides)))


def moving_view_of(name: str, dtype: torch.dtype, layout: Layout, strides: str) -> View:
    """Describe a tensor whose strides each launch gives, under the name `strides`."""
    return View(pointer(name, dtype, _alignment(layout)), per_call(strides, Strides(INT64, INT64, INT64, INT64)))


def moving_cache(name: str) -> CacheSize:
    """Describe a `CacheSize` that each launch gives."""
    return CacheSize._make(per_call(f"{name}.{field}", INT32) for field in CacheSize._fields)


def operands_of(call: ForwardCall) -> dict[str, Any]:
    """Describe what the forward kernels that read through pointers all take. A launch gives its `extent`."""
    problem = call.problem
    return {
        "q": moving_view_of("q", call.dtype, problem.q_layout, "extent.q_strides"),
        "k": moving_view_of("k", call.kv_dtype, call.k_layout, "extent.k_strides"),
        "v": moving_view_of("v", call.kv_dtype, call.v_layout, "extent.v_strides"),
        "k_scale": scale_of(problem.prescale, call.extras, "k_scales"),
        "v_scale": scale_of(problem.options.v_scale, call.extras, "v_scales"),
        "mask": mask_of(problem.options),
        "results": results_of(call),
        "lost": lost_of(call.extras),
    }


def batch_of(problem: Problem, extras: Any, cache: CacheSize, ordered: bool = True) -> Batch:
    """Describe a batch. If it is `ordered`, any starts have passed through `begin_packed`, which makes them int32."""

    def starts(name: str) -> Any:
        return pointer(f"extras.{name}", torch.int32) if ordered and getattr(extras, name) else _extra(extras, name)

    return Batch(
        size=problem.batch,
        tokens=problem.tokens,
        keys=cache.keys,
        cache_batch=cache.cache_batch,
        num_pages=cache.num_pages,
        appended=0 if extras.new_k is None else extras.new_k.shape[1],
        kv_lengths=_extra(extras, "kv_lengths"),
        lengths_stride=_stride(extras.kv_lengths, 0),
        block_table=_extra(extras, "block_table"),
        table_stride=_stride(extras.block_table, 0),
        cache_batch_idx=_extra(extras, "cache_batch_idx"),
        cache_leftpad=_extra(extras, "cache_leftpad"),
        cu_seqlens_q=starts("cu_seqlens_q"),
        cu_seqlens_k=starts("cu_seqlens_k"),
    )


def mask_of(options: Options) -> Mask:
    return Mask(
        window_left=options.window_left,
        window_right=options.window_right,
        sink_tokens=options.sink_tokens,
        sink_tokens_ahead=options.sink_tokens_ahead,
        chunk=options.attention_chunk or None,
    )


def scoring_of(problem: Problem, extras: Any, cache: CacheSize) -> Scoring:
    return Scoring(
        prescale=problem.prescale,
        score_scale=problem.score_scale,
        product_scale=problem.product_scale if problem.has_bias else None,
        attn_mask=attn_mask_of(problem, extras, problem.queries, cache.keys),
        slopes=_slopes_of(extras),
        dropout=_dropout_of(problem.options),
    )


def attn_mask_of(problem: Problem, extras: Any, queries: int, keys: int) -> Any:
    mask = extras.attn_mask
    if mask is None:
        return None
    return AttnMask(
        view=_broadcast_view("extras.attn_mask", mask),
        cells=_broadcast_view("extras.mask_cells", cells_layout(mask)),
        queries=queries,
        keys=Fixed(mask.shape[-1], Type("i32", divisor=16)) if problem.mask_aligned else keys,
    )


def _broadcast_view(name: str, layout: TensorLayout) -> View:
    return View(pointer(name, layout), Strides._make(map(int64, mask_strides(layout.shape, layout.strides))))


def _slopes_of(extras: Any) -> Any:
    if extras.alibi_slopes is None:
        return None
    stride_batch, stride_head = (0, *extras.alibi_slopes.strides)[-2:]
    return Slopes(_extra(extras, "alibi_slopes"), stride_batch=int64(stride_batch), stride_head=int64(stride_head))


def _dropout_of(options: Options) -> Any:
    if not options.dropout_p:
        return None
    return Dropout(
        seed=pointer("extras.dropout_seed", torch.int64),
        threshold=threshold(options.dropout_p),
        factor=1 / (1 - options.dropout_p),
    )


def scale_of(number: float, extras: Any, name: str) -> Scale:
    """Describe a number times the extra `name`, which is one value, `[kv_heads]` or `[batch, kv_heads]`."""
    scales = getattr(extras, name)
    strides = () if scales is None or math.prod(scales.shape) == 1 else scales.strides
    stride_batch, stride_head = (0, 0, *strides)[-2:]
    return Scale(
        number=float(number),
        pointer=_extra(extras, name),
        stride_batch=int64(stride_batch),
        stride_head=int64(stride_head),
    )


def results_of(call: ForwardCall) -> Results:
    """Describe the results, which a launch gives as `out`, `lse` and `stats`."""
    problem = call.problem
    return Results(
        out=pointer("out", call.dtype, ALIGNED),
        lse=pointer("lse", torch.float32 if problem.options.return_lse else None, ALIGNED),
        stats=pointer("stats", torch.float32 if problem.options.train else None),
        sink_logits=_extra(call.extras, "sink_logits"),
        sinks_stride=_stride(call.extras.sink_logits, 0),
        shape=ResultShape(heads=problem.heads, tokens=problem.tokens),
        score_scale=problem.score_scale,
    )


def lost_of(extras: Any) -> Lost:
    return Lost(
        flags=_extra(extras, "lost"),
        stride_batch=_stride(extras.lost, 0),
        stride_token=_stride(extras.lost, 1),
    )


def _extra(extras: Any, name: str) -> Any:
    return pointer(f"extras.{name}", getattr(extras, name))


def _stride(tensor: TensorLayout | None, dim: int) -> Any:
    return None if tensor is None else int64(tensor.strides[dim])


def _alignment(layout: Layout) -> int:
    return 1 if layout is Layout.UNALIGNED else ALIGNED
