"""The online softmax.

A key's weight is `exp((score - row_max) * score_scale)`. Subtracting before scaling keeps the largest weight exactly 1,
however large the scores.

For the backward pass, a row keeps its *stats*, `(base, shift)`: its final weights are
`exp2((score - base) * score_scale * LOG2E + shift)`. Mostly `base` is 0 and `shift` is the lse, negated and in base 2.
But one fp32 number cannot hold both a huge score and the log of a sum, so such a row's `base` is its largest score.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import HUGE, LOG2E, NEG_INF, dot, finite_or_zero, narrow
from .geometry import Rows
from .memory import ResultShape, heads_first_index, inside, result_index, row_pointers
from .scores import Positions, Scoring, biased, capped, dropped, hide, products_of
from .tiles import Source, Tile, fetch, fetch_paired


class SoftmaxState(NamedTuple):
    """Each row's attention over the keys so far, in fp32."""

    acc: tl.tensor  # The weighted sum of values. In a sweep with `V.paired`, its even dims and its odd ones.
    row_max: tl.tensor  # The largest score.
    row_sum: tl.tensor  # The sum of weights. In a sweep with `V.late_sum`, one for each column of the tiles.


class Results(NamedTuple):
    """The tensors that the forward pass writes, and what it needs to finish a row. Those not wanted are None."""

    out: tl.tensor
    lse: tl.tensor
    stats: tl.tensor
    sink_logits: tl.tensor
    sinks_stride: tl.tensor
    shape: ResultShape
    score_scale: tl.tensor


class Operands(NamedTuple):
    """The block's rows, and the tensors that they sweep over."""

    q: tl.tensor
    k: Source
    v: Source
    prescale: tl.tensor
    scoring: Scoring


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> SoftmaxState:
    return SoftmaxState(
        acc=tl.zeros((ROWS, WIDTH), tl.float32),
        row_max=tl.full((ROWS,), NEG_INF, tl.float32),
        row_sum=tl.zeros((ROWS,), tl.float32),
    )


@triton.jit
def attend_tile(
    state: SoftmaxState, operands: Operands, keys: Tile, positions: Positions, WHOLE: tl.constexpr, V: tl.constexpr
) -> SoftmaxState:
    """Return the state after one more tile of keys."""
    acc, row_max, row_sum = state
    score_scale = operands.scoring.score_scale
    if V.paired:
        k = fetch_paired(operands.k, keys, V.qk, V)
        products = dot(operands.q[1], k[1].T, products_of(operands.q[0], k[0], V), V.precision)
    else:
        products = products_of(operands.q, fetch(operands.k, keys, operands.q.dtype, WHOLE, V.qk, V), V)
    scores = hide(biased(capped(products, operands.prescale, V), operands.scoring, positions, V), positions, NEG_INF)
    if V.paired:
        v = fetch_paired(operands.v, keys, V.v, V)
    else:
        v = fetch(operands.v, keys, operands.q.dtype, WHOLE, V.v, V)
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    base = finite_or_zero(new_max)
    rescale = tl.exp2((row_max - base) * (score_scale * LOG2E))
    weights = tl.exp2((scores - base[:, None]) * (score_scale * LOG2E))
    if V.late_sum:
        row_sum = row_sum * rescale[:, None] + weights
    else:
        row_sum = row_sum * rescale + tl.sum(weights, 1)
    weights = dropped(weights, operands.scoring, positions)
    if V.paired:
        narrowed = weights.to(tl.float16)
        even = dot(narrowed, v[0], acc[0] * rescale[:, None], V.precision)
        odd = dot(narrowed, v[1], acc[1] * rescale[:, None], V.precision)
        acc = even, odd
    else:
        acc = dot(narrow(weights, v.dtype), v, acc * rescale[:, None], V.precision)
    return SoftmaxState(acc, new_max, row_sum)


@triton.jit
def normalise(row_max: tl.tensor, row_sum: tl.tensor, sink_logit: tl.tensor) -> tl.tuple:
    """Return the factor that turns a row's `acc` into its output, and its lse.

    Here `row_max` is a logit, so it includes `score_scale`. `sink_logit` may be None.
    """
    kept = 1.0
    if sink_logit is not None:
        # The sink is one more key, without a value. If it is the largest, the others are rescaled by `kept`.
        sink_leads = sink_logit > row_max
        ratio = tl.exp(tl.where(sink_leads, row_max - sink_logit, sink_logit - finite_or_zero(row_max)))
        kept = tl.where(sink_leads, ratio, 1.0)
        row_sum = row_sum * kept + tl.where(sink_leads, 1.0, ratio)
        row_max = tl.where(sink_leads, sink_logit, row_max)
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    return kept / row_sum, tl.where(empty, NEG_INF, row_max + tl.log(row_sum))


@triton.jit
def write_summaries(
    results: Results, index: tl.tensor, live: tl.tensor, row_max: tl.tensor, factor: tl.tensor, lse: tl.tensor
) -> None:
    """Write the rows' lse and stats, if the call wants them. `factor` is the final weight of the largest score."""
    if results.lse is not None:
        tl.store(results.lse + index, lse, live)
    if results.stats is not None:
        huge = (tl.abs(row_max * (results.score_scale * LOG2E)) >= HUGE) & (row_max != NEG_INF)
        shift = tl.where(lse == NEG_INF, NEG_INF, lse * -LOG2E)
        tl.store(results.stats + 2 * index, tl.where(huge, row_max, 0.0), live)
        tl.store(results.stats + 2 * index + 1, tl.where(huge, tl.log2(factor), shift), live)


@triton.jit
def finish(state: SoftmaxState, results: Results, rows: Rows, V: tl.constexpr) -> None:
    """Write the output, the lse and the stats."""
    acc, row_max, row_sum = state
    sink_logit = None
    if results.sink_logits is not None:
        sink_logit = tl.load(results.sink_logits + rows.head * results.sinks_stride, rows.live, 0.0).to(tl.float32)
    factor, lse = normalise(row_max * results.score_scale, row_sum, sink_logit)
    value = narrow(acc * factor[:, None], results.out.dtype.element_ty)
    place = result_index(rows.outer, rows.head, rows.token, results.shape, V)
    tl.store(row_pointers(results.out, place, V.v), value, inside(rows.live, V.v))
    index = heads_first_index(rows.outer, rows.head, rows.token, results.shape)
    write_summaries(results, index, rows.live, row_max, factor, lse)
