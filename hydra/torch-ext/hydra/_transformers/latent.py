"""Attention on a layer's latent cache, which is not expanded to a key and a value for each head.

A head's key is a projection of the latent, beside a rotary part that all heads share, and its value is another. So the
first projection can be applied to the query, and the second to the output. That is called absorbing them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.checks import FLOAT_DTYPES
from .._call.latent_formats import MAX_ROPE_DIM, MAX_VALUE_DIM
from .._common.torch_state import needs_gradients
from . import projections
from .keywords import Softmax
from .latent_rows import Rows
from .plans import Band, Selection

# With DeepSeek's widths, a cache that is expanded once takes fewer operations from about 170 queries on.
MAX_DENSE_QUERIES = 128
# An absorbed query and its output take 272 KB with DeepSeek's heads, so a prompt goes in parts unless it trains.
QUERIES_PER_PART = 4096


class Listed(NamedTuple):
    """The plan of a sparse layer on its latent cache."""

    indices: Tensor  # `[B, queries, count]`. A list has different keys of its row, and is filled up with -1.


def can_absorb(module: Any, latent: Tensor, rope: Tensor) -> bool:
    """Return whether the kernels take a layer's cache, and its projection is only a weight that hydra can read."""
    rank = latent.shape[3]
    if rank > MAX_VALUE_DIM or rope.shape[3] > MAX_ROPE_DIM or 0 in latent.shape or latent.dtype not in FLOAT_DTYPES:
        return False
    # A release of transformers that has renamed one of these two attributes gets the expanded cache.
    if latent.device.type not in ("cuda", "cpu") or (module.training and getattr(module, "attention_dropout", True)):
        return False
    shape = (getattr(module, "num_heads", 0) * (module.qk_nope_head_dim + module.v_head_dim), rank)
    return projections.is_readable(module.kv_b_proj, shape, latent.device)


def listed(indices: Tensor, keys: int) -> Listed:
    """Return the plan for an indexer's lists. Eager attention makes a mask of them, in which a key counts once."""
    if getattr(indices, "hydra_distinct", False):
        return Listed(indices)
    ordered = indices.sort().values
    fresh = ordered.diff(prepend=torch.full_like(ordered[..., :1], -1)) != 0
    return Listed(torch.where(fresh & (ordered >= 0) & (ordered < keys), ordered, -1))


class Latents:
    """What a layer gets in place of its keys, and of its values. It is no tensor, so nothing can compute with it."""

    def __init__(self, module: Any, expand: Callable[..., Any], latent: Tensor, rope: Tensor) -> None:
        self.module = module
        self.expand = expand
        self.latent = latent  # These two are `[B, 1, keys, dim]`.
        self.rope = rope
        # A sparse layer makes its mask as wide as this says, so that mask has no entries.
        self.shape = (latent.shape[0], module.num_heads, 0, module.qk_nope_head_dim + rope.shape[3])

    def expanded(self) -> Any:
        """Return the keys and the values, from transformers' own code."""
        return self.expand(self.module, self.latent, self.rope)

    def can_attend(self, plan: Any, q: Tensor, softmax: Softmax) -> bool:
        """Return whether the latent kernels have this plan, and it pays. Without lists, they have no gradients."""
        if isinstance(plan, Listed):
            return True
        queries = q.shape[2]
        keys = self.latent.shape[2]
        if queries > MAX_DENSE_QUERIES or queries >= keys or softmax.softcap or softmax.dropout_p:
            return False
        if self.trains(q, softmax):
            return False
        if isinstance(plan, Selection):
            return plan.bias is None
        return isinstance(plan, Band) and plan.attn_mask is None and (plan.window is None or plan.window >= keys)

    def trains(self, q: Tensor, softmax: Softmax) -> bool:
        weight = self.module.kv_b_proj.weight
        return needs_gradients((q, self.latent, self.rope, weight, softmax.sink_logits))

    def attend(self, plan: Band | Selection | Listed, q: Tensor, softmax: Softmax, dtype: torch.dtype) -> Tensor:
        """Take queries `[B, H, T, D]` and return `[B, T, H, value dim]`, as a plan does."""
        module = self.module
        weight = projections.weight_of(module.kv_b_proj, dtype).unflatten(0, (module.num_heads, -1))
        to_key, to_value = weight.split([module.qk_nope_head_dim, module.v_head_dim], 1)
        rows = Rows(self.latent[:, 0].to(dtype), self.rope[:, 0].to(dtype))
        trains = self.trains(q, softmax)
        q = q.to(dtype).transpose(1, 2)

        def absorbed(part: Tensor, attend: Callable[..., Tensor], given: Any) -> Tensor:
            q_latent = for_each_head(part[..., : to_key.shape[1]], to_key)
            return for_each_head(attend(q_latent, part[..., to_key.shape[1] :], given, softmax), to_value.mT)

        if not isinstance(plan, Listed):
            return absorbed(q, rows.attend_band if isinstance(plan, Band) else rows.attend_selection, plan)
        step = max(QUERIES_PER_PART // len(q), 1)
        if trains or torch.compiler.is_compiling() or q.shape[1] <= step:
            out = absorbed(q, rows.train_lists if trains else rows.attend_lists, plan.indices)
        else:
            parts = zip(q.split(step, 1), plan.indices.split(step, 1))
            out = torch.cat([absorbed(part, rows.attend_lists, indices) for part, indices in parts], 1)
        if softmax.sink_logits is not None:
            return out
        # Eager attention gives the mean of all values to a query without keys. See `WithEmptyQueries`.
        empty = plan.indices.amax(2) < 0
        means = rows.latent.mean(1) if trains else rows.means(wanted=empty.any(1))
        values = (means @ to_value.mT).transpose(0, 1)
        return torch.where(empty[:, :, None, None], values[:, None], out)


def for_each_head(x: Tensor, weights: Tensor) -> Tensor:
    """Multiply `[B, T, H, in]` by `[H, in, out]`."""
    return torch.bmm(x.flatten(0, 1).transpose(0, 1), weights).transpose(0, 1).unflatten(0, x.shape[:2])
