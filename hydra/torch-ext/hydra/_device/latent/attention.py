"""The portable kernel of latent attention. It loads each row once, and uses it as a key and as a value.

A row lies in a tuple of tiles, its *parts*: some columns each of its latent dims, and then any rotary dims. The values
are the first parts. In an FP8 format, a part of the latent dims is a group.
"""

import triton
import triton.language as tl

from ..._common.device.numerics import LOG2E, NEG_INF, dot, finite_or_zero, narrow
from ..._common.device.ptx import follow_previous_kernel
from ..e4m3 import decode
from .keys import Places, locate, look_up
from .records import Call
from .results import finish_rows, out_rows, partial_rows
from .schedule import Piece, jobs_of, piece_at, query_rows, rows_of


@triton.jit
def part_at(starts: tl.tensor, live: tl.tensor, PART: tl.constexpr, TILE: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """Return the pointers and the mask of one part of some rows, which have `SIZE` elements."""
    dim = tl.arange(PART * TILE, (PART + 1) * TILE)
    mask = live[:, None]
    if (PART + 1) * TILE > SIZE:
        mask &= dim < SIZE
    return starts[:, None] + dim, mask


@triton.jit
def load_part(starts: tl.tensor, live: tl.tensor, PART: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    pointers, mask = part_at(starts, live, PART, DIM.tile, DIM.size)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def load_keys(places: Places, DTYPE: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Return the parts of a tile of rows. Absent ones are zeros."""
    parts: tl.tuple = ()
    for PART in tl.static_range(V.latent.parts):
        part = load_part(places.latent, places.present, PART, V.latent)
        if V.row.group:
            scale = tl.load(places.scales + PART, places.present, 0.0)
            if V.row.bare_width:  # An e8m0 scale is the exponent of an fp32.
                scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
            part = narrow(decode(part, V).to(tl.float32) * scale[:, None], DTYPE)
        parts += (part,)
    if V.row.rope:
        rope = load_part(places.rope, places.present, 0, V.rope)
        if rope.dtype != DTYPE:
            rope = narrow(rope.to(tl.float32), DTYPE)
        parts += (rope,)
    return parts


@triton.jit
def store_parts(starts: tl.tensor, sums: tl.tuple, factor: tl.tensor, live: tl.tensor, V: tl.constexpr) -> None:
    """All parts of a value are alike, since a rotary part that belongs to it is as wide as a group."""
    for PART in tl.static_range(len(sums)):
        pointers, mask = part_at(starts, live, PART, V.latent.tile, V.row.value_dim)
        tl.store(pointers, narrow(sums[PART] * factor[:, None], starts.dtype.element_ty), mask)


@triton.jit
def attend_piece(call: Call, piece: Piece, V: tl.constexpr) -> None:
    DTYPE: tl.constexpr = call.q.latent.dtype.element_ty
    VALUE_PARTS: tl.constexpr = (V.row.value_dim + V.latent.tile - 1) // V.latent.tile
    rows = rows_of(call, piece, tl.arange(0, V.block_m), V)
    offset = tl.arange(0, V.block_n)
    entries = look_up(call, piece, piece.first_tile, offset, V)
    q_latent, q_rope = query_rows(call, rows, V)
    q: tl.tuple = ()
    for PART in tl.static_range(V.latent.parts):
        q += (load_part(q_latent, rows.live, PART, V.latent),)
    if V.row.rope:
        q += (load_part(q_rope, rows.live, 0, V.rope),)

    sums = (tl.zeros((V.block_m, V.latent.tile), tl.float32),) * VALUE_PARTS
    row_max = tl.full((V.block_m,), NEG_INF, tl.float32)
    row_sum = tl.zeros((V.block_m,), tl.float32)
    log2_scale = call.scale * LOG2E
    for tile in tl.range(piece.first_tile, piece.first_tile + piece.steps, num_stages=V.stages):
        places = locate(call, piece, tile, offset, entries, V)
        # The entries are read one tile early. Triton would otherwise spend half of its pipeline on them.
        entries = look_up(call, piece, tile + 1, offset, V)
        k = load_keys(places, DTYPE, V)
        scores = dot(q[0], k[0].T, None, V.precision)
        for PART in tl.static_range(1, len(k)):
            scores = dot(q[PART], k[PART].T, scores, V.precision)
        scores = tl.where(places.position <= rows.last_key[:, None], scores, NEG_INF)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        base = finite_or_zero(new_max)
        rescale = tl.exp2((row_max - base) * log2_scale)
        weights = tl.exp2((scores - base[:, None]) * log2_scale)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max
        narrowed = narrow(weights, DTYPE)
        new_sums: tl.tuple = ()
        for PART in tl.static_range(VALUE_PARTS):
            new_sums += (dot(narrowed, k[PART], sums[PART] * rescale[:, None], V.precision),)
        sums = new_sums

    factor = finish_rows(call, piece, rows, row_max, row_sum, row_max, True, V)
    if V.planned:
        if piece.slot >= 0:
            store_parts(partial_rows(call, piece, rows, V), sums, factor, rows.live, V)
        else:
            store_parts(out_rows(call, piece, rows, V), sums, factor, rows.live, V)
    else:
        store_parts(out_rows(call, piece, rows, V), sums, factor, rows.live, V)


@triton.jit
def hydra_latent_attention(call: Call, V: tl.constexpr) -> None:
    follow_previous_kernel(V)
    first, stop, step = jobs_of(call, V)
    for number in tl.range(first, stop, step, num_stages=1):
        piece = piece_at(call, number, V)
        if piece.steps > 0:
            attend_piece(call, piece, V)
