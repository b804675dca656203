"""The entry points: the forward kernel, the two kinds of backward kernel, and those that go before and after them."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.ptx import follow_previous_kernel
from ..._common.hopper import backward, forward, sweeps
from ..._common.hopper.rings import Queue
from . import boxes, keys, queries


@gluon.jit
def natten_hopper_forward(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    extra_k_desc: tl.tensor_descriptor,
    extra_v_desc: tl.tensor_descriptor,
    job: queries.Job,
    queue: Queue,
    V: gl.constexpr,
) -> None:
    gl.static_assert(not V.transposed, "a work item owns queries")
    GEOMETRY: gl.constexpr = forward.Geometry(
        work_at=queries.work_at,
        first_tile=queries.first_tile,
        next_tile=queries.next_tile,
        q_coords=queries.q_coords,
        k_coords=queries.k_coords,
        v_coords=queries.v_coords,
        bounds_of=queries.bounds_of,
        visible_scores=queries.visible_scores,
        kept_weights=forward.all_weights,
        finish=queries.finish,
        store=queries.store,
    )
    maps = forward.Maps(q=q_desc, k=k_desc, v=v_desc, extra_k=extra_k_desc, extra_v=extra_v_desc)
    forward.forward(GEOMETRY, job, maps, queue, V)


@gluon.jit
def natten_hopper_backward(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    grad_out_desc: tl.tensor_descriptor,
    sums_desc: tl.tensor_descriptor,
    job: keys.Job,
    queue: Queue,
    V: gl.constexpr,
) -> None:
    gl.static_assert(V.transposed, "a work item owns keys")
    GEOMETRY: gl.constexpr = backward.Geometry(
        work_at=keys.work_at,
        first_tile=keys.first_tile,
        next_tile=keys.next_tile,
        k_coords=keys.k_coords,
        v_coords=keys.v_coords,
        q_coords=keys.q_coords,
        grad_out_coords=keys.grad_out_coords,
        sums_coords=keys.sums_coords,
        summaries=keys.summaries,
        bounds_of=keys.bounds_of,
        scores_of=without_cap,
        is_cut=keys.is_cut,
        masked=keys.masked,
        own_queries=keys.own_queries,
        store=keys.store,
    )
    maps = backward.Maps(q=q_desc, k=k_desc, v=v_desc, grad_out=grad_out_desc, sums=sums_desc)
    backward.backward(GEOMETRY, job, maps, queue, V)


@gluon.jit
def without_cap(products: gl.tensor, job: gl.tuple, V: gl.constexpr) -> gl.tensor:
    return products


@gluon.jit
def same_gradients(grad_scores: gl.tensor, products: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return grad_scores


@gluon.jit
def score_scale(job: gl.tuple) -> gl.tensor:
    return job.score_scale


@gluon.jit
def natten_hopper_query_sweep(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    grad_out_desc: tl.tensor_descriptor,
    extra_k_desc: tl.tensor_descriptor,
    extra_v_desc: tl.tensor_descriptor,
    job: queries.Job,
    queue: Queue,
    V: gl.constexpr,
) -> None:
    gl.static_assert(not V.transposed and not V.holds_keys, "a work item owns queries")
    GEOMETRY: gl.constexpr = sweeps.Geometry(
        work_at=queries.work_at,
        first_tile=queries.first_tile,
        next_tile=queries.next_tile,
        held_qk_coords=queries.held_q_coords,
        held_v_coords=queries.held_grad_out_coords,
        qk_coords=queries.k_coords,
        v_coords=queries.v_coords,
        summaries=queries.summaries,
        rows_of=queries.bounds_of,
        capped=without_cap,
        scores_of=queries.visible_scores,
        kept=None,
        product_gradients=same_gradients,
        gradient_scale=score_scale,
        write=boxes.store_rows,
    )
    maps = sweeps.Maps(
        held_qk=q_desc, held_v=grad_out_desc, qk=k_desc, v=v_desc, extra_qk=extra_k_desc, extra_v=extra_v_desc
    )
    sweeps.sweep(GEOMETRY, job, maps, queue, V)


@gluon.jit
def natten_hopper_key_sweep(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    grad_out_desc: tl.tensor_descriptor,
    job: keys.Job,
    queue: Queue,
    V: gl.constexpr,
) -> None:
    gl.static_assert(V.transposed and V.holds_keys and V.block_n == 64, "a work item owns keys, and streams 64 queries")
    GEOMETRY: gl.constexpr = sweeps.Geometry(
        work_at=keys.work_at,
        first_tile=keys.first_tile,
        next_tile=keys.next_tile,
        held_qk_coords=keys.k_coords,
        held_v_coords=keys.v_coords,
        qk_coords=keys.q_coords,
        v_coords=keys.grad_out_coords,
        summaries=keys.summaries,
        rows_of=keys.bounds_of,
        capped=without_cap,
        scores_of=keys.visible_scores,
        kept=None,
        product_gradients=same_gradients,
        gradient_scale=score_scale,
        write=boxes.store_rows,
    )
    maps = sweeps.Maps(held_qk=k_desc, held_v=v_desc, qk=q_desc, v=grad_out_desc, extra_qk=None, extra_v=None)
    sweeps.sweep(GEOMETRY, job, maps, queue, V)


@triton.jit
def tile_of(row: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Return the offsets of these rows' dims in a contiguous `[rows, SIZE]`, and whether they exist."""
    dim = tl.arange(0, TILE)[None, :]
    return row[:, None] * SIZE + dim, (row < rows)[:, None] & (dim < SIZE)


