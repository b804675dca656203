"""MiniMax-M3's sparse layers, in which each query sees the blocks of keys that an indexer chose for its KV head.

Such a layer passes the blocks and no mask. Only its indexer is told about padding, so hydra wraps the indexer's call
to attach that knowledge to the blocks. Other attention functions do not notice it.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from .keywords import refuse
from .packing import check_dense_packing
from .plans import Blocks, MaskShape


@cache
def extend_indexer() -> None:
    """Make the indexer attach its `attention_mask` to the blocks that it returns, as their attribute `hydra_counts`."""
    try:
        from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import MiniMaxM3VLIndexer
    except ImportError:
        return
    call = MiniMaxM3VLIndexer.__call__

    def call_and_attach(indexer: Any, *args: Any, **kwargs: Any) -> Any:
        result = call(indexer, *args, **kwargs)
        if len(args) > 2 and isinstance(result, tuple) and isinstance(result[0], Tensor):
            result[0].hydra_counts = args[2]  # type: ignore[attr-defined]
        return result

    # A model that is spread over several GPUs has bound its `forward` already, and would miss a wrapper of that.
    MiniMaxM3VLIndexer.__call__ = call_and_attach


def plan_of_blocks(module: Any, mask: Any, shape: MaskShape, kv_heads: int, given: dict[str, Any]) -> Blocks:
    """Return the plan of a layer that passes `block_indices`, which are `[B, KV heads, queries, blocks]`."""
    blocks = given["block_indices"]
    counts = getattr(blocks, "hydra_counts", None)
    if not isinstance(counts, Tensor) or counts.ndim != 2 or counts.dtype != torch.long:
        refuse(module, "it passes the tensor `block_indices`, and hydra cannot find the padding that goes with it")
    if mask is not None or blocks.shape[:3] != (shape.batch, kv_heads, shape.queries):
        refuse(module, "its `block_indices` come with a mask, or are not one list for each query and KV head")
    visible = in_blocks(blocks, module.indexer.block_size, shape.keys) & in_the_past(counts, shape)[:, None]
    if shape.queries > 1 and not visible.is_meta:
        positions = given.get("position_ids")
        if positions is not None:
            # Padding gets the position 0, which would look like the start of a sequence. A padded row is not packed.
            given = {**given, "position_ids": positions * (counts.diff() > 0).all().to(positions.device)}
        check_dense_packing(module, visible, shape, given)
    return Blocks(visible)


def in_blocks(blocks: Tensor, size: int, keys: int) -> Tensor:
    """Return whether each key lies in one of a query's blocks. A list of blocks is filled up with -1."""
    chosen = blocks.new_zeros((*blocks.shape[:3], 1 + (keys + size - 1) // size), dtype=torch.bool)
    chosen = chosen.scatter(3, blocks + 1, True)
    return chosen[..., 1 + torch.arange(keys, device=blocks.device) // size]


def in_the_past(counts: Tensor, shape: MaskShape) -> Tensor:
    """Return the causal mask `[B, queries, keys]` with its padding.

    A row of `counts` holds the number of real tokens before each token, and then that of all. In a static cache, the
    free slots come first, as negative numbers that count up to 0.
    """
    free = -counts[:, :1]
    tokens = counts.shape[1] - 1 - free
    key = torch.arange(shape.keys, device=counts.device)
    # The remainder sends the free slots to the front of the row. They lie in every query's future.
    real = counts.diff().gather(1, (key + free) % (counts.shape[1] - 1)) > 0
    query = tokens + torch.arange(-shape.queries, 0, device=counts.device)
    return real[:, None] & (key <= query[:, :, None])
