"""The forward kernel: a softmax over the sweep, then over the additional keys.

The usual online softmax subtracts each row's largest score so far, and rescales its sums whenever that changes. Weights
in bf16 have fp32's range, so for most scores they need none of that. A block therefore first tries the plain
`exp(score)`, and starts again with the online softmax only if a sum came near the ends of that range, or is NaN.
In fp16 both tries are online, and the first only saves on the mask: see `visible_scores`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import LN2, NEG_INF
from .._common.device.ptx import follow_previous_kernel
from .bias import Bias
from .geometry import Block, Grid, Lattice, find_block, sweep_box, sweep_length, whole_line
from .memory import Strided, View, fill_blank, store, store_scalars, view, without_padding
from .pieces import add_weighted, load_pieces, scaled, store_pieces, zero_pieces
from .products import Rows, hold, log2_scale_of, visible_scores
from .stats import stats_of

# The plain `exp(score)` serves only rows whose sums stay between these.
SMALLEST_SUM = tl.constexpr(2.0**-60)
LARGEST_SUM = tl.constexpr(2.0**120)
# From this sum of weights on, a weighted sum has enough bits even for the smallest normal output.
AMPLE_SUM = tl.constexpr(2.0**-8)
# With less, a weighted sum must be this far above the end of fp32's range.
SMALLEST_WEIGHTED_SUM = tl.constexpr(2.0**-120)
# The bits of an fp32 that bf16 keeps, 0xFFFF0000, as an int32.
BF16_BITS = tl.constexpr(-0x10000)


class Softmax(NamedTuple):
    """The state of each row's softmax."""

    acc: tl.tuple  # The weighted sum of the values, for each piece of their head dim.
    row_max: tl.tensor  # The score that has a weight of 1. With the plain `exp(score)`, it stays 0.
    row_sum: tl.tensor  # The sum of the exact weights, for the lse.
    applied_sum: tl.tensor  # The sum of the weights as they were applied to the values, for the output.
    largest_score: tl.tensor  # It tells a row without keys from one whose weights vanish.


