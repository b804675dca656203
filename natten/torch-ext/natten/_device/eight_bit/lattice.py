"""Which tokens the tiles of codes hold. The terms are those of `_device.geometry`.

Each dilation group's keys are cut into boxes, which are the tiles. Those of the additional keys come after them. A
work item has three boxes of queries, which follow each other along the axis `V.stacked`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.eight_bit.codes import CONSUMERS
from ..geometry import divide


class Lattice(NamedTuple):
    axes: tl.tuple  # `AxisSizes`, whose `tiles` count the work items.
    boxes: tl.tuple  # Along each axis, a dilation group has so many boxes of keys.
    phases: tl.tuple  # And the first of them starts this far before the grid, to line up with the windows.
    heads: tl.tensor
    grid_tiles: tl.tensor  # These three count for one head of one batch row.
    tiles: tl.tensor
    items: tl.tensor


class Place(NamedTuple):
    """Where a box lies: along each axis, its dilation group, and its first position within that."""

    groups: tl.tuple
    origin: tl.tuple


@triton.jit
def place_of_queries(lattice: Lattice, item: tl.tensor, V: tl.constexpr) -> Place:
    """Return the place of the first box of one of a head's work items."""
    groups = ()
    origin = ()
    for AXIS in tl.static_range(V.rank - 1, -1, -1):
        item, tile = divide(item, lattice.axes[AXIS].tiles)
        group = 0
        if V.dilated:
            item, group = divide(item, lattice.axes[AXIS].dilation)
        if V.causal[AXIS]:  # The longest sweeps go first.
            tile = lattice.axes[AXIS].tiles - 1 - tile
        groups = (group,) + groups
        origin = (tile * (V.rows.sides[AXIS] * (CONSUMERS if AXIS == V.stacked else 1)),) + origin
    return Place(groups=groups, origin=origin)


@triton.jit
def place_of_part(place: Place, part: tl.tensor, V: tl.constexpr) -> Place:
    """Return the place of a work item's box number `part`."""
    origin = ()
    for AXIS in tl.static_range(V.rank):
        origin += (place.origin[AXIS] + (part * V.rows.sides[AXIS] if AXIS == V.stacked else 0),)
    return Place(groups=place.groups, origin=origin)


@triton.jit
def place_of_keys(lattice: Lattice, tile: tl.tensor, V: tl.constexpr) -> Place:
    """Return the place of one of a head's tiles. This is the inverse of `tile_of_keys`."""
    groups = ()
    origin = ()
    for AXIS in tl.static_range(V.rank - 1, -1, -1):
        tile, box = divide(tile, lattice.boxes[AXIS])
        group = 0
        if V.dilated:
            tile, group = divide(tile, lattice.axes[AXIS].dilation)
        groups = (group,) + groups
        origin = (box * V.columns.sides[AXIS] - lattice.phases[AXIS],) + origin
    return Place(groups=groups, origin=origin)


@triton.jit
def tile_of_keys(lattice: Lattice, groups: tl.tuple, box: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """Return the number, among its head's tiles, of the box with this index along each axis."""
    tile = 0
    for AXIS in tl.static_range(V.rank):
        if V.dilated:
            tile = tile * lattice.axes[AXIS].dilation + groups[AXIS]
        tile = tile * lattice.boxes[AXIS] + box[AXIS]
    return tile


@triton.jit
def tokens_of(index: tl.tensor, place: Place, lattice: Lattice, OF_KEYS: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Return the tokens that these entries of a box stand for, along each axis, and whether they are in the grid."""
    SHAPE: tl.constexpr = V.columns if OF_KEYS else V.rows
    tokens = ()
    inside = True
    for AXIS in tl.static_range(V.rank):
        axis = lattice.axes[AXIS]
        token = place.origin[AXIS] + (index // SHAPE.pitches[AXIS] & (SHAPE.sides[AXIS] - 1))
        if V.dilated:
            token = token.to(tl.int64) * axis.dilation + place.groups[AXIS]
        inside = inside & (token >= 0) & (token < (axis.columns if OF_KEYS else axis.rows))
        tokens += (token,)
    return tokens, inside
