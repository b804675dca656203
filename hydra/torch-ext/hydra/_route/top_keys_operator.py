"""The opaque operator through which tracers see `top_keys`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._call.top_keys import Indexer
from .._ops import add_op_namespace_prefix
from .top_keys_calls import run

_TENSORS = "Tensor q, Tensor k, Tensor weights, Tensor? starts, Tensor? ends, Tensor? k_scales, Tensor? block_table"


@torch.library.custom_op(
    add_op_namespace_prefix("top_keys"),
    mutates_args=(),
    schema=f"({_TENSORS}, SymInt count, SymInt max_keys, bool whole_pages) -> Tensor",
)
def top_keys(*arguments: Any) -> Tensor:
    *tensors, count, max_keys, whole_pages = arguments
    return run(Indexer._make(x if x is None else x.resolve_neg() for x in tensors), count, max_keys, whole_pages)


@top_keys.register_fake
def _lists_shape(q: Tensor, *arguments: Any) -> Tensor:
    count, _, _ = arguments[-3:]
    return q.new_empty((*q.shape[:-2], count), dtype=torch.int32)
