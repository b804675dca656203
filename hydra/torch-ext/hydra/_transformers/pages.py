"""Attention on the pages of transformers' continuous batching, without a copy of the keys and values.

Everything here can be captured in a CUDA graph. The only numbers that come from the host are part of the key under
which transformers keeps the graph.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Union

import torch
from torch import Tensor

from .._api.flash import flash_attn_varlen_func, flash_attn_with_kvcache
from .keywords import Softmax, refuse
from .plans import Band


class Decoding(NamedTuple):
    """A batch in which every request has one new token, which hydra appends to the cache."""

    table: Tensor
    lengths: Tensor  # They do not count the new token.
    rows: Tensor  # Each request's row of the table, or -1 where the batch is padded to a graph's size.

    def attend(self, q: Tensor, pages: LayerPages, options: dict[str, Any]) -> Tensor:
        q, k, v = (x.permute(2, 0, 1, 3) for x in (q, pages.new_k, pages.new_v))
        out = flash_attn_with_kvcache(
            q,
            pages.k,
            pages.v,
            k=k,
            v=v,
            cache_seqlens=self.lengths,
            cache_batch_idx=self.rows,
            block_table=self.table,
            **options,
        )
        return out[:, 0]


class Mixed(NamedTuple):
    """Any other batch. transformers has written its new tokens to the cache."""

    table: Tensor
    q_starts: Tensor
    k_starts: Tensor
    most_queries: int

    def attend(self, q: Tensor, pages: LayerPages, options: dict[str, Any]) -> Tensor:
        return flash_attn_varlen_func(
            q[0].transpose(0, 1),
            pages.k,
            pages.v,
            cu_seqlens_q=self.q_starts,
            cu_seqlens_k=self.k_starts,
            max_seqlen_q=self.most_queries,
            max_seqlen_k=self.k_starts,  # A tensor is not read.
            block_table=self.table,
            **options,
        )


Batch = Union[Decoding, Mixed]


class LayerPages(NamedTuple):
    """What the cache leaves for a layer's attention, in place of the gathered keys and values."""

    batch: Batch
    k: Tensor  # `[pages, page_size, Hkv, D]`
    v: Tensor
    new_k: Tensor  # `[1, Hkv, tokens, D]`, as the cache has returned it to the layer.
    new_v: Tensor


def decoding_batch(table: Tensor, k_starts: Tensor) -> Decoding:
    lengths = k_starts.diff()
    rows = torch.arange(len(lengths), dtype=torch.int32, device=lengths.device)
    return Decoding(table, lengths=(lengths - 1).clamp_(min=0), rows=rows.masked_fill_(lengths == 0, -1))


def table_from_slots(slots: Tensor, k_starts: Tensor, page_size: int, most_keys: int) -> Tensor:
    """Return the block table that stands for `slots`, which lists the place in the cache of every request's every key.

    A row's entries past its request's last page are other pages, which attention does not read.
    """
    offsets = torch.arange(0, max(most_keys, 1), page_size, dtype=torch.int32, device=slots.device)
    first_keys = (k_starts[:-1, None] + offsets).clamp_(max=len(slots) - 1)
    page_of_key = (slots // page_size).int()
    return page_of_key.index_select(0, first_keys.flatten()).view_as(first_keys)


@torch.compiler.disable(reason="all layers' pages are views of one tensor of bytes, which a graph cannot take apart")
def attend(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, pages: LayerPages, band: Band, softmax: Softmax
) -> Tensor:
    """Take `[1, H, tokens, D]` and return `[1, tokens, H, D]`, as transformers' attention functions do."""
    if k is not pages.new_k or v is not pages.new_v:
        refuse(module, "in some batches it changes the keys or values that the paged cache returns")
    options = {"causal": True, "window_size": band.window_size(), **softmax.for_cache()}
    return pages.batch.attend(q.to(pages.k.dtype), pages, options)[None]
