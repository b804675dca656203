"""The entry points: the forward kernel, and the backward one with the two that go before and after it."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.ptx import follow_previous_kernel
from ..._common.hopper import backward, forward
from ..._common.hopper.rings import Queue
from . import keys, queries


@gluon.jit
def natten_hopper_forward(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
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
    forward.forward(GEOMETRY, job, forward.Maps(q=q_desc, k=k_desc, v=v_desc), queue, V)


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
    tl.static_assert(V.qk.size == V.qk.tile and V.v.size == V.qk.tile, "the output and the sums share their offsets")
    follow_previous_kernel(V)
    row = tl.program_id(0).to(tl.int64) * V.pass_rows + tl.arange(0, V.pass_rows)
    offset = row[:, None] * V.qk.tile + tl.arange(0, V.qk.tile)
    live = row < rows
    out_tile = tl.load(out + offset, live[:, None]).to(tl.float32)
    grad_out_tile = tl.load(grad_out + offset, live[:, None]).to(tl.float32)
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
    tl.store(sums + offset, 0.0, live[:, None])
    tl.store(counter, 0, tl.program_id(0) == 0)


@triton.jit
def natten_end_backward(sums: tl.tensor, grad_q: tl.tensor, rows: tl.tensor, scale: tl.tensor, V: tl.constexpr) -> None:
    """Scale and round the fp32 sums to the queries' gradients, and undo the backward kernel's shuffle of their dims."""
    tl.static_assert(V.qk.size == V.qk.tile, "a tile must be the whole head dim, since its dims are not masked")
    follow_previous_kernel(V)
    row = tl.program_id(0).to(tl.int64) * V.pass_rows + tl.arange(0, V.pass_rows)[:, None]
    offset = row * V.qk.tile + tl.arange(0, V.qk.tile)
    total = tl.load(sums + offset, row < rows)
    tl.store(grad_q + offset, (backward.shuffle_dims(total) * scale).to(grad_q.dtype.element_ty), row < rows)
