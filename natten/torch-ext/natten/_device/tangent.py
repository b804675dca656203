"""The kernel for forward-mode derivatives: one sweep gives the tangents of a box of queries' outputs and lses.

With weights `p`, and `d` for a tangent, a score has `ds = scale * (dq . k + q . dk) + dbias`. Then the lse has
`dlse = sum(p * ds)`, and the output has `sum(p * dv + p * ds * v) - dlse * out`.

The kernel has an online softmax of its own. So it needs no stats, and huge scores need not have the same bits as in
whichever kernel wrote the output.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import NEG_INF, finite_or_zero, narrow
from .._common.device.ptx import follow_previous_kernel
from .bias import Bias, logits
from .geometry import Block, Grid, Lattice, find_block, sweep_box, sweep_length, whole_line
from .memory import Strided, fill_blank, store_scalars, view, without_padding
from .pieces import add_weighted, load_pieces, scaled, store_pieces, zero_pieces
from .products import Rows, hold, log2_scale_of, products, visible_scores


class Sums(NamedTuple):
    """Each row's sums so far, with weights that are not yet normalised."""

    acc: tl.tuple  # The sum of `p * dv + p * ds * v`, for each piece of the values' head dim.
    row_max: tl.tensor  # The score that has a weight of 1.
    row_sum: tl.tensor  # The sum of `p`.
    tangent_sum: tl.tensor  # The sum of the exact `p * ds`, for the lse.
    applied_sum: tl.tensor  # The sum of `p * ds` as it was applied to the values, for the output.


