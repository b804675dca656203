"""The two passes that make a call's codes: a small one for the centres, and one for all boxes of q, k and v."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.device.numerics import INTERPRETED
from ..._common.device.ptx import follow_previous_kernel, prefetch
from ..._common.eight_bit.codes import CONSUMERS, ROWS, TILE, Basis, Targets
from ..._common.eight_bit.quantise import (
    ROTATION_PARTS,
    load_rotation,
    sample_positions,
    store_centre,
    store_keys,
    store_queries,
    store_rotation,
    store_values,
)
from ..geometry import Interval, divide
from ..memory import Strided
from .lattice import Lattice, Place, place_of_keys, place_of_part, place_of_queries, tokens_of


class Keys(NamedTuple):
    """The grid's keys and values, or the additional ones."""

    k: Strided
    v: Strided
    padding: Strided  # Bools `[batch, *grid]`, or None.


class Rows(NamedTuple):
    """Where some tokens lie."""

    addresses: tl.tensor  # Of their first head.
    wanted: tl.tensor
    head_stride: tl.tensor
    dim_stride: tl.tensor


@triton.jit
def addresses_of(x: Strided, batch: tl.tensor, tokens: tl.tuple) -> tl.tensor:
    pointers = x.pointer + batch.to(tl.int64) * x.strides[0]
    for AXIS in tl.static_range(len(tokens)):
        pointers += tokens[AXIS].to(tl.int64) * x.strides[1 + AXIS]
    return pointers


@triton.jit
def rows_of(x: Strided, batch: tl.tensor, tokens: tl.tuple, wanted: tl.tensor) -> Rows:
    AXES: tl.constexpr = len(tokens)
    return Rows(addresses_of(x, batch, tokens), wanted, head_stride=x.strides[1 + AXES], dim_stride=x.strides[2 + AXES])


