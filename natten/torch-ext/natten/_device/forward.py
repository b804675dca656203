"""The forward kernel: a softmax over the sweep, then over the additional keys.

The usual online softmax subtracts each row's largest score so far, and rescales its sums whenever that changes. Weights
in bf16 have fp32's range, so for most scores they need none of that. A block therefore first tries the plain
`exp(score)`, and starts again with the online softmax only if a sum came near the ends of that range, or is NaN.
In fp16 both tries are online, and the first only saves on the mask: see `visible_scores`.
"""

import triton
import triton.language as tl

from .._common.device.numerics import LN2, NEG_INF, dot
from .._common.device.ptx import follow_previous_kernel
from .bias import Bias
from .geometry import Block, Grid, find_block, sweep_box, sweep_length, whole_line
from .memory import Strided, View, load, store, store_scalars, view, without_padding
from .products import Rows, hold, unit_of, visible_scores
from .stats import stats_of

SMALLEST_SUM, LARGEST_SUM = tl.constexpr(2.0**-60), tl.constexpr(2.0**120)
# From this sum of weights on, a weighted sum has enough bits even for the smallest normal output.
AMPLE_SUM = tl.constexpr(2.0**-8)
# With less, a weighted sum must be this far above the end of fp32's range.
SMALLEST_WEIGHTED_SUM = tl.constexpr(2.0**-120)


@triton.jit
def natten_forward(
    q: Strided,
    k: Strided,
    v: Strided,
    extra_k: Strided,
    extra_v: Strided,
    padding: Strided,
    out: Strided,
    lse: Strided,
    stats: Strided,
    table: tl.tensor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    grid: Grid,
    extras: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
) -> None:
    if V.packed:
        follow_previous_kernel(V)
    block = find_block(grid, V)
    batch, head, kv_head = block.batch, block.head, block.head // V.group
    keys, values = view(k, batch, kv_head, block.columns), view(v, batch, kv_head, block.columns)
    if not V.packed:
        follow_previous_kernel(V)
    queries = hold(view(q, batch, head, block.rows), block, V.qk, V)

    PLAIN: tl.constexpr = q.pointer.dtype.element_ty == tl.bfloat16
    state, pending = empty_state(0.0, V), True
    for CAREFUL in tl.static_range(0 if V.optimistic else 1, 2):
        if pending:
            state = empty_state(0.0 if PLAIN and not CAREFUL else NEG_INF, V)
            state = absorb(
                state, queries, keys, values, k_desc, v_desc, table, padding,
                block.spans, block, scale, V.columns, CAREFUL, V,
            )  # fmt: skip
            if extra_k is not None:
                flat, spans = whole_line(extras, V)
                extra_keys = view(extra_k, batch, kv_head, flat)
                extra_values = view(extra_v, batch, kv_head, flat)
                state = absorb(
                    state, queries, extra_keys, extra_values, None, None, None, None,
                    spans, block, scale, V.extras, CAREFUL, V,
                )  # fmt: skip
            if not CAREFUL:
                pending = out_of_range(state, block.part, V) if PLAIN else holds_nan(state)

    acc, top, total, applied, _ = state
    result = acc * (1 / tl.where(applied == 0, 1.0, applied))[:, None]  # A query without keys gets zeros.
    store(view(out, batch, head, block.rows), block.box, block.part, result, V.v, V)
    if lse is not None:
        logarithm = (top if V.biased else top * tl.abs(scale)) + tl.log2(total) * LN2
        store_scalars(view(lse, batch, head, block.rows), block.box, block.part, logarithm, V)
    if stats is not None:
        base, shift = stats_of(top, total, unit_of(scale, V))
        target = view(stats, batch, head, block.rows)
        store(target, block.box, block.part, tl.join(base, shift), V.stats, V)


