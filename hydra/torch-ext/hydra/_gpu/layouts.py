"""How a call's tensors lie in memory: all that a kernel family may know of them when it prepares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.arguments import UNBOUNDED, Extras, Options, Outcome, four_dims, heads_first
from .._call.checks import FP8, HEAD_DIM_STEP, output_dtype
from .._common import runtime
from .._common.gpu import Gpu
from .._common.integers import ceil_div
from .._common.runtime import TensorLayout
from .._common.torch_state import tf32_allowed
from .._device.cells import CELL
from .._device.memory import Strides
from .problem import LONG_PROMPT, Layout, MaskForm, Problem

BATCH, HEAD, TOKEN = range(3)
# A wider backward pass in TF32 would not fit the shared memory of some GPUs, and both passes must round alike.
MAX_TF32_DIM = 256


class Placed(NamedTuple):
    """Where a tensor's elements lie, with its heads first."""

    strides: Strides
    layout: Layout


class CacheSize(NamedTuple):
    """The sizes of k and v, as the fields of `Batch` with the same names."""

    keys: int
    cache_batch: int
    num_pages: int


class Extent(NamedTuple):
    """What may change between calls that share their compiled kernels."""

    q_strides: Strides
    k_strides: Strides
    v_strides: Strides
    cache: CacheSize


class ForwardCall(NamedTuple):
    """What the forward kernels are compiled for."""

    problem: Problem
    gpu: Gpu
    device: torch.device
    dtype: torch.dtype  # That of the output, and of q as the kernels read it.
    kv_dtype: torch.dtype
    k_layout: Layout  # The problem has only the worse of these two.
    v_layout: Layout
    extras: Any  # `Extras` with a `TensorLayout` for each tensor.


class BackwardCall(NamedTuple):
    problem: Problem
    gpu: Gpu
    device: torch.device
    dtype: torch.dtype
    q: Placed
    k: Placed
    v: Placed
    grad_out: Placed
    q_shape: tuple[int, ...]  # These four are in the caller's order of dims.
    k_shape: tuple[int, ...]
    v_shape: tuple[int, ...]
    stats_shape: tuple[int, ...]
    cache: CacheSize
    extras: Any
    out_aligned: bool
    has_grad_lse: bool


def place(tensor: Tensor, fixed_dims: Sequence[int] = (BATCH, HEAD, TOKEN)) -> Placed:
    """Describe a tensor with its heads first. A fixed dim of size 1 may have any stride, so it gets an aligned one."""
    *outer, inner = tensor.stride()
    elements = 16 if tensor.dtype is FP8 else 8
    batch, head, token = outer
    if (batch | head | token) % elements or not all(outer):
        outer = [16 if dim in fixed_dims and tensor.shape[dim] == 1 else outer[dim] for dim in range(3)]
        batch, head, token = outer
    if tensor.data_ptr() & 15:
        layout = Layout.UNALIGNED
    elif (batch | head | token) % elements or inner != 1 or tensor.shape[-1] % HEAD_DIM_STEP:
        layout = Layout.BASE_ALIGNED
    else:
        layout = Layout.MAPPABLE if all(outer) else Layout.ROWS_ALIGNED
    return Placed(Strides(batch, head, token, inner), layout)


def problem_of(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> Problem:
    """Return the problem with the best layouts, which the caller corrects."""
    batch, heads, tokens, head_dim = heads_first(q, options).shape
    queries = tokens
    if extras.cu_seqlens_q is not None:
        batch = len(extras.cu_seqlens_q) - 1
        if options.batch_invariant:
            queries = LONG_PROMPT
        elif 0 < options.max_seqlen_q < tokens:
            queries = options.max_seqlen_q
    return Problem(
        batch=batch,
        heads=heads,
        queries=queries,
        head_dim=head_dim,
        value_dim=v.shape[-1],
        kv_heads=heads_first(k, options).shape[HEAD],
        element_size=output_dtype(q).itemsize,
        tf32=_uses_tf32(q, v),
        q_layout=Layout.MAPPABLE,
        kv_layout=Layout.MAPPABLE,
        options=options,
        indirect=extras.indirect,
        packed=0 if extras.cu_seqlens_q is None else tokens,
        page_size=0 if extras.block_table is None else k.shape[1],
        fp8=k.dtype is FP8,
        fp8_q=q.dtype is FP8,
        attn_mask=_mask_form(extras, options),
        alibi=extras.alibi_slopes is not None,
    )


def _uses_tf32(q: Tensor, v: Tensor) -> bool:
    return q.dtype is torch.float32 and max(q.shape[-1], v.shape[-1]) <= MAX_TF32_DIM and tf32_allowed()


def _mask_form(extras: Extras, options: Options) -> MaskForm | None:
    if extras.attn_mask is None:
        return None
    mask = four_dims(extras.attn_mask)
    *row_strides, key_stride = mask_strides(mask.shape, mask.stride())
    in_pieces = key_stride == 1 and not any(x % 16 for x in (mask.data_ptr(), mask.shape[3], *row_strides))
    shifts_tiles = options.window_left < UNBOUNDED or options.attention_chunk or extras.cache_leftpad is not None
    return MaskForm(
        element_size=mask.element_size(), contiguous=key_stride == 1, aligned=in_pieces and not shifts_tiles
    )


def mask_strides(shape: Sequence[int], strides: Sequence[int]) -> Strides:
    """Return the strides with which a mask broadcasts to `[batch, heads, queries, keys]`."""
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides)]
    return Strides._make([0] * (4 - len(own)) + own)


