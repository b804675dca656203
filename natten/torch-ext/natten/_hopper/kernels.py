"""The entry points: the forward kernel, and the backward one with the two that go before and after it."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .._device.memory import follow_previous_kernel
from . import keys, queries
from .backward import backward, shuffle_dims
from .forward import forward
from .rings import Queue


@gluon.jit
def natten_hopper_forward(
    out: gl.tensor, lse: gl.tensor, stats: gl.tensor,
    q: tl.tensor_descriptor, k: tl.tensor_descriptor, v: tl.tensor_descriptor,
    head_strides: gl.tuple, axes: gl.tuple, heads: gl.tensor, items: gl.tensor, scale: gl.tensor, V: gl.constexpr,
) -> None:  # fmt: skip
    forward(queries.Job(axes, heads, head_strides, out, lse, stats, scale), (q, k, v), Queue(None, items), V)


@gluon.jit
def natten_hopper_backward(
    summaries: gl.tensor, grad_k: gl.tensor, grad_v: gl.tensor, counter: gl.tensor,
    q: tl.tensor_descriptor, k: tl.tensor_descriptor, v: tl.tensor_descriptor, grad_out: tl.tensor_descriptor,
    sums: tl.tensor_descriptor,
    head_strides: gl.tuple, axes: gl.tuple, heads: gl.tensor, items: gl.tensor, scale: gl.tensor, V: gl.constexpr,
) -> None:  # fmt: skip
    job = keys.Job(axes, heads, head_strides, summaries, grad_k, grad_v, scale)
    backward(job, (q, k, v, grad_out, sums), Queue(counter, items), V)


@triton.jit
def natten_begin_backward(
    out: tl.tensor, stats: tl.tensor, grad_out: tl.tensor, grad_lse: tl.tensor,
    summaries: tl.tensor, sums: tl.tensor, counter: tl.tensor,
    rows: tl.tensor, tokens: tl.tensor, heads: tl.tensor, V: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each query's summary, and clears the sums and the counter. All tensors are contiguous."""
    follow_previous_kernel(V)
    row = tl.program_id(0).to(tl.int64) * V.pass_rows + tl.arange(0, V.pass_rows)
    offset, live = row[:, None] * V.block_d + tl.arange(0, V.block_d), row < rows
    products = tl.load(out + offset, live[:, None]).to(tl.float32) * tl.load(grad_out + offset, live[:, None]).to(
        tl.float32
    )
    base = tl.load(stats + 2 * row, live)
    shift = tl.load(stats + 2 * row + 1, live)
    delta = tl.sum(products, 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + row, live)
    summary = summaries + 3 * ((row // heads // tokens * heads + row % heads) * tokens + row // heads % tokens)
    tl.store(summary, base, live)
    tl.store(summary + 1, shift, live)
    tl.store(summary + 2, delta, live)
    tl.store(sums + offset, 0.0, live[:, None])
    tl.store(counter, 0, tl.program_id(0) == 0)


@triton.jit
def natten_end_backward(sums: tl.tensor, grad_q: tl.tensor, rows: tl.tensor, scale: tl.tensor, V: tl.constexpr) -> None:
    follow_previous_kernel(V)
    row = tl.program_id(0).to(tl.int64) * V.pass_rows + tl.arange(0, V.pass_rows)[:, None]
    offset = row * V.block_d + tl.arange(0, V.block_d)
    total = tl.load(sums + offset, row < rows)
    tl.store(grad_q + offset, (shuffle_dims(total) * scale).to(grad_q.dtype.element_ty), row < rows)
