"""FlashAttention 2's functions for q, k and v that are stacked in one tensor. The kernels read the slices in place."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._call.checks import check_dense
from .flash import flash_attn_func, flash_attn_varlen_func
from .flash_arguments import Window


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **own: Any,
) -> Any:
    """`flash_attn_func` on `qkv` of shape `[B, T, 3, H, D]`. It also takes that function's keyword-only arguments."""
    q, k, v = _unstack("qkv", qkv, ["batch", "tokens"])
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options, **own)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **own: Any,
) -> Any:
    """`flash_attn_func` on `kv` of shape `[B, Tk, 2, Hkv, D]`. It also takes that function's keyword-only arguments."""
    k, v = _unstack("kv", kv, ["batch", "tokens"])
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options, **own)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **own: Any,
) -> Any:
    """`flash_attn_varlen_func` on `qkv` of shape `[tokens, 3, H, D]`, with that function's keyword-only arguments."""
    q, k, v = _unstack("qkv", qkv, ["tokens"])
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **own)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **own: Any,
) -> Any:
    """`flash_attn_varlen_func` on `kv` of shape `[tokens, 2, Hkv, D]`, with that function's keyword-only arguments."""
    k, v = _unstack("kv", kv, ["tokens"])
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, **own)


def _unstack(name: str, stacked: Tensor, outer_dims: list[str]) -> tuple[Tensor, ...]:
    """Return a view for each letter of `name`."""
    check_dense(name, stacked)
    if stacked.ndim != len(outer_dims) + 3 or stacked.shape[-3] != len(name):
        shape = f"[{', '.join(outer_dims)}, {len(name)}, heads, head_dim]"
        raise ValueError(f"{name} must have shape {shape}, got {list(stacked.shape)}")
    return stacked.unbind(-3)
