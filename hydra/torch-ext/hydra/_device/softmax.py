"""The online softmax.

A row's state is `(acc, top, total)`: its weighted sum of values, its largest score, and its sum of weights. A weight is
`exp((score - top) * unit)`. Subtracting before scaling keeps the largest weight exactly 1, however large the scores.
"""

import triton
import triton.language as tl

from .numerics import LOG2E, NEG_INF, dot, finite_or_zero, narrow, tanh


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    return tl.zeros((ROWS, WIDTH), tl.float32), tl.full((ROWS,), NEG_INF, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def score(q: tl.tensor, k: tl.tensor, gain: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Scores in multiples of `unit`, which must be positive; `gain` carries what `unit` cannot."""
    scores = dot(q, k.T, None, V.precision)
    if V.gain:
        scores *= gain
    if V.softcap:
        scores = tanh(scores)
    return scores


@triton.jit
def absorb(state: tl.tuple, scores: tl.tensor, v: tl.tensor, unit: tl.tensor, V: tl.constexpr) -> tl.tuple:
    acc, top, total = state
    new_top = tl.maximum(top, tl.max(scores, 1))
    base = finite_or_zero(new_top)
    decay = tl.exp2((top - base) * (unit * LOG2E))
    weights = tl.exp2((scores - base[:, None]) * (unit * LOG2E))
    total = total * decay + tl.sum(weights, 1)
    return dot(narrow(weights, v.dtype), v, acc * decay[:, None], V.precision), new_top, total


@triton.jit
def finish(state: tl.tuple, results: tl.tuple, row: tl.tensor, live: tl.tensor, V: tl.constexpr) -> None:
    """Add the sink logit, normalise, and write rows `row` of the output and the lse."""
    acc, top, total = state
    out, lse, sinks, sinks_stride, heads, queries, unit = results
    top *= unit
    kept = tl.full(top.shape, 1.0, tl.float32)
    if V.sinks:
        sink = tl.load(sinks + row // queries % heads * sinks_stride, live, 0.0).to(tl.float32)
        sink_leads = sink > top
        ratio = tl.exp(tl.where(sink_leads, top - sink, sink - finite_or_zero(top)))
        kept = tl.where(sink_leads, ratio, 1.0)
        total = total * kept + tl.where(sink_leads, 1.0, ratio)
        top = tl.where(sink_leads, sink, top)
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    column = tl.arange(0, V.block_d)
    value = narrow(acc * (kept / total)[:, None], out.dtype.element_ty)
    tl.store(out + row[:, None] * V.head_dim + column, value, live[:, None] & (column < V.head_dim))
    if V.lse:
        tl.store(lse + row, tl.where(empty, NEG_INF, top + tl.log(total)), live)
