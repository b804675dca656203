"""Reading and writing boxes of tokens where they lie."""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import narrow
from .geometry import Block, Box, Lattice, coordinate


class Strided(NamedTuple):
    """A tensor `[batch, *grid, head, dim]`, as a kernel is given it."""

    pointer: tl.tensor
    strides: tl.tuple


class View(NamedTuple):
    """One head of one batch row of a tensor, on one lattice."""

    base: tl.tensor
    steps: tl.tuple
    dim_step: tl.tensor
    batch: tl.tensor
    head_offset: tl.tensor
    lengths: tl.tuple
    laps: tl.tuple  # from a token to itself, once around an axis


@triton.jit
def view(tensor: Strided, batch: tl.tensor, head: tl.tensor, lattice: Lattice) -> View:
    strides = tensor.strides
    head_offset = head.to(tl.int64) * strides[len(strides) - 2]
    offset, steps, laps = batch.to(tl.int64) * strides[0] + head_offset, (), ()
    for AXIS in tl.static_range(len(strides) - 3):
        offset += tl.cast(lattice.offsets[AXIS], tl.int64) * strides[1 + AXIS]
        steps += (tl.cast(lattice.dilations[AXIS], tl.int64) * strides[1 + AXIS],)
        laps += (tl.cast(lattice.tokens[AXIS], tl.int64) * strides[1 + AXIS],)
    dim_step = strides[len(strides) - 1]
    return View(tensor.pointer + offset, steps, dim_step, batch, head_offset.to(tl.int32), lattice.lengths, laps)


@triton.jit
def locate(source: View, box: Box, SHAPE: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Each token's offset, and whether it exists."""
    INDEX: tl.constexpr = tl.int64 if V.far else tl.int32
    corner, offset, inside = tl.cast(0, INDEX), tl.zeros((SHAPE.size,), INDEX), tl.full((SHAPE.size,), True, tl.int1)
    for AXIS in tl.static_range(len(source.steps)):
        corner += box.origin[AXIS] * source.steps[AXIS].to(INDEX)
        offset += coordinate(SHAPE, AXIS) * source.steps[AXIS].to(INDEX)
        inside &= coordinate(SHAPE, AXIS) < box.limit[AXIS] - box.origin[AXIS]
        if SHAPE.circular[AXIS]:
            place, lap = box.origin[AXIS] + coordinate(SHAPE, AXIS), source.laps[AXIS].to(INDEX)
            offset += tl.where(place < 0, lap, tl.where(place < source.lengths[AXIS], 0, -lap))
    return corner, offset, inside & box.kept


@triton.jit
def locate_tile(
    source: View, box: Box, first: tl.tensor, SHAPE: tl.constexpr, DIM: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    corner, offset, inside = locate(source, box, SHAPE, V)
    dim = first + tl.arange(0, DIM.tile)
    if DIM.dense:
        offset = offset[:, None] + dim[None, :]
    else:
        offset = offset[:, None] + (dim * tl.cast(source.dim_step, offset.dtype))[None, :]
    return source.base + (corner + offset), inside[:, None] & (dim < DIM.size)[None, :]


@triton.jit
def load(
    source: View,
    boxes: tl.tensor_descriptor,
    box: Box,
    part: tl.tensor,
    SHAPE: tl.constexpr,
    DIM: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """A tile of tokens by dims, with zeros beyond the tensor. `part` matters only if the head dim has several."""
    first = 0
    if DIM.parts > 1:
        first = part * DIM.tile
    if boxes is not None:
        return boxes.load((source.batch,) + box.origin + (source.head_offset + first,)).reshape(SHAPE.size, DIM.tile)
    else:
        pointers, inside = locate_tile(source, box, first, SHAPE, DIM, V)
        return tl.load(pointers, inside, 0.0)


@triton.jit
def store(target: View, box: Box, part: tl.tensor, tile: tl.tensor, DIM: tl.constexpr, V: tl.constexpr) -> None:
    pointers, inside = locate_tile(target, box, part * DIM.tile, V.rows, DIM, V)
    tl.store(pointers, narrow(tile, target.base.dtype.element_ty), inside)


@triton.jit
def load_scalars(source: View, box: Box, OTHER: tl.constexpr, SHAPE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    corner, offset, inside = locate(source, box, SHAPE, V)
    return tl.load(source.base + (corner + offset), inside, OTHER)


@triton.jit
def without_padding(
    box: Box,
    padding: Strided,
    block: Block,
    lattice: Lattice,
    SHAPE: tl.constexpr,
    V: tl.constexpr,
) -> Box:
    """A box of keys, whose padded tokens load as zeros: a weight of 0 would not hide a NaN."""
    if padding is not None:
        flags = load_scalars(view(padding, block.batch, block.head, lattice), box, 0, SHAPE, V)
        # Packed into one word, the flags reach each thread in every layout for the price of a shift.
        WORD: tl.constexpr = tl.uint32 if SHAPE.size <= 32 else tl.uint64
        places = tl.arange(0, SHAPE.size).to(WORD)
        return Box(box.origin, box.limit, tl.sum((flags != 0).to(WORD) << places) >> places & 1 == 0)
    else:
        return box


@triton.jit
def store_scalars(target: View, box: Box, part: tl.tensor, values: tl.tensor, V: tl.constexpr) -> None:
    """Every part computes the same values, and the first stores them."""
    corner, offset, inside = locate(target, box, V.rows, V)
    if part == 0:
        tl.store(target.base + (corner + offset), values, inside)


@triton.jit
def in_order(tile: tl.tensor) -> tl.tensor:
    """Flattened, so that a warp's threads take neighbours in a row. Triton picks columns if it can prove no better."""
    return tile.reshape(tile.numel)
