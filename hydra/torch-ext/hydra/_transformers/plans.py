"""The calls of hydra that stand for a mask. A plan is made once, and each layer runs it without reading the device.

`attend` takes `[B, H, T, D]` and returns `[B, T, H, D]`, as transformers' attention functions do.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Union

import torch
from torch import Tensor

from .._api.attention import hydra
from .._api.flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from .keywords import Softmax


class MaskShape(NamedTuple):
    batch: int
    queries: int
    keys: int


class Band(NamedTuple):
    """Each row sees one run of its keys, at whose end the last query sits. Nothing is copied."""

    causal: bool
    window: int | None = None  # It counts the query's own token.
    ends: Tensor | None = None
    starts: Tensor | None = None  # With these there are neither gradients nor dropout.
    attn_mask: Tensor | None = None  # Bools or a bias, on top of the run. It excludes `starts`.

    def window_size(self) -> tuple[int, int]:
        """Return the window in FlashAttention's form."""
        side = -1 if self.window is None else self.window - 1
        return side, 0 if self.causal else side

    def attend(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        ends = None if self.ends is None else self.ends.to(q.device)
        if self.starts is None and (ends is not None or self.attn_mask is not None):
            out = hydra(
                q,
                k,
                v,
                is_causal=self.causal,
                sliding_window=self.window,
                kv_lengths=ends,
                attn_mask=None if self.attn_mask is None else self.attn_mask.to(q.device),
                **softmax.for_hydra(),
            )
            assert isinstance(out, Tensor)
            return out.transpose(1, 2)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        window: dict[str, Any] = {"causal": self.causal, "window_size": self.window_size()}
        if self.starts is None:
            return flash_attn_func(q, k, v, **window, **softmax.for_flash())
        assert self.attn_mask is None and not softmax.dropout_p
        starts = self.starts.to(q.device)
        return flash_attn_with_kvcache(
            q, k, v, cache_seqlens=ends, cache_leftpad=starts, **window, **softmax.for_cache()
        )


class Selection(NamedTuple):
    """All queries of a row see the same keys, wherever they lie. Those are copied to the row's front."""

    order: Tensor  # `[B, 1, keys, 1]`. It lists each row's visible keys first.
    counts: Tensor
    bias: Tensor | None = None  # Its keys are in their original order.

    def attend(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        order = self.order.to(q.device)
        k, v = (x.gather(2, order.expand(x.shape)) for x in (k, v))
        bias = self.bias
        if bias is not None:
            scores = (len(order), bias.shape[1], bias.shape[2], k.shape[2])
            bias = bias.to(q.device).expand(scores).gather(3, order.mT.expand(scores))
        return Band(causal=False, ends=self.counts, attn_mask=bias).attend(q, k, v, softmax)


class Sequences(NamedTuple):
    """Packed sequences with one window, among the tokens of all rows."""

    window_size: tuple[int, int]
    q_starts: Tensor
    k_starts: Tensor
    longest: int
    queries: Tensor | None = None  # These two list the tokens to pack, unless they lie so already.
    keys: Tensor | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        """Return the attention of these sequences. Unlike a plan, this takes and returns `[tokens, H, D]`."""
        return flash_attn_varlen_func(
            pick(q, self.queries),
            pick(k, self.keys),
            pick(v, self.keys),
            cu_seqlens_q=self.q_starts.to(q.device),
            cu_seqlens_k=self.k_starts.to(q.device),
            max_seqlen_q=self.longest,
            max_seqlen_k=self.k_starts,  # A tensor is not read.
            causal=self.window_size[1] == 0,
            window_size=self.window_size,
            **softmax.for_flash(),
        )


class Packed(NamedTuple):
    """One call for each kind of window. Every query belongs to one of them."""

    calls: tuple[Sequences, ...]
    places: Tensor | None = None  # This finds each query among the calls' outputs, unless they are in order.
    # For each token of self-attention, this tells whether no query sees across the gap before it.
    cuts: Tensor | None = None
    band: Band | None = None  # This would serve too, if it had gradients.

    def attend(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        batch, heads, tokens, _ = q.shape
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        outs = [call.attend(q, k, v, softmax) for call in self.calls]
        out = outs[0] if len(outs) == 1 else torch.cat(outs)
        return pick(out, self.places).view(batch, tokens, heads, v.shape[-1])


class WithEmptyQueries(NamedTuple):
    """A plan with queries that see no key. Eager attention gives them the mean of all values, unless it has a sink.

    Such queries are padding, but a model with a convolution or a recurrence carries their outputs on to real tokens.
    """

    plan: Band | Selection | Packed
    empty: Tensor  # `[B, queries, 1, 1]`

    def attend(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        out = self.plan.attend(q, k, v, softmax)
        if softmax.sink_logits is not None:
            return out
        means = v.mean(2).repeat_interleave(q.shape[1] // v.shape[1], dim=1)
        return torch.where(self.empty.to(q.device), means[:, None], out)


class Blocks(NamedTuple):
    """Each KV head has a mask of its own. The KV heads become rows, so that their query heads share the mask."""

    visible: Tensor  # `[B, KV heads, queries, keys]`

    def attend(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        batch, kv_heads = k.shape[:2]
        q, k, v, visible = (x.unflatten(1, (kv_heads, -1)).flatten(0, 1) for x in (q, k, v, self.visible))
        plan = WithEmptyQueries(dense(visible), empty=~visible[:, 0].any(2)[:, :, None, None])
        return plan.attend(q, k, v, softmax).unflatten(0, (batch, kv_heads)).transpose(1, 2).flatten(2, 3)


Plan = Union[Band, Selection, Packed, WithEmptyQueries]


def dense(mask: Tensor) -> Band:
    """Return the plan that hands a whole mask to the kernels. It serves any mask, but computes every score."""
    if mask.dtype == torch.float16:
        # The least fp16 number swallows eager attention's scores. It takes fp32's to do that to the kernels'.
        mask = mask.float().masked_fill(mask < torch.finfo(mask.dtype).min / 2, torch.finfo(torch.float32).min)
    return Band(causal=False, attn_mask=mask)


def is_plain(plan: Plan) -> bool:
    """Return whether a plan is a causal, sliding or full mask over all keys, and nothing more."""
    return isinstance(plan, Band) and plan.ends is None and plan.attn_mask is None


def pick(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else x.index_select(0, index.to(x.device))


def select(visible: Tensor) -> Selection:
    """Return the plan in which all queries see the keys that a bool tensor `[B, keys]` marks."""
    before = visible.cumsum(1)
    counts = before[:, -1:]
    index = torch.arange(visible.shape[1], device=visible.device).expand_as(before)
    # This is a stable partition: the visible keys go to the front, and the others after them.
    places = torch.where(visible, before - 1, counts + index - before)
    order = torch.empty_like(places).scatter(1, places, index)
    return Selection(order[:, None, :, None], counts[:, 0].int())
