"""Attention to one span of a sequence's keys, as states to merge with those of the other spans.

`hydra` places the queries at the end of the keys that it is given, which is right for the last span only. Elsewhere,
what each query sees is cut into intervals that need no mask: one that all queries share, which is read once, and for
each query the sink tokens and fewer than `Tq` keys at either edge.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._api.attention import hydra
from .._api.flash import flash_attn_with_kvcache
from .._call.arguments import UNBOUNDED

State = tuple[Tensor, Tensor]  # This is an output and its lse.
Interval = tuple[Tensor, Tensor]  # This is the first key and the end, counted in the whole sequence.

# These options do not depend on where a key lies.
SCORING = ("scale", "softcap", "k_scale", "v_scale", "batch_invariant")


class Mask(NamedTuple):
    """Which keys a query sees. The methods take ints or tensors, and `back` is 1 for the last query, and so on."""

    causal: bool
    window: int | None
    sink_tokens: int  # This is 0 without a window.

    def start(self, length: Any, back: Any) -> Any:
        """Return the first key of the query's window that is no sink token."""
        if self.window is None:
            return 0
        return _at_least(length - (back + self.window - 1), self.sink_tokens)

    def stop(self, length: Any, back: Any) -> Any:
        """Return the end of the keys that the query sees."""
        if self.causal:
            return length - _at_least(back - 1, 0)
        if self.window is None:
            return length
        return length - _at_least(back - self.window, 0)


def _at_least(x: Any, least: int) -> Any:
    return x.clamp(min=least) if isinstance(x, Tensor) else max(x, least)


def attend(q: Tensor, k: Tensor, v: Tensor, first: int, total: int, options: dict[str, Any]) -> list[State]:
    """Return the states of the span in `k` and `v`, which begins at key `first` of `total`.

    `options` are those of `hydra`. The sink logits are left to the caller, which must add them only once.
    """
    mask = _mask_of(options)
    lengths = options["kv_lengths"]
    span = range(first, first + k.shape[2])
    queries = q.shape[2]
    scoring = {name: options[name] for name in SCORING}
    if not (span and q.numel()):
        return []

    def state(keys: slice, **masking: Any) -> Any:
        return hydra(q, k[:, :, keys], v[:, :, keys], return_lse=True, **masking, **scoring)

    if lengths is not None:
        return _by_intervals(q, k, v, span, lengths.long().clamp(0, total), mask, scoring)
    if span.stop == total:
        sink_tokens = max(mask.sink_tokens - first, 0)
        return [state(slice(None), is_causal=mask.causal, sliding_window=mask.window, sink_tokens=sink_tokens)]
    # The queries differ only at the window's two edges. If neither is in this span, all of them see the same keys.
    edges = [_within(span, bound(total, queries), bound(total, 1)) for bound in (mask.start, mask.stop)]
    if any(edge.start < edge.stop for edge in edges):
        return _by_intervals(q, k, v, span, torch.full((len(q),), total, device=q.device), mask, scoring)
    stop = mask.stop(total, 1)
    sink_keys = _within(span, 0, min(mask.sink_tokens, stop))
    window_keys = _within(span, mask.start(total, 1), stop)
    return [state(keys, is_causal=False) for keys in (sink_keys, window_keys) if keys.start < keys.stop]


def _mask_of(options: dict[str, Any]) -> Mask:
    if options["sliding_window"] is None:
        return Mask(causal=options["is_causal"], window=None, sink_tokens=0)
    return Mask(
        causal=options["is_causal"],
        window=min(int(options["sliding_window"]), UNBOUNDED),
        sink_tokens=min(int(options["sink_tokens"]), UNBOUNDED),
    )


def _within(span: range, start: int, stop: int) -> slice:
    """Return the part of an interval that lies in the span, counted from the span's start."""
    return slice(*(min(max(bound - span.start, 0), len(span)) for bound in (start, stop)))


def _by_intervals(
    q: Tensor, k: Tensor, v: Tensor, span: range, lengths: Tensor, mask: Mask, scoring: dict[str, Any]
) -> list[State]:
    """Return a state for each interval. The lengths stay on the device."""
    batch, heads, queries, _ = q.shape
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))

    def run(rows: Tensor, start: Tensor | None, stop: Tensor, cache_rows: Tensor | None) -> State:
        scales = {name: scoring[name] for name in ("k_scale", "v_scale")}
        if cache_rows is not None:
            scales = {name: x[cache_rows] if isinstance(x, Tensor) and x.ndim == 2 else x for name, x in scales.items()}
        return flash_attn_with_kvcache(
            rows,
            k,
            v,
            cache_seqlens=stop.clamp(max=span.stop) - span.start,
            cache_leftpad=None if start is None else start - span.start,
            cache_batch_idx=cache_rows,
            softmax_scale=scoring["scale"],
            softcap=scoring["softcap"] or 0.0,
            return_softmax_lse=True,
            batch_invariant=scoring["batch_invariant"],
            **scales,
        )

    # All queries see the keys from the last query's start to the first query's stop.
    shared_start = None if mask.window is None else mask.start(lengths, 1)
    shared_stop = mask.stop(lengths, queries)
    out, lse = run(q, shared_start, shared_stop, None)
    states = [(out.transpose(1, 2), lse)]
    if own := _own_intervals(lengths, queries, span, mask):
        # Each interval of each query becomes a sequence of its own, in the same row of the cache.
        shape = len(own), batch, queries
        starts, stops = (torch.stack([x.expand(shape[1:]) for x in bounds]).flatten() for bounds in zip(*own))
        cache_rows = torch.arange(batch, device=q.device)[:, None].expand(shape).flatten()
        single_queries = q.expand(len(own), *q.shape).reshape(-1, 1, *q.shape[2:])
        out, lse = run(single_queries, starts, stops, cache_rows)
        outs = out.view(*shape, heads, -1).transpose(2, 3)
        lses = lse.view(*shape, heads).transpose(2, 3)
        states += zip(outs, lses)
    return states


def _own_intervals(lengths: Tensor, queries: int, span: range, mask: Mask) -> list[Interval]:
    """Return what each query sees beside the shared interval. The bounds broadcast to `[B, Tq]`."""
    queries_differ = queries > 1 and (mask.causal or mask.window is not None)
    has_sink_tokens = span.start < mask.sink_tokens
    if not (queries_differ or has_sink_tokens):
        return []
    length = lengths[:, None]
    back = torch.arange(queries, 0, -1, device=lengths.device)
    stop = mask.stop(length, back)
    shared_stop = stop[:, :1]
    intervals = []
    if has_sink_tokens:
        sinks_stop = (stop if mask.causal else length).clamp(max=mask.sink_tokens)
        intervals.append((torch.zeros_like(length), sinks_stop))
    if queries_differ and mask.window is None:
        intervals.append((shared_stop, stop))
    elif queries_differ:
        start = mask.start(length, back)
        shared_start = start[:, -1:]
        # With more queries than the window is wide, the shared start lies past the shared stop, and both edges meet.
        intervals.append((start, stop.minimum(shared_start)))
        intervals.append((shared_stop.maximum(shared_start), stop))
    return intervals
