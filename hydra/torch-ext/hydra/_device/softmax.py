"""The online softmax.

A row's state is `(acc, top, total)`: its weighted sum of values, its largest score, and its sum of weights. A weight is
`exp((score - top) * unit)`. Subtracting before scaling keeps the largest weight exactly 1, however large the scores.

For the backward pass, a row keeps its *stats*, `(base, shift)`: its final weights are
`exp2((score - base) * unit * LOG2E + shift)`. Mostly `base` is 0 and `shift` is the lse, negated and in base 2. But one
fp32 number cannot hold both a huge score and the log of a sum, so the `base` of such a row is its largest score.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import HUGE, LOG2E, NEG_INF, dot, finite_or_zero, narrow
from .geometry import Rows
from .memory import ResultShape, heads_first_index, inside, result_index, row_pointers
from .scores import Positions, Scoring, products_of, score
from .tiles import Source, Tile, fetch


class Results(NamedTuple):
    out: tl.tensor
    lse: tl.tensor
    stats: tl.tensor
    sink_logits: tl.tensor
    sinks_stride: tl.tensor
    shape: ResultShape
    score_scale: tl.tensor


class Operands(NamedTuple):
    q: tl.tensor
    k: Source
    v: Source
    scoring: Scoring


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    return tl.zeros((ROWS, WIDTH), tl.float32), tl.full((ROWS,), NEG_INF, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def absorb(
    state: tl.tuple, operands: Operands, keys: Tile, positions: Positions, WHOLE: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    acc, top, total = state
    score_scale = operands.scoring.score_scale
    k = fetch(operands.k, keys, operands.q.dtype, WHOLE, V.qk, V)
    scores = score(products_of(operands.q, k, V), operands.scoring, positions, True, V)
    v = fetch(operands.v, keys, operands.q.dtype, WHOLE, V.v, V)
    new_top = tl.maximum(top, tl.max(scores, 1))
    base = finite_or_zero(new_top)
    decay = tl.exp2((top - base) * (score_scale * LOG2E))
    weights = tl.exp2((scores - base[:, None]) * (score_scale * LOG2E))
    total = total * decay + tl.sum(weights, 1)
    return dot(narrow(weights, v.dtype), v, acc * decay[:, None], V.precision), new_top, total


@triton.jit
def normalise(top: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """What makes a row's sum its output, and its lse. `top` is scaled here, and `sink` is a logit or None."""
    kept = 1.0
    if sink is not None:
        sink_leads = sink > top
        ratio = tl.exp(tl.where(sink_leads, top - sink, sink - finite_or_zero(top)))
        kept = tl.where(sink_leads, ratio, 1.0)
        total = total * kept + tl.where(sink_leads, 1.0, ratio)
        top = tl.where(sink_leads, sink, top)
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    return kept / total, tl.where(empty, NEG_INF, top + tl.log(total))


@triton.jit
def write_summaries(
    results: Results, index: tl.tensor, live: tl.tensor, top: tl.tensor, factor: tl.tensor, lse: tl.tensor
) -> None:
    """The rows' lse and their stats, where the call wants them. `factor` is the final weight of a score of `top`."""
    if results.lse is not None:
        tl.store(results.lse + index, lse, live)
    if results.stats is not None:
        huge = (tl.abs(top * (results.score_scale * LOG2E)) >= HUGE) & (top != NEG_INF)
        shift = tl.where(lse == NEG_INF, NEG_INF, lse * -LOG2E)
        tl.store(results.stats + 2 * index, tl.where(huge, top, 0.0), live)
        tl.store(results.stats + 2 * index + 1, tl.where(huge, tl.log2(factor), shift), live)


@triton.jit
def finish(state: tl.tuple, results: Results, rows: Rows, V: tl.constexpr) -> None:
    """Write the output, the lse and the stats."""
    acc, top, total = state
    sink = None
    if results.sink_logits is not None:
        sink = tl.load(results.sink_logits + rows.head * results.sinks_stride, rows.live, 0.0).to(tl.float32)
    factor, lse = normalise(top * results.score_scale, total, sink)
    value = narrow(acc * factor[:, None], results.out.dtype.element_ty)
    place = result_index(rows.outer, rows.head, rows.token, results.shape, V)
    tl.store(row_pointers(results.out, place, V.v), value, inside(rows.live, V.v))
    index = heads_first_index(rows.outer, rows.head, rows.token, results.shape)
    write_summaries(results, index, rows.live, top, factor, lse)
