"""The backward kernels. A token's gradient is summed by the one block that owns it, so it repeats bit for bit.

With weights `p = exp(score - lse)`, a score's gradient is `p * (grad_out . value - delta)`, where a query's `delta` is
`grad_out . out - grad_lse`. The kernel for the queries runs first, and leaves the other a summary of each query: its
lse in base 2, and its `delta`.
"""

import triton
import triton.language as tl

from .bias import add_gradient, logits, own_bins
from .geometry import Block, Box, divide, find_block, sweep_box, sweep_length, whole_line
from .memory import View, follow_previous_kernel, load, load_scalars, store, view, without_padding
from .numerics import LOG2E, NEG_INF, dot
from .products import hold, products, visible_products


@triton.jit
def natten_query_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, extra_k: tl.tensor, extra_v: tl.tensor, padding: tl.tensor,
    out: tl.tensor, lse: tl.tensor, grad_out: tl.tensor, grad_lse: tl.tensor,
    grad_q: tl.tensor, summary: tl.tensor,
    bins: tl.tensor, table: tl.tensor, q_offsets: tl.tensor, k_offsets: tl.tensor,
    k_boxes: tl.tensor_descriptor, v_boxes: tl.tensor_descriptor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, extra_k_strides: tl.tuple, extra_v_strides: tl.tuple,
    padding_strides: tl.tuple,
    out_strides: tl.tuple, lse_strides: tl.tuple, grad_out_strides: tl.tuple, grad_lse_strides: tl.tuple,
    grad_q_strides: tl.tuple, summary_strides: tl.tuple,
    axes: tl.tuple, heads: tl.tensor, splits: tl.tensor, sequences: tl.tensor, extras: tl.tensor, scale: tl.tensor,
    V: tl.constexpr,
) -> None:  # fmt: skip
    follow_previous_kernel(V)
    block = find_block(axes, heads, splits, sequences, q_offsets, k_offsets, V)
    batch, head, kv_head, box, part = block.batch, block.head, block.head // V.group, block.box, block.part
    queries = hold(view(q, q_strides, batch, head, block.rows), block, V.qk, V)
    grads = hold(view(grad_out, grad_out_strides, batch, head, block.rows), block, V.v, V)

    BEYOND: tl.constexpr = float("inf") if V.biased else 0.0  # Rows past the grid must add nothing to the bias.
    row_lse = load_scalars(view(lse, lse_strides, batch, head, block.rows), box, BEYOND, V.rows, V)
    row_lse2 = tl.where(row_lse == NEG_INF, 0.0, row_lse * LOG2E)
    row_delta = tl.zeros((V.rows.size,), tl.float32)
    outputs = view(out, out_strides, batch, head, block.rows)
    for each in tl.static_range(V.v.parts):
        grad = grads.tile if each == 0 else load(grads.source, None, box, each, V.rows, V.v, V)
        row_delta += tl.sum(grad.to(tl.float32) * load(outputs, None, box, each, V.rows, V.v, V).to(tl.float32), 1)
    if grad_lse is not None:
        row_delta -= load_scalars(view(grad_lse, grad_lse_strides, batch, head, block.rows), box, 0.0, V.rows, V)
    record = tl.where(tl.arange(0, V.summary.tile)[None, :] == 0, row_lse2[:, None], row_delta[:, None])
    store(view(summary, summary_strides, batch, head, block.rows), box, part, record, V.summary, V)

    rows = queries, grads, row_lse2, row_delta
    keys, values = view(k, k_strides, batch, kv_head, block.columns), view(v, v_strides, batch, kv_head, block.columns)
    acc = tl.zeros((V.rows.size, V.qk.tile), tl.float32)
    if bins is not None:
        bins = own_bins(bins, block, heads, V)
    acc = gather(
        acc, rows, keys, values, k_boxes, v_boxes, bins, table, padding, padding_strides,
        block.spans, block, scale, V.columns, V,
    )  # fmt: skip
    if extra_k is not None:
        flat, spans = whole_line(extras, V)
        extra_keys = view(extra_k, extra_k_strides, batch, kv_head, flat)
        extra_values = view(extra_v, extra_v_strides, batch, kv_head, flat)
        acc = gather(
            acc, rows, extra_keys, extra_values, None, None, None, None, None, None, spans, block, scale, V.extras, V
        )
    store(view(grad_q, grad_q_strides, batch, head, block.rows), box, part, acc * scale, V.qk, V)