@triton.jit
def load_head(rows: Rows, head: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Load one head of some tokens, with zeros for the unwanted ones."""
    first = rows.addresses + tl.cast(head, tl.int64) * rows.head_stride
    dim = tl.arange(0, DIM.size)
    return tl.load(first[:, None] + (dim if DIM.dense else dim * rows.dim_stride), rows.wanted[:, None], 0.0)


@triton.jit
def prefetch_head(rows: Rows, head: tl.tensor, exists: tl.tensor, DIM: tl.constexpr) -> None:
    """Start moving one head of some tokens to the L2, whose lines hold 64 elements."""
    if DIM.dense and not INTERPRETED:
        first = rows.addresses + tl.cast(head, tl.int64) * rows.head_stride
        prefetch(first[:, None] + tl.arange(0, DIM.size // 64) * 64, (rows.wanted & exists)[:, None])


@triton.jit
def is_padding(keys: Keys, batch: tl.tensor, tokens: tl.tuple, inside: tl.tensor) -> tl.tensor:
    if keys.padding is None:
        return inside & False
    else:
        return tl.load(addresses_of(keys.padding, batch, tokens), inside, 0) != 0


@triton.jit
def natten_find_centres(keys: Keys, lattice: Lattice, basis: Basis, V: tl.constexpr) -> None:
    """The first blocks write the rotation, and each of the others a centre. The additional keys have no part in it."""
    follow_previous_kernel(V)
    if tl.program_id(0) < ROTATION_PARTS:
        store_rotation(tl.program_id(0), basis, V.qk.size)
    else:
        number = tl.program_id(0) - ROTATION_PARTS
        batch, kv_head = divide(number, lattice.heads // V.group)
        size = 1
        for AXIS in tl.static_range(V.rank):
            size *= lattice.axes[AXIS].columns.to(tl.int64)
        position = sample_positions(0, size)
        tokens = ()
        for AXIS in tl.static_range(V.rank - 1, -1, -1):
            tokens = (position % lattice.axes[AXIS].columns,) + tokens
            position //= lattice.axes[AXIS].columns
        present = ~is_padding(keys, batch, tokens, position == 0)
        store_centre(load_head(rows_of(keys.k, batch, tokens, present), kv_head, V.qk), number, basis)


@triton.jit
def natten_quantise(
    q: Strided,
    keys: Keys,
    extra: Keys,
    extras: tl.tensor,
    lattice: Lattice,
    key_blocks: tl.tensor,
    scale: tl.tensor,
    targets: Targets,
    V: tl.constexpr,
) -> None:
    """The first `key_blocks` blocks take keys, as many take values, and the rest take queries.

    A block takes one tile of up to `V.block_heads` heads, so that it loads the rotation once for all of them.
    """
    follow_previous_kernel(V)
    block = tl.program_id(0)
    if block < key_blocks:
        round_keys(keys, extra, extras, block, lattice, targets, False, V)
    elif block < 2 * key_blocks:
        round_keys(keys, extra, extras, block - key_blocks, lattice, targets, True, V)
    else:
        round_queries(q, block - 2 * key_blocks, lattice, scale, targets, V)


@triton.jit
def heads_of(block: tl.tensor, heads: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Take the fastest digit off a block's number. Return the rest, and the block's `Interval` of heads."""
    rest, run = divide(block, tl.cdiv(heads, V.block_heads))
    first = run * V.block_heads
    return rest, Interval(first, tl.minimum(first + V.block_heads, heads))


@triton.jit
def round_keys(
    keys: Keys,
    extra: Keys,
    extras: tl.tensor,
    block: tl.tensor,
    lattice: Lattice,
    targets: Targets,
    OF_VALUES: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Round the keys or the values of one tile of some heads."""
    kv_heads = lattice.heads // V.group
    rest, own = heads_of(block, kv_heads, V)
    batch, tile = divide(rest, lattice.tiles)
    if extras is None or tile < lattice.grid_tiles:
        tokens, inside = tokens_of(tl.arange(0, TILE), place_of_keys(lattice, tile, V), lattice, True, V)
        hidden = is_padding(keys, batch, tokens, inside)
        rows = rows_of(keys.v if OF_VALUES else keys.k, batch, tokens, inside & ~hidden)
    else:
        token = (tile - lattice.grid_tiles) * TILE + tl.arange(0, TILE)
        hidden = (token >= extras) | is_padding(extra, batch, (token,), token < extras)
        rows = rows_of(extra.v if OF_VALUES else extra.k, batch, (token,), ~hidden)
    rotation = load_rotation(targets.basis, V.qk.size)
    for head in range(own.start, own.stop):
        sequence = batch * kv_heads + head
        prefetch_head(rows, head + 1, head + 1 < own.stop, V.v if OF_VALUES else V.qk)
        number = sequence * lattice.tiles + tile
        if OF_VALUES:
            store_values(load_head(rows, head, V.v), number, targets)
        else:
            store_keys(load_head(rows, head, V.qk), sequence, rotation, rows.wanted, hidden, number, targets)


@triton.jit
def round_queries(
    q: Strided, block: tl.tensor, lattice: Lattice, scale: tl.tensor, targets: Targets, V: tl.constexpr
) -> None:
    """Round `TILE` of some heads' queries. Their codes lie in the order of the work items and their consumers."""
    rest, heads = heads_of(block, lattice.heads, V)
    rows = lattice.items * (CONSUMERS * ROWS)
    batch, tile = divide(rest, tl.cdiv(rows, TILE))
    # Finding a box's place once for each half is cheaper than finding it for each row.
    index = tl.arange(0, TILE)
    early = place_of_box(lattice, 2 * tile, V)
    late = place_of_box(lattice, 2 * tile + 1, V)
    groups = ()
    origin = ()
    for AXIS in tl.static_range(V.rank):
        groups += (tl.where(index < ROWS, early.groups[AXIS], late.groups[AXIS]),)
        origin += (tl.where(index < ROWS, early.origin[AXIS], late.origin[AXIS]),)
    tokens, inside = tokens_of(index, Place(groups=groups, origin=origin), lattice, False, V)
    inside &= tile * TILE + index < rows
    queries = rows_of(q, batch, tokens, inside)
    rotation = load_rotation(targets.basis, V.qk.size)
    for head in range(heads.start, heads.stop):
        batch_head = batch * lattice.heads + head
        prefetch_head(queries, head + 1, head + 1 < heads.stop, V.qk)
        store_queries(
            q=load_head(queries, head, V.qk),
            centre=batch_head // V.group,
            rotation=rotation,
            scale=scale,
            row=batch_head.to(tl.int64) * rows + tile * TILE,
            live=inside,
            targets=targets,
        )


@triton.jit
def place_of_box(lattice: Lattice, box: tl.tensor, V: tl.constexpr) -> Place:
    """Return the place of one of a head's boxes of queries."""
    item, part = divide(box, CONSUMERS)
    return place_of_part(place_of_queries(lattice, item, V), part, V)
