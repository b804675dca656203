"""The forward kernel: an online softmax over the sweep, then over the additional keys."""

import triton
import triton.language as tl

from .geometry import Lattice, find_block, sweep_box, sweep_length, whole_span
from .memory import View, follow_previous_kernel, load, store, store_scalars, view
from .numerics import LN2, LOG2E, NEG_INF, dot
from .products import Rows, hold, visible_products


@triton.jit
def natten_forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, extra_k: tl.tensor, extra_v: tl.tensor,
    out: tl.tensor, lse: tl.tensor,
    q_offsets: tl.tensor, k_offsets: tl.tensor,
    k_boxes: tl.tensor_descriptor, v_boxes: tl.tensor_descriptor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, extra_k_strides: tl.tuple, extra_v_strides: tl.tuple,
    out_strides: tl.tuple, lse_strides: tl.tuple,
    axes: tl.tuple, heads: tl.tensor, splits: tl.tensor, sequences: tl.tensor, extras: tl.tensor, scale: tl.tensor,
    V: tl.constexpr,
) -> None:  # fmt: skip
    if V.packed:
        follow_previous_kernel(V)
    block = find_block(axes, heads, splits, sequences, q_offsets, k_offsets, V)
    batch, head, kv_head = block.batch, block.head, block.head // V.group
    keys, values = view(k, k_strides, batch, kv_head, block.columns), view(v, v_strides, batch, kv_head, block.columns)
    if not V.packed:
        follow_previous_kernel(V)
    queries = hold(view(q, q_strides, batch, head, block.rows), block, V.qk, V)

    unit = tl.abs(scale) * LOG2E
    top = tl.full((V.rows.size,), NEG_INF, tl.float32)
    state = tl.zeros((V.rows.size, V.v.tile), tl.float32), top, tl.zeros((V.rows.size,), tl.float32)
    state = absorb(state, queries, keys, values, k_boxes, v_boxes, block.spans, block.part, unit, V.columns, V)
    if extra_k is not None:
        flat, spans = Lattice((0,), (1,)), (whole_span(extras, V),)
        extra_keys = view(extra_k, extra_k_strides, batch, kv_head, flat)
        extra_values = view(extra_v, extra_v_strides, batch, kv_head, flat)
        state = absorb(state, queries, extra_keys, extra_values, None, None, spans, block.part, unit, V.extras, V)

    acc, top, total = state
    total = tl.where(total == 0, 1.0, total)  # A query without keys gets zeros, and an lse of -inf.
    store(view(out, out_strides, batch, head, block.rows), block.box, block.part, acc * (1 / total)[:, None], V.v, V)
    if lse is not None:
        result = (top * unit + tl.log2(total)) * LN2
        store_scalars(view(lse, lse_strides, batch, head, block.rows), block.box, block.part, result, V)


@triton.jit
def absorb(
    state: tl.tuple,
    queries: Rows,
    keys: View,
    values: View,
    k_boxes: tl.tensor_descriptor,
    v_boxes: tl.tensor_descriptor,
    spans: tl.tuple,
    part: tl.tensor,
    unit: tl.tensor,
    SHAPE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """The state is each row's weighted sum of values, largest score, and sum of weights."""
    acc, top, total = state
    for step in range(sweep_length(spans, SHAPE)):
        box = sweep_box(spans, step, SHAPE)
        scores, _ = visible_products(queries, keys, k_boxes, spans, box, 0, SHAPE, V)
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(new_top == NEG_INF, 0.0, new_top)
        decay = tl.exp2((top - base) * unit)
        # Subtracting before scaling keeps the largest weight exactly 1, however large the scores.
        weights = tl.exp2((scores - base[:, None]) * unit)
        acc = dot(weights, load(values, v_boxes, box, part, SHAPE, V.v, V), acc * decay[:, None], V)
        top, total = new_top, total * decay + tl.sum(weights, 1)
    return acc, top, total
