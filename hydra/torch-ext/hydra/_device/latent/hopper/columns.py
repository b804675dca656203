"""The softmax and the results of the kernels with transposed products, in which each *column* belongs to a row of q."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...._common.device.numerics import LOG2E, NEG_INF, finite_or_zero
from ...._common.hopper.rings import product_layout
from ..records import Call
from ..results import finish_rows, out_rows, partial_rows
from ..schedule import Piece, Rows, rows_of


class Softmax(NamedTuple):
    row_max: gl.tensor
    summed_weights: gl.tensor  # This is a whole tile. Summing over its keys takes all the warps, so it is done last.


@gluon.jit
def empty_softmax(V: gl.constexpr) -> Softmax:
    LAYOUT: gl.constexpr = product_layout(V.block_m)
    return Softmax(
        row_max=gl.full([V.block_m], NEG_INF, gl.float32, gl.SliceLayout(0, LAYOUT)),
        summed_weights=gl.zeros([V.block_n, V.block_m], gl.float32, LAYOUT),
    )


@gluon.jit
def weigh(call: Call, softmax: Softmax, scores: gl.tensor, position: gl.tensor, last_key: gl.tensor) -> gl.tuple:
    """Return the softmax after a tile, the tile's weights, and the factor for the sums so far."""
    log2_scale = call.scale * LOG2E
    scores = gl.where(position[:, None] <= last_key[None, :], scores, NEG_INF)
    row_max = gl.maximum(softmax.row_max, gl.max(scores, 0))
    base = finite_or_zero(row_max)
    weights = gl.exp2((scores - base[None, :]) * log2_scale)
    rescale = gl.exp2((softmax.row_max - base) * log2_scale)[None, :]
    return Softmax(row_max, softmax.summed_weights * rescale + weights), weights, rescale


@gluon.jit
def store_columns(call: Call, piece: Piece, softmax: Softmax, sums: gl.tuple, dims: gl.tuple, V: gl.constexpr) -> None:
    """Write a piece's results. `dims` says, for each of the `sums`, which dims its rows are."""
    rows = rows_of(call, piece, gl.arange(0, V.block_m, softmax.row_max.type.layout), V)
    row_sum = gl.sum(softmax.summed_weights, 0)
    factor = finish_rows(call, piece, rows, softmax.row_max, row_sum, softmax.row_max, True, V)
    if V.planned and piece.slot >= 0:
        store_sums(partial_rows(call, piece, rows, V), rows, sums, dims, factor)
    else:
        store_sums(out_rows(call, piece, rows, V), rows, sums, dims, factor)


@gluon.jit
def store_sums(starts: gl.tensor, rows: Rows, sums: gl.tuple, dims: gl.tuple, factor: gl.tensor) -> None:
    for PART in gl.static_range(len(sums)):
        result = (sums[PART] * factor[None, :]).to(starts.dtype.element_ty)
        gl.store(starts[None, :] + dims[PART][:, None], result, rows.live[None, :])