@triton.jit
def gather(
    acc: tl.tensor,
    rows: tl.tuple,
    keys: View,
    values: View,
    k_boxes: tl.tensor_descriptor,
    v_boxes: tl.tensor_descriptor,
    bins: tl.tensor,
    table: tl.tensor,
    padding: tl.tensor,
    padding_strides: tl.tuple,
    spans: tl.tuple,
    block: Block,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    queries, grads, lse2, delta = rows
    part = block.part
    for step in range(sweep_length(spans, SHAPE)):
        box = without_padding(sweep_box(spans, step, SHAPE), padding, padding_strides, block, block.columns, SHAPE, V)
        scores, k_tile = visible_products(queries, keys, k_boxes, spans, box, part, SHAPE, V)
        grad_weights, _ = products(grads, values, v_boxes, box, part, tl.zeros_like(scores), SHAPE, V.v, V)
        weights = tl.exp2(scaled(scores, scale, table, block.head, block, box, V) - lse2[:, None])
        grad_scores = weights * (grad_weights - delta[:, None])
        acc = dot(grad_scores, k_tile, acc, V)
        if bins is not None:
            add_gradient(bins, grad_scores, block, box, k_tile.dtype, V)
    return acc


@triton.jit
def scaled(
    scores: tl.tensor, scale: tl.tensor, table: tl.tensor, head: tl.tensor, block: Block, box: Box, V: tl.constexpr
) -> tl.tensor:
    """In base 2, with their bias."""
    if V.biased:
        return logits(scores, tl.abs(scale) * LOG2E, table, head, block.box, box, V)
    else:
        return scores * (tl.abs(scale) * LOG2E)


@triton.jit
def natten_key_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, padding: tl.tensor, grad_out: tl.tensor, summary: tl.tensor,
    grad_k: tl.tensor, grad_v: tl.tensor,
    table: tl.tensor, q_offsets: tl.tensor, k_offsets: tl.tensor,
    q_boxes: tl.tensor_descriptor, grad_out_boxes: tl.tensor_descriptor, summary_boxes: tl.tensor_descriptor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, padding_strides: tl.tuple,
    grad_out_strides: tl.tuple, summary_strides: tl.tuple,
    grad_k_strides: tl.tuple, grad_v_strides: tl.tuple,
    axes: tl.tuple, heads: tl.tensor, splits: tl.tensor, sequences: tl.tensor, extras: tl.tensor, scale: tl.tensor,
    V: tl.constexpr,
) -> None:  # fmt: skip
    """With splits, each writes its sums to a batch row of its own, `batch * splits + split`."""
    follow_previous_kernel(V)
    block = find_block(axes, heads, splits, sequences, k_offsets, q_offsets, V)
    batch, kv_head, part, spans = block.batch, block.head, block.part, block.spans
    keys = hold(view(k, k_strides, batch, kv_head, block.rows), block, V.qk, V)
    values = hold(view(v, v_strides, batch, kv_head, block.rows), block, V.v, V)

    k_acc, v_acc = tl.zeros((V.rows.size, V.qk.tile), tl.float32), tl.zeros((V.rows.size, V.v.tile), tl.float32)
    stride = splits if V.split else 1
    # The host makes no more splits than there are steps.
    for turn in range(tl.maximum(tl.cdiv(sweep_length(spans, V.columns) * V.group - block.split, stride), 1)):
        box_step, member = divide(block.split + turn * stride, V.group)
        box, head = sweep_box(spans, box_step, V.columns), kv_head * V.group + member
        queries = view(q, q_strides, batch, head, block.columns)
        grads = view(grad_out, grad_out_strides, batch, head, block.columns)
        records = view(summary, summary_strides, batch, head, block.columns)
        even, odd = load(records, summary_boxes, box, 0, V.columns, V.summary, V).reshape(V.columns.size, 2, 2).split()
        lse2, delta = even.split()[0], odd.split()[0]

        scores, q_tile = visible_products(keys, queries, q_boxes, spans, box, part, V.columns, V)
        weights = tl.exp2(scaled(scores, scale, table, head, block, box, V) - lse2[None, :])
        zeros = tl.zeros_like(scores)
        grad_weights, grad_tile = products(values, grads, grad_out_boxes, box, part, zeros, V.columns, V.v, V)
        v_acc = dot(weights, grad_tile, v_acc, V)
        k_acc = dot(weights * (grad_weights - delta[None, :]), q_tile, k_acc, V)

    if padding is not None:  # Whatever a padded key holds has reached only its own row.
        kept = without_padding(block.box, padding, padding_strides, block, block.rows, V.rows, V).kept[:, None]
        k_acc, v_acc = tl.where(kept, k_acc, 0.0), tl.where(kept, v_acc, 0.0)
    slot = batch * stride + block.split
    store(view(grad_k, grad_k_strides, slot, kv_head, block.rows), block.box, part, k_acc * scale, V.qk, V)
    store(view(grad_v, grad_v_strides, slot, kv_head, block.rows), block.box, part, v_acc, V.v, V)