@triton.jit
def natten_forward(
    q: Strided,
    k: Strided,
    v: Strided,
    extra_k: Strided,
    extra_v: Strided,
    padding: Strided,
    extra_padding: Strided,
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
    """Write the output of one box of queries, and their lse and stats if those are given."""
    tl.static_assert(not V.transposed and not V.split, "a block owns queries, and sweeps over all their keys")
    tl.static_assert(V.parts == V.v.parts, "each part of the values' head dim needs a block")
    tl.static_assert(V.stats.size == 2, "a query's stats are its base and its shift")
    # Finding a block may read offsets or sizes, which the previous kernel may write.
    if V.packed or V.partial:
        follow_previous_kernel(V)
    block = find_block(grid, V)
    batch = block.batch
    head = block.head
    kv_head = block.head // V.group
    keys = view(k, batch, kv_head, block.columns)
    values = view(v, batch, kv_head, block.columns)
    if not (V.packed or V.partial):
        follow_previous_kernel(V)
    if V.partial:
        write_blank_queries(out, lse, stats, block, V)
        if block.idle:
            return
    queries = hold(view(q, batch, head, block.rows), block, V.qk, V)

    PLAIN: tl.constexpr = q.pointer.dtype.element_ty == tl.bfloat16
    state = empty_state(0.0, V)
    pending = True
    for CAREFUL in tl.static_range(0 if V.optimistic else 1, 2):
        if pending:
            state = empty_state(0.0 if PLAIN and not CAREFUL else NEG_INF, V)
            state = attend_tiles(
                state=state,
                queries=queries,
                keys=keys,
                values=values,
                k_desc=k_desc,
                v_desc=v_desc,
                table=table,
                padding=padding,
                lattice=block.columns,
                spans=block.spans,
                block=block,
                scale=scale,
                SHAPE=V.columns,
                CAREFUL=CAREFUL,
                V=V,
            )
            if extra_k is not None:
                line, spans = whole_line(extras, V)
                extra_keys = view(extra_k, batch, kv_head, line)
                extra_values = view(extra_v, batch, kv_head, line)
                state = attend_tiles(
                    state=state,
                    queries=queries,
                    keys=extra_keys,
                    values=extra_values,
                    k_desc=None,
                    v_desc=None,
                    table=None,
                    padding=extra_padding,
                    lattice=line,
                    spans=spans,
                    block=block,
                    scale=scale,
                    SHAPE=V.extras,
                    CAREFUL=CAREFUL,
                    V=V,
                )
            if not CAREFUL:
                pending = out_of_range(state, block.part, V) if PLAIN else any_row_sum_is_nan(state)

    # A query without keys gets zeros.
    result = scaled(state.acc, (1 / tl.where(state.applied_sum == 0, 1.0, state.applied_sum))[:, None])
    store_pieces(view(out, batch, head, block.rows), block.box, block.part, result, V.v, V)
    if lse is not None:
        scaled_max = state.row_max if V.biased else state.row_max * tl.abs(scale)
        row_lse = scaled_max + tl.log2(state.row_sum) * LN2
        store_scalars(view(lse, batch, head, block.rows), block.box, block.part, row_lse, V)
    if stats is not None:
        base, shift = stats_of(state.row_max, state.row_sum, log2_scale_of(scale, V))
        target = view(stats, batch, head, block.rows)
        store(target, block.box, block.part, tl.join(base, shift), V.stats, V)


@triton.jit
def write_blank_queries(out: Strided, lse: Strided, stats: Strided, block: Block, V: tl.constexpr) -> None:
    """Give the queries outside their sample's corner the results of a query without keys."""
    fill_blank(view(out, block.batch, block.head, block.rows), block, V.v, V)
    filler = tl.zeros((V.rows.size,), tl.float32) + block.filler
    if lse is not None:
        store_scalars(view(lse, block.batch, block.head, block.rows), block.blank, block.part, filler + NEG_INF, V)
    if stats is not None:
        target = view(stats, block.batch, block.head, block.rows)
        store(target, block.blank, block.part, tl.join(filler, filler + NEG_INF), V.stats, V)


@triton.jit
def empty_state(ROW_MAX: tl.constexpr, V: tl.constexpr) -> Softmax:
    zeros = tl.zeros((V.rows.size,), tl.float32)
    return Softmax(
        acc=zero_pieces(V.v, V),
        row_max=zeros + ROW_MAX,
        row_sum=zeros,
        applied_sum=zeros,
        largest_score=zeros + NEG_INF,
    )


@triton.jit
def any_row_sum_is_nan(state: Softmax) -> tl.tensor:
    total = tl.sum(state.row_sum)
    return total != total


@triton.jit
def out_of_range(state: Softmax, part: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return whether the plain `exp(score)` left some row's sums too large, too small or NaN."""
    applied_sum = state.applied_sum
    total = tl.sum(tl.abs(state.acc[0]), 1) + applied_sum
    if V.v.has_rest:
        total += tl.sum(tl.abs(state.acc[1]), 1)
    bounded = total < LARGEST_SUM
    doubtful = tl.min((bounded & (applied_sum > AMPLE_SUM)).to(tl.int32)) == 0
    if doubtful:  # Most blocks pass the cheap test above, and skip this finer one.
        least = least_magnitude(state.acc[0], part, V.v)
        if V.v.has_rest:
            least = tl.minimum(least, least_magnitude(state.acc[1], V.v.rest_part, V.v.rest))
        safe = (applied_sum > AMPLE_SUM) | ((applied_sum > SMALLEST_SUM) & (least > SMALLEST_WEIGHTED_SUM))
        if V.columns.padded:  # A row whose keys are all padding rightly has sums of 0.
            safe |= state.largest_score == NEG_INF
        doubtful = tl.min((bounded & safe).to(tl.int32)) == 0
    return doubtful


@triton.jit
def least_magnitude(tile: tl.tensor, part: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    real_dims = part * DIM.tile + tl.arange(0, DIM.tile) < DIM.size
    return tl.min(tl.where(real_dims[None, :], tl.abs(tile), 1.0), 1)


@triton.jit
def attend_tiles(
    state: Softmax,
    queries: Rows,
    keys: View,
    values: View,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    table: tl.tensor,
    padding: Strided,
    lattice: Lattice,
    spans: tl.tuple,
    block: Block,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    CAREFUL: tl.constexpr,
    V: tl.constexpr,
) -> Softmax:
    """Return the state after a sweep over the keys in `spans`."""
    ONLINE: tl.constexpr = CAREFUL or queries.tile.dtype != tl.bfloat16
    acc, row_max, row_sum, applied_sum, largest_score = state
    # The plain softmax keeps a sum for each of a row's four threads, and adds those up only after the loop.
    sum_parts = tl.zeros((V.rows.size, 4), tl.float32)
    applied_parts = tl.zeros((V.rows.size, 4), tl.float32)
    largest_parts = sum_parts + NEG_INF
    log2_scale = log2_scale_of(scale, V)
    # The second try is rare, and a pipeline for it would cost every block registers.
    for step in tl.range(sweep_length(spans, SHAPE), num_stages=1 if CAREFUL and V.optimistic else V.stages):
        box = without_padding(sweep_box(spans, step, SHAPE), padding, block, lattice, SHAPE, V)
        bias = Bias(table, block.head, scale)
        scores, _ = visible_scores(queries, keys, k_desc, bias, spans, box, 0, SHAPE, CAREFUL, V)
        if ONLINE:
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            base = tl.where(new_max == NEG_INF, 0.0, new_max)
            rescale = tl.exp2((row_max - base) * log2_scale)
            acc = scaled(acc, rescale[:, None])
            row_max = new_max
            row_sum = row_sum * rescale
            # Subtracting before scaling makes the largest weight exactly 1, however large the scores are.
            scores -= base[:, None]
        weights = tl.exp2(scores * log2_scale)
        if ONLINE:
            row_sum += tl.sum(weights, 1)
        else:
            if V.columns.padded:
                largest_parts = tl.maximum(largest_parts, tl.max(tl.max(by_thread(scores), 3), 1))
            sum_parts += thread_sums(weights)
            # A dominant weight is not 1 here, so bf16 changes it. Unless that cancels, a sharp row misses its value by
            # an ulp, and its gradients, which are nearly 0, drown in the difference. Truncating is the cheap way to
            # know the applied weights, and its bias cancels too.
            weights = (weights.to(tl.int32, bitcast=True) & BF16_BITS).to(tl.float32, bitcast=True)
            applied_parts += thread_sums(weights)
        acc = add_weighted(weights, load_pieces(values, v_desc, box, block.part, SHAPE, V.v, V), acc, V)
    if ONLINE:
        return Softmax(acc=acc, row_max=row_max, row_sum=row_sum, applied_sum=row_sum, largest_score=row_max)
    else:
        largest_score = tl.maximum(largest_score, tl.max(largest_parts, 1))
        return Softmax(
            acc=acc,
            row_max=row_max,
            row_sum=row_sum + tl.sum(sum_parts, 1),
            applied_sum=applied_sum + tl.sum(applied_parts, 1),
            largest_score=largest_score,
        )


@triton.jit
def by_thread(x: tl.tensor) -> tl.tensor:
    """Reshape a product so that dim 2 runs over the four threads that hold a row.

    Each thread has two columns of every eight, so reducing dims 1 and 3 needs no values from another thread.
    """
    tl.static_assert(x.shape[1] % 8 == 0, "a row's threads share its columns in eights")
    return x.reshape(x.shape[0], x.shape[1] // 8, 4, 2)


@triton.jit
def thread_sums(x: tl.tensor) -> tl.tensor:
    """Return four sums for each row, one for each of its threads."""
    return tl.sum(tl.sum(by_thread(x), 3), 1)
