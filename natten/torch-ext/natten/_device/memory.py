"""Loading and storing boxes of tokens in tensors of any strides."""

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

    base: tl.tensor  # The address of position 0.
    steps: tl.tuple  # Elements from one position to the next, along each axis.
    dim_step: tl.tensor
    batch: tl.tensor  # This, `origin` and `head_offset` are the coordinates of position 0 in a tensor map.
    origin: tl.tuple
    head_offset: tl.tensor
    lengths: tl.tuple  # Positions along each axis.
    laps: tl.tuple  # Elements from a token to itself, once around a circular axis.


@triton.jit
def view(tensor: Strided, batch: tl.tensor, head: tl.tensor, lattice: Lattice) -> View:
    strides = tensor.strides
    head_offset = head.to(tl.int64) * strides[len(strides) - 2]
    offset = batch.to(tl.int64) * strides[0] + head_offset
    steps = ()
    laps = ()
    for AXIS in tl.static_range(len(strides) - 3):
        offset += tl.cast(lattice.offsets[AXIS], tl.int64) * strides[1 + AXIS]
        steps += (tl.cast(lattice.dilations[AXIS], tl.int64) * strides[1 + AXIS],)
        laps += (tl.cast(lattice.tokens[AXIS], tl.int64) * strides[1 + AXIS],)
    dim_step = strides[len(strides) - 1]
    return View(
        base=tensor.pointer + offset,
        steps=steps,
        dim_step=dim_step,
        batch=batch,
        origin=lattice.offsets,
        head_offset=head_offset.to(tl.int32),
        lengths=lattice.lengths,
        laps=laps,
    )


@triton.jit
def locate(source: View, box: Box, SHAPE: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Return the offset of the box's first token, each token's offset from that, and whether each token exists."""
    INDEX: tl.constexpr = tl.int64 if V.far else tl.int32
    first_offset = tl.cast(0, INDEX)
    offset = tl.zeros((SHAPE.size,), INDEX)
    inside = tl.full((SHAPE.size,), True, tl.int1)
    for AXIS in tl.static_range(len(source.steps)):
        first_offset += box.origin[AXIS] * source.steps[AXIS].to(INDEX)
        offset += coordinate(SHAPE, AXIS) * source.steps[AXIS].to(INDEX)
        inside &= coordinate(SHAPE, AXIS) < box.limit[AXIS] - box.origin[AXIS]
        if SHAPE.circular[AXIS]:
            place = box.origin[AXIS] + coordinate(SHAPE, AXIS)
            lap = source.laps[AXIS].to(INDEX)
            offset += tl.where(place < 0, lap, tl.where(place < source.lengths[AXIS], 0, -lap))
    return first_offset, offset, inside & box.kept


@triton.jit
def locate_tile(
    source: View, box: Box, first: tl.tensor, SHAPE: tl.constexpr, DIM: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """Return the pointers and the mask for a tile of tokens by dims, from dim `first` on."""
    first_offset, offset, inside = locate(source, box, SHAPE, V)
    dim = first + tl.arange(0, DIM.tile)
    if DIM.dense:
        offset = offset[:, None] + dim[None, :]
    else:
        offset = offset[:, None] + (dim * tl.cast(source.dim_step, offset.dtype))[None, :]
    return source.base + (first_offset + offset), inside[:, None] & (dim < DIM.size)[None, :]


@triton.jit
def load(
    source: View,
    desc: tl.tensor_descriptor,
    box: Box,
    part: tl.tensor,
    SHAPE: tl.constexpr,
    DIM: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Return a tile of tokens by dims, with zeros beyond the tensor.

    It comes through the tensor map `desc`, if there is one. `part` matters only if the head dim has several.
    """
    first = 0
    if DIM.parts > 1:
        first = part * DIM.tile
    if desc is not None:
        tl.static_assert(DIM.size % DIM.tile == 0, "in a tensor map, the next head follows a head's last dim")
        coords = (source.batch,)
        for AXIS in tl.static_range(len(box.origin)):
            coords += (source.origin[AXIS] + box.origin[AXIS],)
        coords += (source.head_offset + first,)
        return desc.load(coords).reshape(SHAPE.size, DIM.tile)
    else:
        pointers, inside = locate_tile(source, box, first, SHAPE, DIM, V)
        return tl.load(pointers, inside, 0.0)


@triton.jit
def store(target: View, box: Box, part: tl.tensor, tile: tl.tensor, DIM: tl.constexpr, V: tl.constexpr) -> None:
    pointers, inside = locate_tile(target, box, part * DIM.tile, V.rows, DIM, V)
    tl.store(pointers, narrow(tile, target.base.dtype.element_ty), inside)


@triton.jit
def fill_blank(target: View, block: Block, DIM: tl.constexpr, V: tl.constexpr) -> None:
    """Write the block's part of the rows that have no result."""
    store(target, block.blank, block.part, tl.zeros((V.rows.size, DIM.tile), tl.float32) + block.filler, DIM, V)
    if DIM.has_rest:
        rest = tl.zeros((V.rows.size, DIM.rest.tile), tl.float32) + block.filler
        store(target, block.blank, DIM.rest_part, rest, DIM.rest, V)


@triton.jit
def load_scalars(source: View, box: Box, OTHER: tl.constexpr, SHAPE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Return one number for each token of the box, or `OTHER` if the token does not exist."""
    first_offset, offset, inside = locate(source, box, SHAPE, V)
    return tl.load(source.base + (first_offset + offset), inside, OTHER)


@triton.jit
def without_padding(
    box: Box,
    padding: Strided,
    block: Block,
    lattice: Lattice,
    SHAPE: tl.constexpr,
    V: tl.constexpr,
) -> Box:
    """Return the box of keys with its padding marked, so that it loads as zeros. A weight of 0 would not hide a NaN."""
    if padding is not None:
        tl.static_assert(SHAPE.size <= 64, "a box's padding flags must fit in one word")
        flags = load_scalars(view(padding, block.batch, block.head, lattice), box, 0, SHAPE, V)
        # Packed into one word, the flags reach each thread in every layout for the price of a shift.
        WORD: tl.constexpr = tl.uint32 if SHAPE.size <= 32 else tl.uint64
        places = tl.arange(0, SHAPE.size).to(WORD)
        word = tl.sum((flags != 0).to(WORD) << places)
        return Box(box.origin, box.limit, ((word >> places) & 1) == 0)
    else:
        return box


@triton.jit
def store_scalars(target: View, box: Box, part: tl.tensor, values: tl.tensor, V: tl.constexpr) -> None:
    """Store one number for each row. Every part computes the same ones, so only the first stores them."""
    first_offset, offset, inside = locate(target, box, V.rows, V)
    if part == 0:
        tl.store(target.base + (first_offset + offset), values, inside)


@triton.jit
def in_order(tile: tl.tensor) -> tl.tensor:
    """Return the tile flattened, so that a warp's threads take neighbours in a row when they load or store it.

    In two dims, Triton lays threads along the columns unless it can prove that rows are better.
    """
    return tile.reshape(tile.numel)
