"""The FLOPs of a call's matrix products, over the pairs of a query and a key that its options leave visible.

Only the offsets of packed sequences are read. So a cache counts as full, and `attn_mask` as absent.
Every entry of a list of keys counts.
"""

from __future__ import annotations

from functools import lru_cache

from torch import Tensor

from .._call.arguments import UNBOUNDED, Extras, Options
from .._call.latent import LatentOptions, LatentTensors
from .._common.offsets import packed_lengths
from .._common.torch_state import example_size


def forward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> int:
    return 2 * _pairs(q, k, extras, options) * example_size(q.shape[-1] + v.shape[-1])


def backward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> int:
    """Count the scores again and four more products, as torch does for its own attention."""
    return 2 * _pairs(q, k, extras, options) * example_size(3 * q.shape[-1] + 2 * v.shape[-1])


def latent(tensors: LatentTensors, options: LatentOptions) -> int:
    q = tensors.q
    if tensors.indices is None:
        extras = Extras(
            block_table=tensors.block_table, cu_seqlens_q=tensors.cu_seqlens_q, cu_seqlens_k=tensors.cu_seqlens_k
        )
        mask = Options(softmax_scale=1.0, window_right=0 if options.causal else UNBOUNDED, tokens_first=True)
        pairs = _pairs(q, tensors.cache, extras, mask)
    else:
        entries = sum(example_size(x.numel()) for x in (tensors.indices, tensors.extra_indices) if x is not None)
        pairs = entries * example_size(q.shape[-2])
    rope = 0 if tensors.q_rope is None else tensors.q_rope.shape[-1]
    return 2 * pairs * example_size(q.shape[-1] + rope + options.value_dim)


def _pairs(q: Tensor, k: Tensor, extras: Extras, options: Options) -> int:
    token_dim, head_dim = (-3, -2) if options.tokens_first else (-2, -3)
    heads = example_size(q.shape[head_dim])
    queries = example_size(q.shape[token_dim])
    keys = example_size(k.shape[token_dim])
    if extras.block_table is not None:
        keys *= example_size(extras.block_table.shape[1])
    mask = options.window_left, options.window_right, options.sink_tokens, options.sink_tokens_ahead
    mask_sizes = [example_size(x) for x in (*mask, options.attention_chunk)]
    if extras.cu_seqlens_q is None:
        return example_size(q.shape[0]) * heads * _sequence_pairs(queries, keys, *mask_sizes)
    query_lengths = packed_lengths(extras.cu_seqlens_q, queries)
    key_lengths = [keys] * len(query_lengths)
    if extras.cu_seqlens_k is not None and extras.block_table is None:
        key_lengths = packed_lengths(extras.cu_seqlens_k, keys)
    return heads * sum(_sequence_pairs(*lengths, *mask_sizes) for lengths in zip(query_lengths, key_lengths))


@lru_cache(maxsize=256)
def _sequence_pairs(queries: int, keys: int, left: int, right: int, sinks: int, sinks_ahead: int, chunk: int) -> int:
    total = 0
    for position in range(keys - queries, keys):
        first = position // chunk * chunk if chunk else 0
        end = min(first + chunk, keys) if chunk else keys
        start = position - left
        stop = position + right + 1
        for low, high in ((0, min(sinks, start)), (start, stop), (stop, sinks_ahead)):
            total += max(min(high, end) - max(low, first, 0), 0)
    return total