@triton.jit
def natten_begin_backward(
    out: tl.tensor,
    stats: tl.tensor,
    grad_out: tl.tensor,
    grad_lse: tl.tensor,
    summaries: tl.tensor,
    sums: tl.tensor,
    counter: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Write each query's summary, and clear the counter and any sums. All tensors are contiguous."""
    follow_previous_kernel(V)
    row = tl.program_id(0).to(tl.int64) * V.pass_rows + tl.arange(0, V.pass_rows)
    live = row < rows
    offset, inside = tile_of(row, rows, V.v.size, V.v.tile)
    out_tile = tl.load(out + offset, inside, 0.0).to(tl.float32)
    grad_out_tile = tl.load(grad_out + offset, inside, 0.0).to(tl.float32)
    products = out_tile * grad_out_tile
    base = tl.load(stats + 2 * row, live)
    shift = tl.load(stats + 2 * row + 1, live)
    delta = tl.sum(products, 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + row, live)
    # Rows count through `[batch, tokens, heads]`, and summaries through `[batch, heads, tokens]`.
    batch_head = row // heads // tokens * heads + row % heads
    summary = summaries + 3 * (batch_head * tokens + row // heads % tokens)
    tl.store(summary, base, live)
    tl.store(summary + 1, shift, live)
    tl.store(summary + 2, delta, live)
    if sums is not None:
        sums_offset, has_sum = tile_of(row, rows, V.sums_dim, V.qk.tile)
        tl.store(sums + sums_offset, 0.0, has_sum)
    tl.store(counter, 0, tl.program_id(0) == 0)


@triton.jit
def natten_end_backward(sums: tl.tensor, grad_q: tl.tensor, rows: tl.tensor, scale: tl.tensor, V: tl.constexpr) -> None:
    """Scale and round the fp32 sums to the queries' gradients, and undo the backward kernel's shuffle of their dims."""
    follow_previous_kernel(V)
    row = tl.program_id(0).to(tl.int64) * V.pass_rows + tl.arange(0, V.pass_rows)
    sums_offset, has_sum = tile_of(row, rows, V.sums_dim, V.qk.tile)
    total = backward.shuffle_dims(tl.load(sums + sums_offset, has_sum))
    offset, inside = tile_of(row, rows, V.qk.size, V.qk.tile)
    tl.store(grad_q + offset, (total * scale).to(grad_q.dtype.element_ty), inside)
