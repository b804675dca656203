"""The backward kernels. A token's gradient is summed by the one block that owns it, so it repeats bit for bit.

With weights `p`, which follow from the `stats`, a score's gradient is `p * (grad_out . value - delta)`, where a query's
`delta` is `grad_out . out - grad_lse`. The kernel for the queries runs first, and leaves the other a summary of each.

Hardly any query has a `base`, so an optimistic block first does without them, and starts again carefully if it must.
"""

import triton
import triton.language as tl

from .._common.device.numerics import NAN, NEG_INF
from .._common.device.ptx import follow_previous_kernel
from .bias import Bias, add_gradient, own_bins, spoil_gradient
from .geometry import Block, Grid, Lattice, divide, find_block, sweep_box, sweep_length, whole_line
from .memory import Strided, View, fill_blank, load, load_scalars, view, without_padding
from .pieces import add_weighted, cleared, scaled, store_pieces, zero_pieces
from .products import Rows, hold, log2_scale_of, products, visible_scores
from .summaries import Summary, any_base, first_record, load_summary, report_bases, store_summary


@triton.jit
def weights_of(
    scores: tl.tensor, summary: Summary, log2_scale: tl.tensor, CAREFUL: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Return the softmax's final weights. Only a careful try subtracts the bases."""
    KEYS: tl.constexpr = 0 if V.transposed else 1  # The keys run along this dim of the scores.
    if CAREFUL:
        scores -= summary.base.expand_dims(KEYS)
    return tl.exp2(scores * log2_scale + summary.shift.expand_dims(KEYS))


@triton.jit
def first_column_has_nan(sums: tl.tensor) -> tl.tensor:
    """Return whether a weight was NaN. That spoils a whole row of `sums`, so one column is enough to look at.

    The other columns become -0.0, because the compiler leaves out sums with that.
    """
    total = tl.sum(tl.where(tl.arange(0, sums.shape[1])[None, :] == 0, sums, -0.0))
    return total != total


@triton.jit
def natten_query_gradients(
    q: Strided,
    k: Strided,
    v: Strided,
    extra_k: Strided,
    extra_v: Strided,
    padding: Strided,
    extra_padding: Strided,
    out: Strided,
    stats: Strided,
    grad_out: Strided,
    grad_lse: Strided,
    grad_q: Strided,
    summary: Strided,
    bins: tl.tensor,
    table: tl.tensor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    grid: Grid,
    extras: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Write the gradients and the summaries of one box of queries, and add to the bias's gradient in `bins`."""
    tl.static_assert(not V.transposed and not V.split, "a block owns queries, and sweeps over all their keys")
    tl.static_assert(V.parts == V.qk.parts, "each part of the queries' head dim needs a block")
    tl.static_assert(bins is None or not V.optimistic, "a second try would add to the bias's gradient twice")
    follow_previous_kernel(V)
    block = find_block(grid, V)
    batch = block.batch
    head = block.head
    kv_head = block.head // V.group
    box = block.box
    part = block.part
    if V.partial:
        fill_blank(view(grad_q, batch, head, block.rows), block, V.qk, V)
        if block.idle:
            if bins is not None:
                spoil_gradient(own_bins(bins, block, grid.heads, V), block.filler, V)
            return
    queries = hold(view(q, batch, head, block.rows), block, V.qk, V)
    grad_outs = hold(view(grad_out, batch, head, block.rows), block, V.v, V)

    base = load_scalars(view(stats, batch, head, block.rows), box, 0.0, V.rows, V)
    shifts = view(Strided(stats.pointer + 1, stats.strides), batch, head, block.rows)
    # Rows past the grid get weights of 0, since they must add nothing to the bias's gradient.
    shift = load_scalars(shifts, box, NEG_INF, V.rows, V)
    row_delta = tl.zeros((V.rows.size,), tl.float32)
    outputs = view(out, batch, head, block.rows)
    for each in tl.static_range(V.v.parts):
        grad = grad_outs.tile if each == 0 else load(grad_outs.source, None, box, each, V.rows, V.v, V)
        row_delta += tl.sum(grad.to(tl.float32) * load(outputs, None, box, each, V.rows, V.v, V).to(tl.float32), 1)
    if V.v.has_rest:
        rest = load(outputs, None, box, V.v.rest_part, V.rows, V.v.rest, V)
        row_delta += tl.sum(grad_outs.rest.to(tl.float32) * rest.to(tl.float32), 1)
    if grad_lse is not None:
        row_delta -= load_scalars(view(grad_lse, batch, head, block.rows), box, 0.0, V.rows, V)
    records = view(summary, batch, head, block.rows)
    store_summary(records, Summary(shift, row_delta, base), box, part, V)

    keys = view(k, batch, kv_head, block.columns)
    values = view(v, batch, kv_head, block.columns)
    if bins is not None:
        bins = own_bins(bins, block, grid.heads, V)
    acc = zero_pieces(V.qk, V)
    pending = True
    for CAREFUL in tl.static_range(0 if V.optimistic else 1, 2):
        if pending:
            if CAREFUL:
                report_bases(first_record(summary, batch, kv_head, V), records, base, box, V)
            # A base makes the first try NaN, as does a hidden score that is not finite.
            tried = Summary(shift if CAREFUL else tl.where(base == 0, shift, NAN), row_delta, base)
            acc = zero_pieces(V.qk, V)
            acc = add_query_gradients(
                acc=acc,
                queries=queries,
                grad_outs=grad_outs,
                summary=tried,
                keys=keys,
                values=values,
                k_desc=k_desc,
                v_desc=v_desc,
                bins=bins,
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
                acc = add_query_gradients(
                    acc=acc,
                    queries=queries,
                    grad_outs=grad_outs,
                    summary=tried,
                    keys=extra_keys,
                    values=extra_values,
                    k_desc=None,
                    v_desc=None,
                    bins=None,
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
                pending = first_column_has_nan(acc[0])
    store_pieces(view(grad_q, batch, head, block.rows), box, part, scaled(acc, scale), V.qk, V)


@triton.jit
def add_query_gradients(
    acc: tl.tuple,
    queries: Rows,
    grad_outs: Rows,
    summary: Summary,
    keys: View,
    values: View,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    bins: tl.tensor,
    table: tl.tensor,
    padding: Strided,
    lattice: Lattice,
    spans: tl.tuple,
    block: Block,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    CAREFUL: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Return `acc` plus the queries' gradients from the keys in `spans`, which are still to be scaled."""
    part = block.part
    # The second try is rare, and a pipeline for it would cost every block registers.
    for step in tl.range(sweep_length(spans, SHAPE), num_stages=1 if CAREFUL and V.optimistic else None):
        box = without_padding(sweep_box(spans, step, SHAPE), padding, block, lattice, SHAPE, V)
        bias = Bias(table, block.head, scale)
        scores, k_pieces = visible_scores(queries, keys, k_desc, bias, spans, box, part, SHAPE, CAREFUL, V)
        grad_weights, _ = products(grad_outs, values, v_desc, box, part, tl.zeros_like(scores), SHAPE, V.v, V)
        weights = weights_of(scores, summary, log2_scale_of(scale, V), CAREFUL, V)
        grad_scores = weights * (grad_weights - summary.delta[:, None])
        acc = add_weighted(grad_scores, k_pieces, acc, V)
        if bins is not None:
            add_gradient(bins, grad_scores, block, box, k_pieces[0].dtype, V)
    return acc


@triton.jit
def natten_key_gradients(
    q: Strided,
    k: Strided,
    v: Strided,
    padding: Strided,
    grad_out: Strided,
    summary: Strided,
    grad_k: Strided,
    grad_v: Strided,
    table: tl.tensor,
    q_desc: tl.tensor_descriptor,
    grad_out_desc: tl.tensor_descriptor,
    summary_desc: tl.tensor_descriptor,
    grid: Grid,
    scale: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Write the gradients of one box of keys and values, summed over the query heads that share them.

    If blocks split a sweep, each writes its sums to a batch row of its own, `batch * splits + split`.
    """
    tl.static_assert(V.transposed, "a block owns keys, and sweeps over the queries that see them")
    tl.static_assert(V.parts >= V.qk.parts and V.parts >= V.v.parts, "each part of both head dims needs a block")
    tl.static_assert(not V.columns.padded, "the columns are queries, and only keys can be padding")
    follow_previous_kernel(V)
    block = find_block(grid, V)
    batch = block.batch
    kv_head = block.head
    part = block.part
    spans = block.spans
    splits = grid.splits if V.split else 1
    result_batch = batch * splits + block.split
    if V.partial:
        fill_blank(view(grad_k, result_batch, kv_head, block.rows), block, V.qk, V)
        fill_blank(view(grad_v, result_batch, kv_head, block.rows), block, V.v, V)
        if block.idle:
            return
    needs_care = any_base(first_record(summary, batch, kv_head, V), grid.axes, V)
    # Most blocks make their first try while `needs_care` loads. The largest tiles have no registers left for what two
    # tries would share, so they wait for it, and make only one.
    ONE_TRY: tl.constexpr = V.optimistic and V.qk.width + V.v.width > 128 and V.columns.size == 64
    key_rows = view(k, batch, kv_head, block.rows)
    value_rows = view(v, batch, kv_head, block.rows)
    if not ONE_TRY:
        keys = hold(key_rows, block, V.qk, V)
        values = hold(value_rows, block, V.v, V)

    # A step takes one box of queries of one head. A step past the sweep's end meets no query.
    steps = tl.maximum(tl.cdiv(sweep_length(spans, V.columns) * V.group - block.split, splits), 1)

    k_acc = zero_pieces(V.qk, V)
    v_acc = zero_pieces(V.v, V)
    for CAREFUL in tl.static_range(0 if V.optimistic else 1, 2):
        if CAREFUL and V.optimistic:
            pending = needs_care
        else:
            pending = not needs_care if ONE_TRY else True
        if pending:
            if ONE_TRY:
                keys = hold(key_rows, block, V.qk, V)
                values = hold(value_rows, block, V.v, V)
            k_acc = zero_pieces(V.qk, V)
            v_acc = zero_pieces(V.v, V)
            for step in tl.range(steps, num_stages=1 if CAREFUL and V.optimistic else None):
                box_step, head_in_group = divide(block.split + step * splits, V.group)
                box = sweep_box(spans, box_step, V.columns)
                head = kv_head * V.group + head_in_group
                queries = view(q, batch, head, block.columns)
                grad_outs = view(grad_out, batch, head, block.columns)
                query_summary = load_summary(view(summary, batch, head, block.columns), summary_desc, box, V)

                bias = Bias(table, head, scale)
                scores, q_pieces = visible_scores(keys, queries, q_desc, bias, spans, box, part, V.columns, CAREFUL, V)
                weights = weights_of(scores, query_summary, log2_scale_of(scale, V), CAREFUL, V)
                zeros = tl.zeros_like(scores)
                grad_weights, grad_pieces = products(
                    values, grad_outs, grad_out_desc, box, part, zeros, V.columns, V.v, V
                )
                grad_scores = weights * (grad_weights - query_summary.delta[None, :])
                k_acc = add_weighted(grad_scores, q_pieces, k_acc, V)
                v_acc = add_weighted(weights, grad_pieces, v_acc, V)

    if padding is not None:  # Whatever a padded key holds has reached only its own row.
        kept = without_padding(block.box, padding, block, block.rows, V.rows, V).kept[:, None]
        k_acc = cleared(k_acc, kept)
        v_acc = cleared(v_acc, kept)
    store_pieces(view(grad_k, result_batch, kv_head, block.rows), block.box, part, scaled(k_acc, scale), V.qk, V)
    store_pieces(view(grad_v, result_batch, kv_head, block.rows), block.box, part, v_acc, V.v, V)
