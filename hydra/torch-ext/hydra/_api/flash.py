"""FlashAttention 2's functions, on hydra's kernels. What follows their `*` is hydra's own."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._call.arguments import NO_EXTRAS, Extras
from .._call.scalars import bound
from .._call.scales import split_scales
from .._route import dispatch
from .flash_arguments import Window, first_rows, require_key_lengths, same_lengths, window_sides
from .flash_options import TrainableScalars, parse_cached, parse_trainable


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    attn_mask: Tensor | None = None,
    precision: str | None = None,
) -> Any:
    """Attention on `[B, T, H, D]`, with gradients. The last query sits at the last key's position.

    A query that sees no key gets zeros, and an lse of `-inf` where FlashAttention 2 has `+inf`.

    Args:
        q: `[B, Tq, H, D]` in bf16, fp16 or fp32, with any strides and `D` up to 512.
        k: `[B, Tk, Hkv, D]`. Query head `h` reads KV head `h // (H // Hkv)`.
        v: `[B, Tk, Hkv, Dv]`. The output has its head dim.
        dropout_p: Drop each weight with this probability, and divide the others by `1 - dropout_p`.
        softmax_scale: Factor of the dot products, `D ** -0.5` by default.
        causal: Hide the keys after the query's position.
        window_size: How many keys before and after its position a query sees. -1 is all, and None is all on both
            sides. Tensors are read on the host.
        softcap: Unless 0, replace each scaled score `s` by `softcap * tanh(s / softcap)`.
        alibi_slopes: `[H]` or `[B, H]`. Subtract `slope * |query's position - key's|`, after the soft cap.
        deterministic: Make gradients repeat bit for bit, as `torch.use_deterministic_algorithms(True)` does.
        return_attn_probs: Return `(output, lse, empty)`, with lse `[B, H, Tq]`. The weights are never stored.
        s_aux: `[H]`, one extra logit per head in the softmax's denominator, neither scaled nor capped.
        batch_invariant: Make a row's bits independent of the other rows.
        out: A buffer with the output's shape, dtype and device, to write and return. It must not overlap an input.
        attn_mask: Bools that are True for the keys to see, or a bias. It broadcasts to `[B, H, Tq, Tk]`.
        precision: "fp8" rounds 16-bit inputs to 8 bits for both products, as in `hydra`.
    """
    window_left, window_right = window_sides(window_size)
    scalars = TrainableScalars(
        softmax_scale=softmax_scale,
        causal=causal,
        window_left=window_left,
        window_right=window_right,
        softcap=softcap,
        batch_invariant=batch_invariant,
        return_lse=return_attn_probs,
        dropout_p=dropout_p,
        deterministic=deterministic,
        precision=precision,
    )
    extras = NO_EXTRAS
    if s_aux is not None or out is not None or attn_mask is not None or alibi_slopes is not None:
        extras = Extras(sink_logits=s_aux, attn_mask=attn_mask, alibi_slopes=alibi_slopes, out=out)
    return _trainable(q, k, v, extras, scalars)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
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
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    s_aux: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Any:
    """`flash_attn_func` on sequences that are packed along one dim. Tokens outside them all get zeros.

    Args:
        q: `[tokens, H, D]`. The lse is `[H, tokens]`.
        k: `[tokens, Hkv, D]`, or with `block_table` `[pages, page_size, Hkv, D]`. It may be e4m3.
        v: Shaped like `k`, but for the head dim.
        cu_seqlens_q: `[B + 1]` integers on the device: where each sequence starts in `q`, and where the last ends.
            If they fall, as in a buffer that ends in zeros, the batch ends there. They must not rise again.
        cu_seqlens_k: The same for `k`. With `block_table`, only its differences count, and with
            `seqused_k` too it may be None.
        max_seqlen_q: The most queries in a sequence, as a hint: a wrong one only costs time. A tensor is not read.
        max_seqlen_k: Not needed, since the kernels go by `cu_seqlens_k`.
        block_table: `[B, pages]` integers: each sequence's pages in order, and -1 for none.
        seqused_k: `[B]` integers on the device: how many of each sequence's first keys count. Without pages, they
            must fit in the sequence's span in `cu_seqlens_k`. A call with it has no backward pass.
        k_scale: What an e4m3 `k` is multiplied by: a number, or a tensor `[Hkv]` or `[B, Hkv]`. 1 by default.
        v_scale: The same for `v`.
    """
    if cu_seqlens_q is None:
        raise TypeError("cu_seqlens_q must be a dense tensor, got NoneType")
    if cu_seqlens_k is None:
        require_key_lengths(cu_seqlens_k, seqused_k, k)
    if not isinstance(max_seqlen_k, Tensor):
        bound("max_seqlen_k", max_seqlen_k)
    window_left, window_right = window_sides(window_size)
    k_scales, v_scales, k_scale, v_scale = split_scales(k_scale, v_scale)
    scalars = TrainableScalars(
        softmax_scale=softmax_scale,
        causal=causal,
        window_left=window_left,
        window_right=window_right,
        softcap=softcap,
        batch_invariant=batch_invariant,
        return_lse=return_attn_probs,
        dropout_p=dropout_p,
        deterministic=deterministic,
        k_scale=k_scale,
        v_scale=v_scale,
        max_seqlen_q=0 if isinstance(max_seqlen_q, Tensor) else max_seqlen_q,
        precision=precision,
    )
    extras = Extras(
        kv_lengths=seqused_k,
        sink_logits=s_aux,
        k_scales=k_scales,
        v_scales=v_scales,
        block_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        alibi_slopes=alibi_slopes,
        out=out,
    )
    return _trainable(q, k, v, extras, scalars)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    attn_mask: Tensor | None = None,
) -> Any:
    """Append `k` and `v` to a cache in place, if they are given, and attend to it as `flash_attn_func` does.

    Args:
        q: `[B, Tq, H, D]`. If `D` is no multiple of 8, slower kernels run.
        k_cache: `[B or more, capacity, Hkv, D]`, or with `block_table` `[pages, page_size, Hkv, D]`. It may be e4m3.
        v_cache: Shaped like `k_cache`, but for the head dim.
        k: `[B, T, Hkv, D]` in `q`'s dtype, to write from `cache_seqlens` on. If a token finds no room, the call
            raises `ValueError` where the host knows that. Otherwise the queries that would see the token get NaN.
        v: Shaped like `k`, but for the head dim.
        rotary_cos: `[positions, pairs]`, to rotate `k` and `q` by, from position `cache_seqlens` on. Without `causal`
            or a window, all queries are rotated as the first is.
        rotary_sin: Shaped like `rotary_cos`.
        cache_seqlens: An int, or `[B]` integers on the device: where each row's keys end. It is not advanced.
        cache_batch_idx: `[B]` integers: each query row's row in the cache or the table. A negative one marks
            padding, which gets zeros and appends nothing.
        cache_leftpad: `[B]` integers: where each row's keys start.
        block_table: `[B, pages]` integers: each row's pages in order, and -1 for none. Pages may have any size.
        rotary_interleaved: Pair neighbouring elements, instead of the two halves of the rotated part.
        num_splits: The most blocks that share a row's keys, or 0 to choose by itself.
        return_softmax_lse: Return `(output, lse)`, with lse `[B, H, Tq]`.
        k_scale: What an e4m3 `k_cache` is multiplied by, and `k` divided by: a number, or a tensor `[Hkv]` or
            `[B, Hkv]`. 1 by default.
        v_scale: The same for `v_cache`.
        attn_mask: As in `flash_attn_func`, with a column for each token that a row of the cache or the table can hold.
    """
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor) and isinstance(q, Tensor):
        cache_seqlens = same_lengths(cache_seqlens, q, k, k_cache, block_table, indexed=cache_batch_idx is not None)
    if block_table is None and cache_batch_idx is None:
        k_cache, v_cache = first_rows(q, k_cache, v_cache)
    window_left, window_right = window_sides(window_size)
    k_scales = v_scales = None
    if k_scale is not None or v_scale is not None:
        k_scales, v_scales, k_scale, v_scale = split_scales(k_scale, v_scale)
    # These are the fields of `CachedScalars`. Making that record here would add 3% to an eager decoding step.
    scalars = (
        softmax_scale,
        causal,
        window_left,
        window_right,
        softcap,
        batch_invariant,
        return_softmax_lse,
        k_scale,
        v_scale,
        num_splits,
        rotary_interleaved,
    )
    extras = Extras(
        kv_lengths=cache_seqlens,
        sink_logits=s_aux,
        k_scales=k_scales,
        v_scales=v_scales,
        block_table=block_table,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        new_k=k,
        new_v=v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        attn_mask=attn_mask,
        alibi_slopes=alibi_slopes,
        out=out,
    )
    result, lse, _ = dispatch.attend(parse_cached, q, k_cache, v_cache, extras, scalars)
    return (result, lse) if return_softmax_lse else result


def _trainable(q: Tensor, k: Tensor, v: Tensor, extras: Extras, scalars: TrainableScalars) -> Any:
    result, lse, _ = dispatch.attend(parse_trainable, q, k, v, extras, scalars)
    return (result, lse, q.new_empty(0)) if scalars.return_lse else result
