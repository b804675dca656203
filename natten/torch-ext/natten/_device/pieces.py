"""A head dim in one tile, or in two *pieces*, so that 72 dims cost 64 + 16 and not 128.

The functions here take and return a tuple with a tile of tokens by dims for each piece. `DIM` is a `HeadDim`.
"""

import triton
import triton.language as tl

from .._common.device.numerics import dot
from .geometry import Box
from .memory import View, load, store


@triton.jit
def zero_pieces(DIM: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Return fp32 zeros for the block's rows."""
    pieces = (tl.zeros((V.rows.size, DIM.tile), tl.float32),)
    if DIM.has_rest:
        pieces += (tl.zeros((V.rows.size, DIM.rest.tile), tl.float32),)
    return pieces


@triton.jit
def load_pieces(
    source: View,
    desc: tl.tensor_descriptor,
    box: Box,
    part: tl.tensor,
    SHAPE: tl.constexpr,
    DIM: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    pieces = (load(source, desc, box, part, SHAPE, DIM, V),)
    if DIM.has_rest:
        tl.static_assert(desc is None and V.parts == 1, "two pieces are read by address, and by one block")
        pieces += (load(source, None, box, DIM.rest_part, SHAPE, DIM.rest, V),)
    return pieces


@triton.jit
def store_pieces(target: View, box: Box, part: tl.tensor, pieces: tl.tuple, DIM: tl.constexpr, V: tl.constexpr) -> None:
    store(target, box, part, pieces[0], DIM, V)
    if DIM.has_rest:
        store(target, box, DIM.rest_part, pieces[1], DIM.rest, V)


@triton.jit
def add_weighted(weights: tl.tensor, columns: tl.tuple, sums: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """Return `sums + weights @ columns`."""
    pieces = ()
    for PIECE in tl.static_range(len(sums)):
        pieces += (dot(weights, columns[PIECE], sums[PIECE], V.precision),)
    return pieces


@triton.jit
def scaled(sums: tl.tuple, factor: tl.tensor) -> tl.tuple:
    pieces = ()
    for PIECE in tl.static_range(len(sums)):
        pieces += (sums[PIECE] * factor,)
    return pieces


@triton.jit
def cleared(sums: tl.tuple, kept: tl.tensor) -> tl.tuple:
    """Return the sums with zeros wherever `kept` is False."""
    pieces = ()
    for PIECE in tl.static_range(len(sums)):
        pieces += (tl.where(kept, sums[PIECE], 0.0),)
    return pieces
