"""FlashAttention 3's functions, on hydra's kernels. What follows their `*` is SGLang's, or hydra's own.

`seqused_q` and `rotary_seqlens` raise `NotImplementedError`. `pack_gqa`, `sm_margin`, `scheduler_metadata` and
`max_seqlen_k` tune FlashAttention's kernels, and have no effect.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._call.arguments import Extras
from .._call.checks import FLOAT_DTYPES, check_dense, check_out, check_same_device, check_shape
from .._call.scalars import count, flag
from .._route.copies import check_memory
from .adapter import attend, dialect, refuse
from .attention import merge_states
from .flash_arguments import Window, first_rows, require_key_lengths, same_lengths
from .flash_options import CACHE_NAMES

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_NAMES = {"sink_logits": "sinks", "block_table": "page_table"}
_PLAIN = dialect(_NAMES | {"kv_lengths": "seqused_k"}, "return_attn_probs")
_CACHED = dialect(CACHE_NAMES | _NAMES, "return_softmax_lse")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> Any:
    """Attention on `[B, T, H, D]`. The arguments that FlashAttention 2 has too are as in hydra's `flash_attn_func`.

    Args:
        q: It may be e4m3 if `k` and `v` are. The output is then bf16.
        qv: Queries for `v`, whose products join the scores. This is latent attention, with one KV head.
        q_descale: What an e4m3 `q` is multiplied by: one value, `[Hkv]` or `[B, Hkv]`. Other dtypes ignore it.
        k_descale: The same for `k`.
        v_descale: The same for `v`.
        attention_chunk: Unless 0, cut the positions into chunks of this size, and show a query only its own.
        num_splits: It has no effect, since its default would forbid the splits that make decoding fast.
        return_attn_probs: Return `(output, lse)`, with lse `[B, H, Tq]`.
        sinks: `[H]`, one extra logit per head in the softmax's denominator, neither scaled nor capped.
    """
    count("num_splits", num_splits, 0)
    return attend(
        _PLAIN,
        q,
        k,
        v,
        Extras(sink_logits=sinks, out=out),
        (q_descale, k_descale, v_descale),
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        return_lse=return_attn_probs,
        deterministic=deterministic,
        batch_invariant=batch_invariant,
        attention_chunk=attention_chunk,
        qv=qv,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    page_table: Tensor | None = None,
    only_qv: bool = False,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> Any:
    """`flash_attn_func` on sequences that are packed along one dim, as in hydra's `flash_attn_varlen_func`.

    Args:
        cu_seqlens_q: `[B + 1]` integers, or None if q is `[B, Tq, H, D]` and `cu_seqlens_k` is None too.
        cu_seqlens_k: `[B + 1]` integers, or None if the keys lie in pages or in rows `[B, capacity, Hkv, D]`.
        seqused_k: `[B]` integers: how many of each sequence's first keys count.
        page_table: `[B, pages]` integers. With it, k and v are `[pages, page_size, Hkv, D]`.
        only_qv: The scores are those of `qv` alone, and `q` and `k` may be None.
        return_softmax_lse: Another name for `return_attn_probs`. The lse of a packed q is `[H, tokens]`.
    """
    refuse(seqused_q=seqused_q)
    count("num_splits", num_splits, 0)
    if cu_seqlens_q is not None:
        require_key_lengths(cu_seqlens_k, seqused_k, v if only_qv else k)
    extras = Extras(
        kv_lengths=seqused_k,
        sink_logits=sinks,
        block_table=page_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        out=out,
    )
    return attend(
        _PLAIN,
        q,
        k,
        v,
        extras,
        (q_descale, k_descale, v_descale),
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        return_lse=flag("return_softmax_lse", return_softmax_lse) or return_attn_probs,
        max_seqlen_q=max_seqlen_q,
        deterministic=deterministic,
        batch_invariant=batch_invariant,
        attention_chunk=attention_chunk,
        qv=qv,
        only_qv=only_qv,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    only_qv: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> Any:
    """Attend to a cache, after appending `k` and `v` if they are given, as hydra's `flash_attn_with_kvcache` does.

    Args:
        q: `[B, Tq, H, D]`, or with `cu_seqlens_q` `[tokens, H, D]`. It may be e4m3 if the call does not append.
        page_table: That function's `block_table`.
        cu_seqlens_q: `[B + 1]` integers: where each row's queries start. A call with it cannot append.
        cu_seqlens_k_new: Without `k` it has no effect, and with `k` it raises.
        max_seqlen_q: The most queries in a row, as a hint: a wrong one only costs time.
        num_splits: 1 asks for `batch_invariant` results without splits. Other values have no effect.
        return_softmax_lse: Return `(output, lse)`, with lse `[B, H, Tq]` or `[H, tokens]`.
        only_qv: The scores are those of `qv` alone, and `q` and `k_cache` may be None.
    """
    refuse(rotary_seqlens=rotary_seqlens)
    if k is not None and (cu_seqlens_q is not None or cu_seqlens_k_new is not None):
        name = "cu_seqlens_q" if cu_seqlens_k_new is None else "cu_seqlens_k_new"
        raise NotImplementedError(f"{name} must be None when k and v are appended: write them to the cache first")
    if only_qv and qv is not None:  # Only the sizes that these share with them are read.
        q, k_cache = qv, v_cache
    indexed = cache_batch_idx is not None
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        cache_seqlens = same_lengths(cache_seqlens, _rows(q, cu_seqlens_q), k, k_cache, page_table, indexed)
    if page_table is None and not indexed:
        k_cache, v_cache = first_rows(_rows(q, cu_seqlens_q), k_cache, v_cache)
    extras = Extras(
        kv_lengths=cache_seqlens,
        sink_logits=sinks,
        block_table=page_table,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        cu_seqlens_q=cu_seqlens_q,
        new_k=k,
        new_v=v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        out=out,
    )
    return attend(
        _CACHED,
        q,
        k_cache,
        v_cache,
        extras,
        (q_descale, k_descale, v_descale),
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        return_lse=return_softmax_lse,
        max_seqlen_q=max_seqlen_q,
        num_splits=num_splits,
        rotary_interleaved=rotary_interleaved,
        batch_invariant=batch_invariant,
        attention_chunk=attention_chunk,
        qv=qv,
        only_qv=only_qv,
    )


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Combine attention over disjoint sets of keys, as `merge_states` does, and return `(output, lse)`.

    Args:
        out_partial: `[splits, ..., D]`, such as `[splits, B, T, H, D]`.
        lse_partial: fp32 `[splits, ...]`. A split whose lse is `-inf` is empty.
        out: A buffer `[..., D]` in `out_dtype` to write and return. It must not overlap an input.
        out_dtype: The output's dtype, which is that of `out_partial` by default.
    """
    named = [("out_partial", out_partial), ("lse_partial", lse_partial)]
    for name, tensor in named:
        check_dense(name, tensor)
    if out_partial.ndim < 2 or not out_partial.shape[0]:
        raise ValueError(f"out_partial must have shape [splits, ..., head_dim], got {list(out_partial.shape)}")
    check_shape("out_partial", out_partial, FLOAT_DTYPES, out_partial.shape, "")
    check_shape(
        "lse_partial", lse_partial, (torch.float32,), out_partial.shape[:-1], "one value per row of out_partial"
    )
    check_same_device(named)
    dtype = out_partial.dtype if out_dtype is None else out_dtype
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"out_dtype must be one of {list(FLOAT_DTYPES)}, got {out_dtype}")
    if out is not None:
        check_out(out, dtype, out_partial.shape[1:], out_partial.device, named)
        check_memory(out, named)
    merged, lse = merge_states(out_partial, lse_partial)
    return merged.to(dtype) if out is None else out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int | None = None,
    num_heads_kv: int | None = None,
    headdim: int | None = None,
    cache_seqlens: Tensor | None = None,
    *unused: Any,
    **also_unused: Any,
) -> Tensor:
    """Return an empty int32 tensor on the device of `cache_seqlens`, since hydra's kernels share out their own work.

    It is not None, because servers slice it and copy it into their buffers. Each fork of FlashAttention has other
    names for the remaining arguments, so any are taken.
    """
    if not isinstance(cache_seqlens, Tensor):
        raise TypeError(f"cache_seqlens must be a dense tensor, got {type(cache_seqlens).__name__}")
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _rows(q: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
    """Return a tensor whose first dim counts the sequences."""
    if cu_seqlens_q is None:
        check_dense("q", q)
        return q
    check_dense("cu_seqlens_q", cu_seqlens_q)
    return cu_seqlens_q.flatten()[1:]