def mask_shape(mask: TensorLayout) -> tuple[int, ...]:
    """Return a mask's four sizes, with 1 for a dim that it is broadcast along."""
    sizes = (1, 1, 1, 1, *mask.shape)[-4:]
    return tuple(
        size if stride else min(size, 1) for size, stride in zip(sizes, mask_strides(mask.shape, mask.strides))
    )


def cells_layout(mask: TensorLayout) -> TensorLayout:
    batch, heads, queries, keys = mask_shape(mask)
    return runtime.contiguous((batch, heads, ceil_div(queries, CELL.value), ceil_div(keys, CELL.value)), torch.uint8)


def cache_size_of(k: Tensor, extras: Extras, options: Options) -> CacheSize:
    outer, _, tokens, _ = heads_first(k, options).shape
    if extras.block_table is None:
        return CacheSize(keys=tokens, cache_batch=outer, num_pages=0)
    rows, columns = extras.block_table.shape
    return CacheSize(keys=columns * tokens, cache_batch=rows, num_pages=outer)


def layouts_of(extras: Extras) -> Any:
    """Return `Extras` with a `TensorLayout` for each tensor."""
    layouts: Any = (x if x is None else TensorLayout(x.shape, x.stride(), x.dtype) for x in extras)
    return Extras._make(layouts)


def forward_call(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> ForwardCall:
    """Return the call with the best layouts, which `place_forward` corrects."""
    return ForwardCall(
        problem=problem_of(q, k, v, extras, options),
        gpu=runtime.describe(q.device),
        device=q.device,
        dtype=output_dtype(q),
        kv_dtype=k.dtype,
        k_layout=Layout.MAPPABLE,
        v_layout=Layout.MAPPABLE,
        extras=layouts_of(extras),
    )


def place_forward(call: ForwardCall, q: Tensor, k: Tensor, v: Tensor, cache: CacheSize) -> tuple[ForwardCall, Extent]:
    """Complete a call for these tensors."""
    problem = call.problem
    fixed_dims = (HEAD, TOKEN) if problem.page_size else (BATCH, HEAD)
    q_strides, q_layout = place(heads_first(q, problem.options))
    k_strides, k_layout = place(heads_first(k, problem.options), fixed_dims)
    v_strides, v_layout = place(heads_first(v, problem.options), fixed_dims)
    kv_layout = min(k_layout, v_layout)
    page_stride = max(k_strides.batch, v_strides.batch) if problem.page_size else 0
    if max(page_stride, k_strides.token, v_strides.token) >= 2**31:
        kv_layout = min(kv_layout, Layout.BASE_ALIGNED)  # Kernels take 32 bits of these strides if rows are aligned.
    tf32 = _uses_tf32(q, v)
    if (q_layout, kv_layout, tf32) != (problem.q_layout, problem.kv_layout, problem.tf32):
        problem = problem._replace(q_layout=q_layout, kv_layout=kv_layout, tf32=tf32)
        call = call._replace(problem=problem, k_layout=k_layout, v_layout=v_layout)
    return call, Extent(q_strides, k_strides, v_strides, cache)


def backward_call(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> BackwardCall:
    placed_q, placed_k, placed_v, placed_grad = (place(heads_first(x, options)) for x in (q, k, v, outcome.grad_out))
    problem = problem_of(q, k, v, extras, options)._replace(
        q_layout=min(placed_q.layout, placed_grad.layout),
        kv_layout=min(placed_k.layout, placed_v.layout),
    )
    return BackwardCall(
        problem=problem,
        gpu=runtime.describe(q.device),
        device=q.device,
        dtype=q.dtype,
        q=placed_q,
        k=placed_k,
        v=placed_v,
        grad_out=placed_grad,
        q_shape=tuple(q.shape),
        k_shape=tuple(k.shape),
        v_shape=tuple(v.shape),
        stats_shape=tuple(outcome.stats.shape),
        cache=cache_size_of(k, extras, options),
        extras=layouts_of(extras),
        out_aligned=not outcome.out.data_ptr() & 15,
        has_grad_lse=outcome.grad_lse is not None,
    )
