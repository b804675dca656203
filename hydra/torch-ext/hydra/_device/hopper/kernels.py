"""The entry points: the forward kernel, the two kinds of backward kernel, and those that go before and after them."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.ptx import follow_previous_kernel
from ..._common.hopper import backward, forward, sweeps
from ..._common.hopper.rings import Queue
from ..memory import ResultShape, View, address, aligned, inside, load_rows, result_index, row_pointers
from ..query_gradients import summarise
from ..scores import gradient_scale, product_gradients
from . import keys, queries


@gluon.jit
def hydra_hopper_forward(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    job: queries.Job,
    queue: Queue,
    V: gl.constexpr,
) -> None:
    gl.static_assert(V.page_size == 0, "a tensor map cannot follow pages")
    GEOMETRY: gl.constexpr = forward.Geometry(
        work_at=queries.work_at,
        first_tile=queries.first_tile,
        next_tile=queries.next_tile,
        q_coords=queries.query_coords,
        k_coords=queries.key_coords,
        v_coords=queries.value_coords,
        bounds_of=queries.rows_of,
        visible_scores=queries.visible_scores,
        kept_weights=queries.kept_weights,
        finish=queries.finish,
        store=queries.store,
    )
    maps = forward.Maps(q=q_desc, k=k_desc, v=v_desc, extra_k=None, extra_v=None)
    forward.forward(GEOMETRY, job, maps, queue, V)


@gluon.jit
def hydra_hopper_backward(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    grad_out_desc: tl.tensor_descriptor,
    sums_desc: tl.tensor_descriptor,
    job: keys.Job,
    queue: Queue,
    V: gl.constexpr,
) -> None:
    gl.static_assert(V.page_size == 0, "a tensor map cannot follow pages")
    gl.static_assert(not V.has_softcap, "the pipeline does not apply a soft cap's derivative")
    gl.static_assert(job.attn_mask is None and job.slopes is None and job.dropout is None, "only the sweeps take these")
    gl.static_assert(V.group % V.members == 0, "teams must divide a group evenly")
    GEOMETRY: gl.constexpr = backward.Geometry(
        work_at=keys.work_at,
        first_tile=keys.first_tile,
        next_tile=keys.next_tile,
        k_coords=keys.key_coords,
        v_coords=keys.key_coords,
        q_coords=keys.query_coords,
        grad_out_coords=keys.query_coords,
        sums_coords=keys.sums_coords,
        summaries=keys.summaries,
        bounds_of=keys.bounds_of,
        scores_of=keys.capped_products,
        is_cut=keys.is_cut,
        masked=keys.masked,
        own_queries=keys.own_queries,
        store=keys.store,
    )
    maps = backward.Maps(q=q_desc, k=k_desc, v=v_desc, grad_out=grad_out_desc, sums=sums_desc)
    backward.backward(GEOMETRY, job, maps, queue, V)


@gluon.jit
def hydra_hopper_sweep(
    held_qk_desc: tl.tensor_descriptor,
    held_v_desc: tl.tensor_descriptor,
    qk_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    job: keys.Job,
    queue: Queue,
    V: gl.constexpr,
) -> None:
    gl.static_assert(V.page_size == 0, "a tensor map cannot follow pages")
    gl.static_assert(V.group % V.members == 0, "teams must divide a group evenly")
    OF_KEYS: gl.constexpr = sweeps.Geometry(
        work_at=keys.work_at,
        first_tile=keys.first_tile,
        next_tile=keys.next_tile,
        held_qk_coords=keys.key_coords,
        held_v_coords=keys.key_coords,
        qk_coords=keys.query_coords,
        v_coords=keys.query_coords,
        summaries=keys.summaries,
        rows_of=keys.rows_of,
        capped=keys.capped_products,
        scores_of=keys.scores_of,
        kept=None if job.dropout is None else keys.kept,
        product_gradients=product_gradients,
        gradient_scale=gradient_scale,
        write=keys.write,
    )
    OF_QUERIES: gl.constexpr = sweeps.Geometry(
        work_at=queries.work_at,
        first_tile=queries.first_tile,
        next_tile=queries.next_tile,
        held_qk_coords=queries.held_coords,
        held_v_coords=queries.held_coords,
        qk_coords=queries.key_coords,
        v_coords=queries.key_coords,
        summaries=queries.summaries,
        rows_of=queries.rows_of,
        capped=keys.capped_products,
        scores_of=queries.scores_of,
        kept=None if job.dropout is None else queries.kept,
        product_gradients=product_gradients,
        gradient_scale=gradient_scale,
        write=queries.write,
    )
    maps = sweeps.Maps(held_qk=held_qk_desc, held_v=held_v_desc, qk=qk_desc, v=v_desc, extra_qk=None, extra_v=None)
    sweeps.sweep(OF_KEYS if V.holds_keys else OF_QUERIES, job, maps, queue, V)


@triton.jit
def hydra_begin_backward(
    out: tl.tensor,
    stats: tl.tensor,
    grad_out: View,
    grad_lse: tl.tensor,
    pairs: tl.tensor,
    sums: tl.tensor,
    shape: ResultShape,
    rows: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Write each row's pair, and clear its sums if they are given."""
    follow_previous_kernel(V)
    index = tl.program_id(0).to(tl.int64) * V.pass_rows + tl.arange(0, V.pass_rows)
    outer = index // shape.tokens // shape.heads
    head = index // shape.tokens % shape.heads
    token = index % shape.tokens
    live = index < rows
    grads = aligned(grad_out, True)
    grad_out_tile = load_rows(grads, address(grads, outer, head, token), live, V.v)
    out_tile = tl.load(row_pointers(out, result_index(outer, head, token, shape, V), V.v), inside(live, V.v), 0)
    summarise(out_tile, grad_out_tile, stats, grad_lse, pairs, index, live)
    if sums is not None:
        tl.store(sums + index[:, None] * V.qk.tile + tl.arange(0, V.qk.tile), 0.0, live[:, None])


@triton.jit
def hydra_end_backward(sums: tl.tensor, grad_q: tl.tensor, rows: tl.tensor, scale: tl.tensor, V: tl.constexpr) -> None:
    """Scale the queries' sums, and round them to their gradient."""
    follow_previous_kernel(V)
    index = tl.program_id(0).to(tl.int64) * V.pass_rows + tl.arange(0, V.pass_rows)
    dim = tl.arange(0, V.qk.tile)
    tile = tl.load(sums + index[:, None] * V.qk.tile + dim, (index < rows)[:, None])
    tl.store(
        grad_q + index[:, None] * V.qk.size + dim,
        (backward.shuffle_dims(tile) * scale).to(grad_q.dtype.element_ty),
        inside(index < rows, V.qk),
    )
