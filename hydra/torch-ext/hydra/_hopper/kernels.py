"""The entry points: the forward kernel, and the backward one with the two that go before and after it."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .._device.geometry import Mask
from .._device.memory import address, follow_previous_kernel, inside, load_rows, result_rows, view
from .._device.query_gradients import summarise
from .._device.sequences import Batch, Lost
from .._device.softmax import Results
from .._device.specialisation import specialised_on
from . import keys, queries
from .backward import backward, shuffle_dims
from .forward import forward
from .rings import Queue


@specialised_on("q", "k", "v", "out", jit=gluon.jit)
def hydra_hopper_forward(
    q: tl.tensor_descriptor, k: tl.tensor_descriptor, v: tl.tensor_descriptor,
    out: gl.tensor, lse: gl.tensor, stats: gl.tensor, counter: gl.tensor, lengths: gl.tensor, sinks: gl.tensor,
    cache_rows: gl.tensor, leftpad: gl.tensor, q_starts: gl.tensor, k_starts: gl.tensor, lost: gl.tensor,
    behind: tl.int32, ahead: tl.int32, pinned: tl.int32, pinned_ahead: tl.int32, gain: tl.float32, unit: tl.float32,
    size: tl.int32, heads: tl.int32, tokens: tl.int32, capacity: tl.int32, lengths_stride: tl.int64,
    items: tl.int32, section: tl.int32, appended: tl.int32, cache_size: tl.int32, sinks_stride: tl.int64,
    lost_b: tl.int64, lost_t: tl.int64,
    V: gl.constexpr,
) -> None:  # fmt: skip
    batch = Batch(
        lengths, None, cache_rows, leftpad, q_starts, k_starts, lengths_stride, 0,
        size, tokens, capacity, cache_size, cache_size, appended,
    )  # fmt: skip
    results = Results(out, lse, stats, sinks, sinks_stride, (heads, tokens), unit)
    mask = Mask(behind, ahead, pinned, pinned_ahead)
    job = queries.Job(batch, mask, results, Lost(lost, lost_b, lost_t), section, gain, unit)
    forward(job, (q, k, v), Queue(counter, items), V)


@specialised_on("q", "k", "v", "d_out", "sums", "dk", "dv", jit=gluon.jit)
def hydra_hopper_backward(
    q: tl.tensor_descriptor, k: tl.tensor_descriptor, v: tl.tensor_descriptor, d_out: tl.tensor_descriptor,
    sums: tl.tensor_descriptor, stats: gl.tensor, pairs: gl.tensor, dk: gl.tensor, dv: gl.tensor, counter: gl.tensor,
    lengths: gl.tensor, q_starts: gl.tensor, k_starts: gl.tensor,
    behind: tl.int32, ahead: tl.int32, pinned: tl.int32, pinned_ahead: tl.int32, gain: tl.float32, unit: tl.float32,
    size: tl.int32, heads: tl.int32, tokens: tl.int32, capacity: tl.int32, lengths_stride: tl.int64,
    items: tl.int32, section: tl.int32,
    V: gl.constexpr,
) -> None:  # fmt: skip
    batch = Batch(lengths, None, None, None, q_starts, k_starts, lengths_stride, 0, size, tokens, capacity, 0, 0, 0)
    job = keys.Job(batch, Mask(behind, ahead, pinned, pinned_ahead), stats, pairs, dk, dv, heads, section, gain, unit)
    backward(job, (q, k, v, d_out, sums), Queue(counter, items), V)


@specialised_on("out", "d_out", "sums")
def hydra_begin_backward(
    out: tl.tensor, stats: tl.tensor, d_out: tl.tensor, d_lse: tl.tensor, pairs: tl.tensor, sums: tl.tensor,
    o_b: tl.int64, o_h: tl.int64, o_t: tl.int64, o_d: tl.int64, heads: tl.int32, tokens: tl.int32, rows: tl.int64,
    V: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each row's pair, and clears its sums if they are given."""
    follow_previous_kernel(V)
    index = tl.program_id(0).to(tl.int64) * V.pass_rows + tl.arange(0, V.pass_rows)
    outer, head, token, live = index // tokens // heads, index // tokens % heads, index % tokens, index < rows
    d_outs = view(d_out, o_b, o_h, o_t, o_d, True)
    d_out_tile = load_rows(d_outs, address(d_outs, outer, head, token), live, V)
    out_tile = tl.load(result_rows(out, outer, head, token, (heads, tokens), V), inside(live, V), 0)
    summarise(out_tile, d_out_tile, stats, d_lse, pairs, index, live)
    if sums is not None:
        tl.store(sums + index[:, None] * V.block_d + tl.arange(0, V.block_d), 0.0, live[:, None])


@specialised_on("sums", "dq")
def hydra_end_backward(sums: tl.tensor, dq: tl.tensor, rows: tl.int64, scale: tl.float32, V: tl.constexpr) -> None:
    follow_previous_kernel(V)
    index, dim = tl.program_id(0).to(tl.int64) * V.pass_rows + tl.arange(0, V.pass_rows), tl.arange(0, V.block_d)
    total = tl.load(sums + index[:, None] * V.block_d + dim, (index < rows)[:, None])
    tl.store(
        dq + index[:, None] * V.head_dim + dim,
        (shuffle_dims(total) * scale).to(dq.dtype.element_ty),
        inside(index < rows, V),
    )
