"""FlashMLA's functions, on hydra's kernels. They take any number of heads and any page size."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._call.checks import Names
from .._call.latent import LatentOptions, LatentResults, LatentTensors, is_quantised
from .._call.latent_checks import (
    check_dims,
    check_lists,
    check_placement,
    check_rows,
    check_sequences,
    named_tensors,
    refuse_bytes,
    refuse_slices,
)
from .._call.latent_formats import FLASH_MLA_VALUE_DIMS
from .._call.scalars import count, flag, positive
from .._route import latent

_SHARED_NAMES = {"sink_logits": "attn_sink", "list_lengths": "topk_length"}
_PREFILL_NAMES = _SHARED_NAMES | {"cache": "kv", "value_dim": "d_v"}
_DECODE_NAMES = _SHARED_NAMES | {
    "cache": "k_cache",
    "kv_lengths": "cache_seqlens",
    "value_dim": "head_dim_v",
    "extra_cache": "extra_k_cache",
    "extra_indices": "extra_indices_in_kvcache",
    "extra_list_lengths": "extra_topk_length",
}


class SchedulerMetadata:
    """It holds nothing, since each call divides its work on the device. One serves any number of shapes."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[SchedulerMetadata, None]:
    """Return `(tile_scheduler_metadata, num_splits)` for `flash_mla_with_kvcache`. The arguments have no effect."""
    return SchedulerMetadata(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
    whole_pages: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decode from a paged latent cache. `tile_scheduler_metadata` and `num_splits` have no effect.

    Args:
        q: `[B, Tq, H, D]`, with a `D` of 576, 512 or 320.
        k_cache: `[pages, page_size, 1, D]`, or with `is_fp8_kvcache` 656 or 584 bytes in place of `D`.
        block_table: `[B, pages]` integers. With `indices`, it is ignored.
        cache_seqlens: `[B]` integers. With `indices`, it is ignored.
        head_dim_v: How many of a row's first dims are its value: 512, or 256 if `D` is 320.
        softmax_scale: It must be positive, and is `D ** -0.5` by default.
        causal: The queries are the last `Tq` positions, and see no later key. It must be False with `indices`.
        indices: `[B, Tq, K]` integers, each `page * page_size + offset`. One outside the cache is skipped.
        attn_sink: `[H]`, one extra logit per head in the softmax's denominator.
        extra_k_cache: A second cache in the same format, whose listed rows join the same softmax.
        extra_indices_in_kvcache: `[B, Tq, K2]`, its lists.
        topk_length: `[B]` integers: how many of each list's first entries count.
        extra_topk_length: The same for the extra lists.
        out: A buffer to write the output to.
        whole_pages: In V4's format, accept one page or pages far apart, which look like a slice `k_cache[:, :n]`.

    Returns:
        The output `[B, Tq, H, head_dim_v]`, and the fp32 lse `[B, H, Tq]`, which leaves out the sink. A query without
        keys gets zeros and `+inf`.
    """
    dense = indices is None
    tensors = LatentTensors(
        q=q,
        cache=k_cache,
        kv_lengths=cache_seqlens if dense else None,
        block_table=block_table if dense else None,
        indices=indices,
        list_lengths=topk_length,
        extra_cache=extra_k_cache,
        extra_indices=extra_indices_in_kvcache,
        extra_list_lengths=extra_topk_length,
        sink_logits=attn_sink,
    )
    scalars = head_dim_v, softmax_scale, causal, is_fp8_kvcache, whole_pages
    result, lse, _ = latent.attend(_parse_decode, tensors, scalars, out)
    return result, lse


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> LatentResults:
    """Attend from each query to the rows of `kv` that it lists. `sparse_attention` is the form that trains.

    Args:
        q: `[T, H, D]`, with a `D` of 576, 512 or 320.
        kv: `[S, 1, D]`.
        indices: `[T, 1, K]` integers. One that is negative or at least `S` is skipped.
        d_v: How many of a row's first dims are its value: 512, or 256 if `D` is 320.
        attn_sink: `[H]`, one extra logit per head in the softmax's denominator.
        topk_length: `[T]` integers: how many of each list's first entries count.
        out: A buffer to write the output to.

    Returns:
        The output `[T, H, d_v]`, and the largest logits and the lse, both fp32 `[T, H]` and without the sink. A query
        without keys gets zeros, `-inf` and `+inf`.
    """
    tensors = LatentTensors(q=q, cache=kv, indices=indices, list_lengths=topk_length, sink_logits=attn_sink)
    result, lse, max_logits = latent.attend(_parse_prefill, tensors, (d_v, sm_scale), out)
    return result, max_logits, lse


def _parse_decode(
    tensors: LatentTensors, value_dim: Any, scale: Any, causal: Any, is_fp8: Any, whole_pages: Any
) -> tuple[LatentOptions, Names]:
    names = _DECODE_NAMES
    named = named_tensors(tensors, names)
    if tensors.indices is None:
        named += [("block_table", tensors.block_table), ("cache_seqlens", tensors.kv_lengths)]
    check_placement(named)
    check_dims("q", tensors.q, "batch", "tokens", "heads", "dim")
    for name, cache in (("k_cache", tensors.cache), ("extra_k_cache", tensors.extra_cache)):
        if cache is not None:
            check_dims(name, cache, "pages", "page_size", "1", "width")
    if flag("is_fp8_kvcache", is_fp8) != is_quantised(tensors.cache):
        raise ValueError(f"is_fp8_kvcache must be {not is_fp8} for a k_cache in {tensors.cache.dtype}")
    causal = flag("causal", causal)
    if tensors.indices is None:
        for field in ("list_lengths", "extra_cache", "extra_indices", "extra_list_lengths"):
            if getattr(tensors, field) is not None:
                raise ValueError(f"{names[field]} must be None in a call without indices")
        check_sequences(tensors, names)
    elif causal:
        raise ValueError("causal must be False with indices, which alone say what a query sees")
    else:
        check_lists(tensors, tensors.q.shape[:2], names)
    options = _options(tensors, value_dim, "softmax_scale", scale, names)
    options = options._replace(causal=causal, whole_pages=flag("whole_pages", whole_pages))
    refuse_slices(tensors, options, names)
    return options, names


def _parse_prefill(tensors: LatentTensors, value_dim: Any, scale: Any) -> tuple[LatentOptions, Names]:
    names = _PREFILL_NAMES
    check_placement([*named_tensors(tensors, names), ("indices", tensors.indices)])
    check_dims("q", tensors.q, "tokens", "heads", "dim")
    check_dims("kv", tensors.cache, "keys", "1", "dim")
    refuse_bytes("kv", tensors.cache, tensors.q)
    check_lists(tensors, (tensors.q.shape[0], 1), names)
    return _options(tensors, value_dim, "sm_scale", scale, names)._replace(return_max_logits=True), names


def _options(tensors: LatentTensors, value_dim: Any, scale_name: str, scale: Any, names: Names) -> LatentOptions:
    """Check the widths and the scale, which both functions share."""
    width = tensors.q.shape[-1]
    value_dim = count(names["value_dim"], value_dim, 1)
    fitting = [value for known, value in FLASH_MLA_VALUE_DIMS.items() if known == width]
    if not fitting:
        raise ValueError(f"q must have a head dim of 576, 512 or 320, got shape {list(tensors.q.shape)}")
    if value_dim != fitting[0]:
        raise ValueError(f"{names['value_dim']} must be {fitting[0]} for a head dim of {width}, got {value_dim}")
    check_rows(tensors, value_dim, names)
    return LatentOptions(positive(scale_name, scale, width**-0.5), value_dim, return_lse=True, keys_only_lse=True)
