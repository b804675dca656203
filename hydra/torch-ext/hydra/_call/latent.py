"""The one form into which every function on a latent cache brings its arguments."""

from __future__ import annotations

from typing import NamedTuple, Optional

from torch import Tensor

from .latent_formats import FP8_FORMATS, Format


class LatentTensors(NamedTuple):
    """A call has `indices`, or else it attends to whole sequences, which the fields up to `cu_seqlens_k` describe.

    Those fields mean what they do in `Extras`.
    """

    q: Tensor  # `[batch, queries, heads, dim]` or `[tokens, heads, dim]`
    cache: Tensor  # `[pages or batch, rows, 1, width]`, `[rows, 1, width]`, or with `indices` also `[rows, width]`
    # With these two, `q` and `cache` hold only the latent parts, and there is no extra cache.
    q_rope: Tensor | None = None
    cache_rope: Tensor | None = None
    kv_lengths: Tensor | None = None
    block_table: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    indices: Tensor | None = None  # A list for each token. It counts the cache's rows through all pages.
    list_lengths: Tensor | None = None  # One for each entry of q's first dim.
    extra_cache: Tensor | None = None
    extra_indices: Tensor | None = None
    extra_list_lengths: Tensor | None = None
    sink_logits: Tensor | None = None


class LatentOptions(NamedTuple):
    softmax_scale: float
    value_dim: int
    causal: bool = False
    return_lse: bool = False
    return_max_logits: bool = False
    keys_only_lse: bool = False  # As in FlashMLA, the lse leaves out the sink, and is +inf for a query without keys.
    batch_invariant: bool = False
    whole_pages: bool = False  # The caller vouches that no cache is a slice of longer pages.
    trainable: bool = False  # The call is `sparse_attention`'s, which alone has a backward pass.


# The output, and the lse and the largest logits where the options ask for them.
LatentResults = tuple[Tensor, Optional[Tensor], Optional[Tensor]]


def is_quantised(cache: Tensor) -> bool:
    return cache.element_size() == 1


def format_of(tensors: LatentTensors, options: LatentOptions) -> Format:
    width = tensors.cache.shape[-1]
    if is_quantised(tensors.cache):
        return FP8_FORMATS[width]
    rope = width - options.value_dim if tensors.cache_rope is None else tensors.cache_rope.shape[-1]
    return Format(latent=options.value_dim, rope=rope, value_dim=options.value_dim)


def as_pages(cache: Tensor) -> Tensor:
    """Return a view as `[pages, rows, width]`. A cache that has only rows is one page."""
    if cache.ndim == 2:
        return cache[None]
    return cache[None, :, 0] if cache.ndim == 3 else cache[:, :, 0]


def output_shape(tensors: LatentTensors, options: LatentOptions) -> tuple[int, ...]:
    return *tensors.q.shape[:-1], options.value_dim


def lse_shape(tensors: LatentTensors) -> tuple[int, ...]:
    *batch, tokens, heads, _ = tensors.q.shape
    if not batch and tensors.indices is not None:
        return tokens, heads
    return *batch, heads, tokens