@triton.jit
def natten_tangent(
    q: Strided,
    k: Strided,
    v: Strided,
    extra_k: Strided,
    extra_v: Strided,
    padding: Strided,
    extra_padding: Strided,
    out: Strided,
    tangent_q: Strided,
    tangent_k: Strided,
    tangent_v: Strided,
    tangent_extra_k: Strided,
    tangent_extra_v: Strided,
    tangent_out: Strided,
    tangent_lse: Strided,
    table: tl.tensor,
    tangent_table: tl.tensor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    grid: Grid,
    extras: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Write the tangents of one box of queries' outputs and lses. An input's tangent that is None counts as zeros."""
    tl.static_assert(not V.transposed and not V.split, "a block owns queries, and sweeps over all their keys")
    tl.static_assert(V.parts == V.v.parts, "each part of the values' head dim needs a block")
    tl.static_assert(k_desc is None and v_desc is None, "keys and values are read by address, like their tangents")
    follow_previous_kernel(V)
    block = find_block(grid, V)
    batch = block.batch
    head = block.head
    if V.partial:
        fill_blank(view(tangent_out, batch, head, block.rows), block, V.v, V)
        filler = tl.zeros((V.rows.size,), tl.float32) + block.filler
        store_scalars(view(tangent_lse, batch, head, block.rows), block.blank, block.part, filler, V)
        if block.idle:
            return
    queries = hold(view(q, batch, head, block.rows), block, V.qk, V)
    if tangent_q is not None:
        tangent_queries = hold(view(tangent_q, batch, head, block.rows), block, V.qk, V)
    else:
        tangent_queries: tl.constexpr = None  # type: ignore[no-redef]

    zeros = tl.zeros((V.rows.size,), tl.float32)
    sums = Sums(
        acc=zero_pieces(V.v, V),
        row_max=zeros + NEG_INF,
        row_sum=zeros,
        tangent_sum=zeros,
        applied_sum=zeros,
    )
    sums = add_tangents(
        sums=sums,
        queries=queries,
        tangent_queries=tangent_queries,
        k=k,
        v=v,
        tangent_k=tangent_k,
        tangent_v=tangent_v,
        table=table,
        tangent_table=tangent_table,
        padding=padding,
        lattice=block.columns,
        spans=block.spans,
        block=block,
        scale=scale,
        SHAPE=V.columns,
        V=V,
    )
    if extra_k is not None:
        line, spans = whole_line(extras, V)
        sums = add_tangents(
            sums=sums,
            queries=queries,
            tangent_queries=tangent_queries,
            k=extra_k,
            v=extra_v,
            tangent_k=tangent_extra_k,
            tangent_v=tangent_extra_v,
            table=None,
            tangent_table=None,
            padding=extra_padding,
            lattice=line,
            spans=spans,
            block=block,
            scale=scale,
            SHAPE=V.extras,
            V=V,
        )

    # A query without keys gets zeros.
    inverse = 1 / tl.where(sums.row_sum == 0, 1.0, sums.row_sum)
    outputs = load_pieces(view(out, batch, head, block.rows), None, block.box, block.part, V.rows, V.v, V)
    result = ()
    for PIECE in tl.static_range(len(outputs)):
        result += ((sums.acc[PIECE] - sums.applied_sum[:, None] * outputs[PIECE].to(tl.float32)) * inverse[:, None],)
    store_pieces(view(tangent_out, batch, head, block.rows), block.box, block.part, result, V.v, V)
    store_scalars(view(tangent_lse, batch, head, block.rows), block.box, block.part, sums.tangent_sum * inverse, V)


@triton.jit
def add_tangents(
    sums: Sums,
    queries: Rows,
    tangent_queries: Rows,
    k: Strided,
    v: Strided,
    tangent_k: Strided,
    tangent_v: Strided,
    table: tl.tensor,
    tangent_table: tl.tensor,
    padding: Strided,
    lattice: Lattice,
    spans: tl.tuple,
    block: Block,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    V: tl.constexpr,
) -> Sums:
    """Return the sums after a sweep over the keys in `spans`."""
    acc, row_max, row_sum, tangent_sum, applied_sum = sums
    batch = block.batch
    kv_head = block.head // V.group
    keys = view(k, batch, kv_head, lattice)
    values = view(v, batch, kv_head, lattice)
    if tangent_k is not None:
        tangent_keys = view(tangent_k, batch, kv_head, lattice)
    if tangent_v is not None:
        tangent_values = view(tangent_v, batch, kv_head, lattice)
    log2_scale = log2_scale_of(scale, V)
    for step in range(sweep_length(spans, SHAPE)):
        box = without_padding(sweep_box(spans, step, SHAPE), padding, block, lattice, SHAPE, V)
        bias = Bias(table, block.head, scale)
        scores, _ = visible_scores(queries, keys, None, bias, spans, box, 0, SHAPE, True, V)
        tangent_scores = tl.zeros_like(scores)
        if tangent_queries is not None:
            tangent_scores, _ = products(tangent_queries, keys, None, box, 0, tangent_scores, SHAPE, V.qk, V)
        if tangent_k is not None:
            tangent_scores, _ = products(queries, tangent_keys, None, box, 0, tangent_scores, SHAPE, V.qk, V)
        if V.negative_scale:
            tangent_scores = -tangent_scores
        tangent_scores = logits(tangent_scores, Bias(tangent_table, block.head, scale), queries.box, box, V)
        tangent_scores = tl.where(scores == NEG_INF, 0.0, tangent_scores)  # A weight of 0 would not hide a NaN.

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        base = finite_or_zero(new_max)
        rescale = tl.exp2((row_max - base) * log2_scale)
        row_max = new_max
        # Subtracting before scaling makes the largest weight exactly 1, however large the scores are.
        weights = tl.exp2((scores - base[:, None]) * log2_scale)
        terms = weights * tangent_scores
        # In a sharp row, `p * ds * v` and `dlse * out` nearly cancel. So both must have the same rounding of `p * ds`.
        applied = narrow(terms, queries.tile.dtype)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        tangent_sum = tangent_sum * rescale + tl.sum(terms, 1)
        applied_sum = applied_sum * rescale + tl.sum(applied.to(tl.float32), 1)
        acc = scaled(acc, rescale[:, None])
        acc = add_weighted(applied, load_pieces(values, None, box, block.part, SHAPE, V.v, V), acc, V)
        if tangent_v is not None:
            acc = add_weighted(weights, load_pieces(tangent_values, None, box, block.part, SHAPE, V.v, V), acc, V)
    return Sums(acc=acc, row_max=row_max, row_sum=row_sum, tangent_sum=tangent_sum, applied_sum=applied_sum)