@triton.jit
def empty_state(TOP: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Each row's weighted sum of values, the score that has weight 1, its sum of weights, exact and as applied, and
    its largest score, which tells a row without keys from one whose weights vanish."""
    total = tl.zeros((V.rows.size,), tl.float32)
    return tl.zeros((V.rows.size, V.v.tile), tl.float32), total + TOP, total, total, total + NEG_INF


@triton.jit
def holds_nan(state: tl.tuple) -> tl.tensor:
    total = tl.sum(state[2])
    return total != total


@triton.jit
def out_of_range(state: tl.tuple, part: tl.tensor, V: tl.constexpr) -> tl.tensor:
    acc, _, _, applied, largest = state
    bounded = tl.sum(tl.abs(acc), 1) + applied < LARGEST_SUM
    doubtful = tl.min((bounded & (applied > AMPLE_SUM)).to(tl.int32)) == 0
    if doubtful:
        real = part * V.v.tile + tl.arange(0, V.v.tile) < V.v.size
        least = tl.min(tl.where(real[None, :], tl.abs(acc), 1.0), 1)
        safe = (applied > AMPLE_SUM) | (applied > SMALLEST_SUM) & (least > SMALLEST_WEIGHTED_SUM)
        if V.columns.padded:
            safe |= largest == NEG_INF
        doubtful = tl.min((bounded & safe).to(tl.int32)) == 0
    return doubtful


@triton.jit
def absorb(
    state: tl.tuple,
    queries: Rows,
    keys: View,
    values: View,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    table: tl.tensor,
    padding: Strided,
    spans: tl.tuple,
    block: Block,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    CAREFUL: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    ONLINE: tl.constexpr = CAREFUL or queries.tile.dtype != tl.bfloat16
    acc, top, total, applied, largest = state
    total_parts, applied_parts = tl.zeros((V.rows.size, 4), tl.float32), tl.zeros((V.rows.size, 4), tl.float32)
    largest_parts = total_parts + NEG_INF
    unit = unit_of(scale, V)
    # The second try is rare, and a pipeline for it would cost every block registers.
    for step in tl.range(sweep_length(spans, SHAPE), num_stages=1 if CAREFUL and V.optimistic else V.stages):
        box = without_padding(sweep_box(spans, step, SHAPE), padding, block, block.columns, SHAPE, V)
        bias = Bias(table, block.head, scale)
        scores, _ = visible_scores(queries, keys, k_desc, bias, spans, box, 0, SHAPE, CAREFUL, V)
        if ONLINE:
            new_top = tl.maximum(top, tl.max(scores, 1))
            base = tl.where(new_top == NEG_INF, 0.0, new_top)
            decay = tl.exp2((top - base) * unit)
            acc, top, total = acc * decay[:, None], new_top, total * decay
            scores -= base[:, None]  # before scaling, so the largest weight is exactly 1 however large the scores
        weights = tl.exp2(scores * unit)
        if ONLINE:
            total += tl.sum(weights, 1)
        else:
            if V.columns.padded:
                largest_parts = tl.maximum(largest_parts, tl.max(tl.max(by_thread(scores), 3), 1))
            total_parts += thread_sums(weights)
            # A dominant weight is not 1 here, so bf16 changes it. Unless that cancels, a sharp row misses its value by
            # an ulp, and its gradients, which are nearly 0, drown in the difference. Truncating is the cheap way to
            # know the applied weights, and its bias cancels too.
            weights = (weights.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
            applied_parts += thread_sums(weights)
        acc = dot(weights, load(values, v_desc, box, block.part, SHAPE, V.v, V), acc, V.precision)
    if ONLINE:
        return acc, top, total, total, top
    else:
        largest = tl.maximum(largest, tl.max(largest_parts, 1))
        return acc, top, total + tl.sum(total_parts, 1), applied + tl.sum(applied_parts, 1), largest


@triton.jit
def by_thread(x: tl.tensor) -> tl.tensor:
    """Dim 2 runs over the four threads that hold a row of a product, so none needs another's values for the others."""
    return x.reshape(x.shape[0], x.shape[1] // 8, 4, 2)


@triton.jit
def thread_sums(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(by_thread(x), 3), 1)
