"""The entry points: the forward kernel, and the backward one with the two that go before and after it."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..._common.device.ptx import follow_previous_kernel
from ..._common.hopper import backward, forward
from ..._common.hopper.rings import (
    CONSUMER_REGISTERS,
    CONSUMER_WARPS,
    CONSUMERS,
    PRODUCER_REGISTERS,
    PRODUCER_WARPS,
    Queue,
    close,
    ring_of,
    ticket_ring,
    tiles_for,
)
from . import keys, queries
from .producer import Source, produce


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
    gl.static_assert(not V.transposed and V.qk.parts == 1, "a work item owns queries, with all their dims in one tile")
    GEOMETRY: gl.constexpr = forward.Geometry(
        work_at=queries.work_at,
        first_tile=queries.first_tile,
        next_tile=queries.next_tile,
        q_coords=None,  # Only the common producer needs these three.
        k_coords=None,
        v_coords=None,
        bounds_of=queries.bounds_of,
        visible_scores=queries.visible_scores,
        kept_weights=forward.all_weights,
        finish=queries.finish,
        store=queries.store,
    )
    key_source = Source(k_desc, job.k, extra_k_desc, job.extra_k)
    value_source = Source(v_desc, job.v, extra_v_desc, job.extra_v)
    rings = forward.Rings(
        tickets=ticket_ring(),
        q=ring_of(tiles_for(q_desc, CONSUMERS), WRITERS=1, READERS=1),
        k=ring_of(tiles_for(k_desc, V.stages), WRITERS=1, READERS=CONSUMERS),
        v=ring_of(tiles_for(v_desc, V.stages), WRITERS=1, READERS=CONSUMERS),
    )
    fence_async_shared()
    follow_previous_kernel(V)
    gl.warp_specialize(
        [
            (forward.consume, (GEOMETRY, job, rings, 0, V)),
            (forward.consume, (GEOMETRY, job, rings, 1, V)),
            (produce, (job, q_desc, key_source, value_source, queue, rings, V)),
        ],
        [CONSUMER_WARPS, PRODUCER_WARPS],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
    close(rings)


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
        scores_of=keys.scores_of,
        is_cut=keys.is_cut,
        masked=keys.masked,
        own_queries=keys.own_queries,
        store=keys.store,
    )
    maps = backward.Maps(q=q_desc, k=k_desc, v=v_desc, grad_out=grad_out_desc, sums=sums_desc)
    backward.backward(GEOMETRY, job, maps, queue, V)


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
    """Write each query's summary, and clear the sums and the counter. All tensors are contiguous."""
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
