"""Attention to one span of a sequence's keys, as states to merge with those of the other spans.

`hydra` places the queries at the end of the keys that it is given, which is right for the last span only. Elsewhere,
what each query sees is cut into intervals that need no mask: one that all queries share, which is read once, and for
each query the pinned keys and fewer than `Tq` keys at either edge.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._api.attention import hydra
from .._api.flash import flash_attn_with_kvcache
from .._call.arguments import UNBOUNDED

State = tuple[Tensor, Tensor]  # an output and its lse
Interval = tuple[Tensor, Tensor]  # the first key and the end, in the whole sequence

# The options that do not depend on where a key lies.
SCORING = ("scale", "softcap", "k_scale", "v_scale", "batch_invariant")


class Mask(NamedTuple):
    causal: bool
    window: int | None
    pinned: int  # 0 without a window

    def start(self, length: Any, back: Any) -> Any:
        """Of the window, without the pinned keys, for the query that is `back` before `length`. 1 is the last query."""
        if self.window is None:
            return 0
        return _at_least(length - (back + self.window - 1), self.pinned)

    def stop(self, length: Any, back: Any) -> Any:
        if self.window is None and not self.causal:
            return length
        return length - _at_least(back - (1 if self.causal else self.window), 0)


def _at_least(x: Any, least: int) -> Any:
    return x.clamp(min=least) if isinstance(x, Tensor) else max(x, least)


def attend(q: Tensor, k: Tensor, v: Tensor, first: int, total: int, options: dict[str, Any]) -> list[State]:
    """`k` and `v` hold the keys from `first` on, of `total`. Of `hydra`'s `options`, the sink logits are left out."""
    window, lengths = options["sliding_window"], options["kv_lengths"]
    window = None if window is None else min(int(window), UNBOUNDED)
    mask = Mask(options["is_causal"], window, 0 if window is None else min(int(options["sink_tokens"]), UNBOUNDED))
    span, queries = range(first, first + k.shape[2]), q.shape[2]
    scoring = {name: options[name] for name in SCORING}
    if not (span and q.numel()):
        return []

    def state(keys: slice, **masking: Any) -> Any:
        return hydra(q, k[:, :, keys], v[:, :, keys], return_lse=True, **masking, **scoring)

    if lengths is not None:
        return _by_intervals(q, k, v, span, lengths.long().clamp(0, total), mask, scoring)
    if span.stop == total:
        pinned = max(mask.pinned - first, 0)
        return [state(slice(None), is_causal=mask.causal, sliding_window=window, sink_tokens=pinned)]
    edges = [_within(span, bound(total, queries), bound(total, 1)) for bound in (mask.start, mask.stop)]
    if any(edge.start < edge.stop for edge in edges):
        return _by_intervals(q, k, v, span, torch.full((len(q),), total, device=q.device), mask, scoring)
    stop = mask.stop(total, 1)
    seen = _within(span, 0, min(mask.pinned, stop)), _within(span, mask.start(total, 1), stop)
    return [state(keys, is_causal=False) for keys in seen if keys.start < keys.stop]


def _within(span: range, start: int, stop: int) -> slice:
    return slice(*(min(max(bound - span.start, 0), len(span)) for bound in (start, stop)))


def _by_intervals(
    q: Tensor, k: Tensor, v: Tensor, span: range, lengths: Tensor, mask: Mask, scoring: dict[str, Any]
) -> list[State]:
    """The lengths stay on the device, where the kernel clamps each interval to the span."""
    batch, heads, queries, _ = q.shape
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))

    def run(rows: Tensor, start: Tensor | None, stop: Tensor, cache_rows: Tensor | None) -> State:
        scales = {name: scoring[name] for name in ("k_scale", "v_scale")}
        if cache_rows is not None:
            scales = {name: x[cache_rows] if isinstance(x, Tensor) and x.ndim == 2 else x for name, x in scales.items()}
        return flash_attn_with_kvcache(
            rows, k, v,
            cache_seqlens=stop - span.start, cache_leftpad=None if start is None else start - span.start,
            cache_batch_idx=cache_rows, softmax_scale=scoring["scale"], softcap=scoring["softcap"] or 0.0,
            return_softmax_lse=True, batch_invariant=scoring["batch_invariant"], **scales,
        )  # fmt: skip

    shared = None if mask.window is None else mask.start(lengths, 1), mask.stop(lengths, queries)
    out, lse = run(q, *shared, None)
    states = [(out.transpose(1, 2), lse)]
    if own := _own_intervals(lengths, queries, span, mask):
        # Each interval of each query becomes a sequence of its own, in the same row of the cache.
        shape = len(own), batch, queries
        starts, stops = (torch.stack([x.expand(shape[1:]) for x in bounds]).flatten() for bounds in zip(*own))
        cache_rows = torch.arange(batch, device=q.device)[:, None].expand(shape).flatten()
        out, lse = run(q.expand(len(own), *q.shape).reshape(-1, 1, *q.shape[2:]), starts, stops, cache_rows)
        states += zip(out.view(*shape, heads, -1).transpose(2, 3), lse.view(*shape, heads).transpose(2, 3))
    return states


def _own_intervals(lengths: Tensor, queries: int, span: range, mask: Mask) -> list[Interval]:
    """What each query sees beside the shared interval. The bounds broadcast to `[B, Tq]`."""
    ragged, pinned = queries > 1 and (mask.causal or mask.window is not None), span.start < mask.pinned
    if not (ragged or pinned):
        return []
    length, back = lengths[:, None], torch.arange(queries, 0, -1, device=lengths.device)
    stop, intervals = mask.stop(length, back), []
    if pinned:
        intervals.append((torch.zeros_like(length), (stop if mask.causal else length).clamp(max=mask.pinned)))
    if ragged and mask.window is None:
        intervals.append((stop[:, :1], stop))
    elif ragged:
        start = mask.start(length, back)
        intervals += (start, stop.minimum(start[:, -1:])), (stop[:, :1].maximum(start[:, -1:]), stop)
    return intervals
