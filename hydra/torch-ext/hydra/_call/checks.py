"""Checks of the tensors. They read metadata only, and Dynamo must be able to trace them.

An eager call skips them when its signature has passed before: `_route.calls` must list all that they depend on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.torch_state import refuse_tangents
from .arguments import MAX_TOKENS, Extras, output_shape
from .overlap import overlaps

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
ANY_FLOAT = (*FLOAT_DTYPES, torch.float64)
BLOCK_TABLE_DTYPES = (torch.int32, torch.int64, torch.int16)
INDEX_DTYPES = (*BLOCK_TABLE_DTYPES, torch.int8, torch.uint8)
FP8 = torch.float8_e4m3fn
MAX_HEAD_DIM = 512
HEAD_DIM_STEP = 8  # Only a multiple of this can be read in aligned pieces, as the faster kernels do.

# This maps q, k, v and the extras to what a public function calls them, where that is not their own name.
Names = dict[str, str]
_USUAL_NAMES = {"k_scales": "k_scale", "v_scales": "v_scale"}


def name_of(field: str, names: Names) -> str:
    return names.get(field, _USUAL_NAMES.get(field, field))


def named_tensors(q: Tensor, k: Tensor, v: Tensor, extras: Extras, names: Names) -> list[tuple[str, Any]]:
    """Return q, k, v and the extras that are given, each with its name in an error message."""
    pairs = zip(("q", "k", "v", *Extras._fields), (q, k, v, *extras))
    return [(name_of(field, names), x) for field, x in pairs if x is not None or field in ("q", "k", "v")]


def output_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == FP8 else q.dtype


def check_tensors(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, tokens_first: bool, names: Names, takes_fp8_q: bool = False
) -> None:
    named = named_tensors(q, k, v, extras, names)
    for name, tensor in named:
        check_dense(name, tensor)
    if takes_fp8_q and q.dtype == FP8:
        _check_fp8_q(q, k, extras, names)
    else:
        check_leader("q", q)
    if q.is_meta and not k.is_meta:
        raise ValueError(f"q must be on the keys' device {k.device}, got meta")
    check_same_device(named)

    batch = check_batch(q, k, extras, tokens_first, names)
    heads, kv_heads = _check_qkv(q, k, v, tokens_first, names)
    for name, tensor in (
        ("kv_lengths", extras.kv_lengths),
        ("cache_batch_idx", extras.cache_batch_idx),
        ("cache_leftpad", extras.cache_leftpad),
    ):
        if tensor is not None:
            check_shape(name_of(name, names), tensor, INDEX_DTYPES, (batch,), "one value per batch row")
    if extras.sink_logits is not None:
        name = name_of("sink_logits", names)
        check_shape(name, extras.sink_logits, ANY_FLOAT, (heads,), "one value per query head")
    if extras.attn_mask is not None:
        _check_mask(q, k, extras, tokens_first, heads)
    if extras.alibi_slopes is not None:
        shape = (batch, heads) if extras.alibi_slopes.ndim > 1 else (heads,)
        check_shape("alibi_slopes", extras.alibi_slopes, ANY_FLOAT, shape, "as [heads] or [batch, heads]")
        refuse_gradients([("alibi_slopes", extras.alibi_slopes)], "a slope")
    for field, tensor in (("k_scales", extras.k_scales), ("v_scales", extras.v_scales)):
        if tensor is not None:
            check_scaled(name_of(field, names), k)
            check_scale(name_of(field, names), tensor, batch, kv_heads)
    if any(x is not None for x in (extras.new_k, extras.new_v, extras.rotary_cos, extras.rotary_sin)):
        _check_append(q, k, v, extras)
    if extras.out is not None:
        inputs = named_tensors(q, k, v, extras._replace(out=None), names)
        check_out(extras.out, output_dtype(q), output_shape(q, v), q.device, inputs)

    # FlashAttention's callers often serve without `torch.no_grad()`, so its functions raise only in the backward pass.
    # That is too late for an append, since whatever reads the cache afterwards would lose its gradients in silence.
    at_once = extras.new_k is not None or not tokens_first
    refuse_gradients(named, lacks_backward(k, extras) if at_once else "")


def lacks_backward(k: Tensor, extras: Extras) -> str:
    """Return what keeps a call from having a backward pass, or an empty string."""
    if extras.new_k is not None:
        return "appending to a cache"
    if k.dtype == FP8:
        return "an FP8 cache"
    if extras.block_table is not None:
        return "a paged cache"
    if extras.cache_batch_idx is not None or extras.cache_leftpad is not None:
        return "a call with cache_batch_idx or cache_leftpad"
    if extras.cu_seqlens_q is not None and (extras.kv_lengths is not None or extras.cu_seqlens_k is None):
        return "a packed q with seqused_k or with a cache"
    return ""


def check_out(
    out: Tensor,
    dtype: torch.dtype,
    shape: Sequence[int],
    device: torch.device,
    inputs: Sequence[tuple[str, Tensor]],
) -> None:
    """Check as much of the caller's buffer as a tracer can see. `overlap` checks its memory."""
    check_dense("out", out)
    if out.dtype != dtype:
        raise TypeError(f"out must have the output's dtype {dtype}, got {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"out must have the output's shape {list(shape)}, got {list(out.shape)}")
    if out.device != device:
        raise ValueError(f"out must be on the inputs' device {device}, got {out.device}")
    for name, tensor in inputs:
        if tensor is out:
            raise overlaps(name)
    if out.requires_grad and torch.is_grad_enabled() and (out if out._base is None else out._base).is_leaf:
        raise ValueError("out must not be a leaf that requires grad, or a view of one, since it is written")


def check_scale(name: str, scale: Tensor, batch: int, kv_heads: int) -> None:
    shape: tuple[int, ...]
    if scale.ndim > 1:
        shape = (batch, kv_heads)
    elif scale.numel() == 1:
        shape = tuple(scale.shape)
    else:
        shape = (kv_heads,)
    check_shape(name, scale, ANY_FLOAT, shape, "or be one value, [kv_heads] or [batch, kv_heads]")


def check_scaled(name: str, k: Tensor) -> None:
    """Refuse the scale `name` unless the cache is in FP8."""
    if k.dtype != FP8:
        raise ValueError(f"{name} is for a cache in {FP8}, but this one is {k.dtype}")


def check_batch(q: Tensor, k: Tensor, extras: Extras, tokens_first: bool, names: Names) -> int:
    """Check the number of dims, and whatever says which keys belong to which queries. Return the batch size."""
    k_name = name_of("k", names)
    block_table = extras.block_table
    cu_seqlens_q = extras.cu_seqlens_q
    cu_seqlens_k = extras.cu_seqlens_k
    if cu_seqlens_q is not None:
        q_dims = ["tokens", "heads"]
    elif tokens_first:
        q_dims = ["batch", "tokens", "heads"]
    else:
        q_dims = ["batch", "heads", "tokens"]
    if cu_seqlens_q is None and cu_seqlens_k is not None:
        raise _not_dense("cu_seqlens_q", None)
    if block_table is not None:
        k_dims = ["pages", "page_size", "heads"]
    elif cu_seqlens_q is not None and cu_seqlens_k is None:
        k_dims = ["batch", "tokens", "heads"]
    else:
        k_dims = q_dims
    for name, tensor, dims in (("q", q, q_dims), (k_name, k, k_dims)):
        if tensor.ndim != len(dims) + 1:
            raise ValueError(f"{name} must have shape [{', '.join(dims)}, head_dim], got {list(tensor.shape)}")

    batch = q.shape[0]
    if cu_seqlens_q is not None:
        batch = max(cu_seqlens_q.numel() - 1, 0)
        for name, given in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
            if given is not None:
                check_shape(name, given, INDEX_DTYPES, (batch + 1,), "one value more than there are sequences")
    if block_table is not None:
        name = name_of("block_table", names)
        if block_table.ndim != 2:
            raise ValueError(f"{name} must have shape [batch, pages], got {list(block_table.shape)}")
        rows = batch if extras.cache_batch_idx is None else block_table.shape[0]
        pages = block_table.shape[1]
        check_shape(name, block_table, BLOCK_TABLE_DTYPES, (rows, pages), "a row for each sequence")
        page_size = k.shape[1]
        if page_size < 1:
            raise ValueError(f"{k_name} must have pages of at least one token, got shape {list(k.shape)}")
        if pages * page_size > MAX_TOKENS:
            raise ValueError(f"{name} must have room for at most {MAX_TOKENS} tokens in a row")
    elif cu_seqlens_k is None and extras.cache_batch_idx is None and k.shape[0] != batch:
        raise ValueError(f"{k_name} must have q's batch {batch}, got shape {list(k.shape)}")
    return batch


def _check_qkv(q: Tensor, k: Tensor, v: Tensor, tokens_first: bool, names: Names) -> tuple[int, int]:
    """Check the dtypes and sizes of q, k and v against each other. Return the numbers of query heads and KV heads."""
    k_name = name_of("k", names)
    v_name = name_of("v", names)
    if k.dtype != q.dtype and k.dtype != FP8:
        raise TypeError(f"{k_name} must have q's dtype {q.dtype}, or {FP8}, got {k.dtype}")
    if v.dtype != k.dtype:
        raise TypeError(f"{v_name} must have {k_name}'s dtype {k.dtype}, got {v.dtype}")
    head_axis = -2 if tokens_first else -3
    token_axis = -3 if tokens_first else -2
    heads = q.shape[head_axis]
    kv_heads = k.shape[head_axis]
    head_dim = q.shape[-1]
    _check_head_dim("q", head_dim, tokens_first)
    if k.shape[-1] != head_dim:
        raise ValueError(f"{k_name} must have q's head dim {head_dim}, got shape {list(k.shape)}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"{v_name} must have {k_name}'s shape {list(k.shape)} but for the head dim, got {list(v.shape)}"
        )
    _check_head_dim(v_name, v.shape[-1], tokens_first)
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q has {heads} heads, which is not a multiple of the {kv_heads} heads of {k_name}")
    if max(k.shape[token_axis], k.shape[0]) > MAX_TOKENS:
        raise ValueError(f"{k_name} must have at most {MAX_TOKENS} tokens and rows, got shape {list(k.shape)}")
    if q.shape[token_axis] * (heads // kv_heads) > MAX_TOKENS:
        raise ValueError(f"q must have at most {MAX_TOKENS} rows (tokens x query heads) per KV head")
    return heads, kv_heads


def _check_head_dim(name: str, head_dim: int, tokens_first: bool) -> None:
    if not 0 < head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"{name} must have a head dim from 1 to {MAX_HEAD_DIM}, got {head_dim}")
    if head_dim % HEAD_DIM_STEP and not tokens_first:  # FlashAttention's functions take any.
        raise ValueError(f"{name} must have a head dim that is a multiple of {HEAD_DIM_STEP}, got {head_dim}")


def _check_mask(q: Tensor, k: Tensor, extras: Extras, tokens_first: bool, heads: int) -> None:
    mask = extras.attn_mask
    assert mask is not None and extras.cu_seqlens_q is None
    if mask.dtype != torch.bool and mask.dtype not in FLOAT_DTYPES:
        raise TypeError(f"attn_mask must be bool, bfloat16, float16 or float32, got {mask.dtype}")
    token_axis = 1 if tokens_first else 2
    pages = 1 if extras.block_table is None else extras.block_table.shape[1]
    scores = [q.shape[0], heads, q.shape[token_axis], k.shape[token_axis] * pages]
    if mask.ndim > 4 or any(size != 1 and size != full for size, full in zip(mask.shape[::-1], scores[::-1])):
        raise ValueError(
            f"attn_mask must broadcast to [batch, heads, queries, keys] = {scores}, got {list(mask.shape)}"
        )


def _check_append(q: Tensor, k: Tensor, v: Tensor, extras: Extras) -> None:
    new_k = extras.new_k
    new_v = extras.new_v
    if new_k is None or new_v is None:
        raise ValueError(f"{'k' if new_k is None else 'v'} is missing: appending and rotary take both k and v")
    if extras.kv_lengths is None:
        raise ValueError("cache_seqlens is missing: it says where to append k and v")
    tokens = min(new_k.shape[1], MAX_TOKENS) if new_k.ndim == 4 else 1
    for name, tensor, cache in (("k", new_k, k), ("v", new_v, v)):
        shape = q.shape[0], tokens, *cache.shape[2:]
        check_shape(name, tensor, (q.dtype,), shape, "[batch, tokens, kv_heads, head_dim]")
    _check_rotary(q, k, extras)


def _check_rotary(q: Tensor, k: Tensor, extras: Extras) -> None:
    cos = extras.rotary_cos
    sin = extras.rotary_sin
    if cos is None and sin is None:
        return
    if cos is None or sin is None:
        raise ValueError(f"{'rotary_cos' if cos is None else 'rotary_sin'} is missing: rotary takes both")
    pages = 1 if extras.block_table is None else extras.block_table.shape[1]
    capacity = max(k.shape[1] * pages, 1)
    if cos.ndim != 2 or cos.shape[0] < capacity or not 0 < 2 * cos.shape[1] <= q.shape[-1]:
        raise ValueError(
            f"rotary_cos must have a row for each of the cache's {capacity} positions, and 1 to {q.shape[-1] // 2} "
            f"columns, got shape {list(cos.shape)}"
        )
    for name, tensor in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_shape(name, tensor, FLOAT_DTYPES, tuple(cos.shape), "like rotary_cos")


def check_shape(name: str, x: Tensor | None, dtypes: Sequence[torch.dtype], shape: tuple[int, ...], why: str) -> None:
    """Check a tensor's dtype and shape. `why` explains the shape in the error message."""
    if x is None:
        raise _not_dense(name, x)
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {list(dtypes)}, got {x.dtype}")
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, {why}, got {list(x.shape)}")


def check_states(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Check the arguments of `merge_states`, and return them as lists."""
    outputs = _tensor_list("outputs", outputs)
    lses = _tensor_list("lses", lses)
    if len(outputs) != len(lses):
        raise ValueError(f"lses must hold one tensor for each of the {len(outputs)} outputs, got {len(lses)}")
    first = outputs[0]
    check_leader("outputs[0]", first)
    if first.dim() == 0 or first.shape[-1] == 0:
        raise ValueError(f"outputs[0] must have shape [..., D] with D of at least 1, got {list(first.shape)}")
    for kind, tensors, shape, dtype in (
        ("outputs", outputs, first.shape, first.dtype),
        ("lses", lses, first.shape[:-1], torch.float32),
    ):
        named = [(f"{kind}[{i}]", tensor) for i, tensor in enumerate(tensors)]
        for name, tensor in named:
            if tensor.shape != shape:
                raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
            if tensor.dtype != dtype:
                raise TypeError(f"{name} must have dtype {dtype}, got {tensor.dtype}")
            if tensor.device != first.device:
                raise ValueError(f"{name} must be on {first.device} like outputs[0], got {tensor.device}")
        refuse_gradients(named, "")
    return outputs, lses


def check_leader(name: str, tensor: Tensor) -> None:
    """Check the tensor whose dtype and device the others must share."""
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {tensor.dtype}")
    check_device(name, tensor)


def _check_fp8_q(q: Tensor, k: Tensor, extras: Extras, names: Names) -> None:
    if k.dtype != FP8:
        raise TypeError(f"q may be {FP8} only if {name_of('k', names)} is")
    if extras.new_k is not None:  # New keys would be divided by a scale that has q's folded into it.
        raise NotImplementedError(f"q must not be {FP8} in a call that appends k and v")
    check_device("q", q)


def check_device(name: str, tensor: Tensor) -> None:
    if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
        raise ValueError(f"{name} must be on a CUDA device or the CPU, got {tensor.device}")


def check_same_device(named: Sequence[tuple[str, Tensor]]) -> None:
    """Check that all tensors are on the device of the first."""
    leader_name, leader = named[0]
    for name, tensor in named:
        if tensor.device != leader.device:
            raise ValueError(f"{name} must be on {leader_name}'s device {leader.device}, got {tensor.device}")


def _tensor_list(name: str, value: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if isinstance(value, Tensor) and value.dim() > 0:
        value = value.unbind(0)
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"{name} must be a list or tuple of tensors, or a stack of them, got {type(value).__name__}")
    if not value:
        raise ValueError(f"{name} must hold at least one tensor")
    for i, tensor in enumerate(value):
        check_dense(f"{name}[{i}]", tensor)
    return list(value)


def check_dense(name: str, value: object) -> None:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        raise _not_dense(name, value)


def _not_dense(name: str, value: object) -> TypeError:
    got = "a sparse or nested one" if isinstance(value, Tensor) else type(value).__name__
    return TypeError(f"{name} must be a dense tensor, got {got}")


def refuse_gradients(named: Sequence[tuple[str, Tensor]], forward_only: str) -> None:
    """Refuse tangents. If `forward_only` names something that has no backward pass, refuse gradients too."""
    for name, tensor in named:
        if forward_only and tensor.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name} requires grad, but {forward_only} has no backward pass: use torch.no_grad(), or detach {name}"
            )
    refuse_tangents(named)
