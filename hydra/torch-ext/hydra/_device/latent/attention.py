"""The portable kernel of latent attention. It loads each row once, and uses it as a key and as a value.

A row lies in a tuple of tiles, its *parts*: some columns each of its latent dims, and then any rotary dims. The values
are the first parts.
"""

import triton
import triton.language as tl

from ..._common.device.numerics import LOG2E, NEG_INF, dot, finite_or_zero, narrow
from ..._common.device.ptx import follow_previous_kernel
from ..e4m3 import decode
from .keys import Places, locate, look_up
from .planner import LANES, plan_share
from .records import Call
from .results import finish_rows, out_rows, partial_rows
from .schedule import Piece, jobs_of, piece_at, query_rows, rows_of


@triton.jit
def part_at(starts: tl.tensor, live: tl.tensor, PART: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    """Return the pointers and the mask of one part of some rows."""
    dim = tl.arange(PART * DIM.tile, (PART + 1) * DIM.tile)
    mask = live[:, None]
    if (PART + 1) * DIM.tile > DIM.size:
        mask &= dim < DIM.size
    return starts[:, None] + dim, mask


@triton.jit
def load_part(starts: tl.tensor, live: tl.tensor, PART: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    pointers, mask = part_at(starts, live, PART, DIM)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def load_scales(places: Places, PART: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Return the scales of one part of the codes, which is one group with an fp32 scale, or two with e8m0 scales."""
    if V.row.bare_width:
        tl.static_assert(V.latent.tile == 2 * V.row.group)
        # An e8m0 scale is the exponent of an fp32. Four are loaded at a time, since Triton does not pipeline bytes.
        word = tl.load(places.scales.to(tl.pointer_type(tl.int32)) + PART // 2, places.present, 0) >> (PART % 2 * 16)
        scales = ((word & 0xFF) << 23).to(tl.float32, bitcast=True)[:, None]
        if (2 * PART + 1) * V.row.group < V.row.latent:  # The byte after the last scale may hold anything.
            second = ((word & 0xFF00) << 15).to(tl.float32, bitcast=True)[:, None]
            scales = tl.where(tl.arange(0, V.latent.tile) < V.row.group, scales, second)
    else:
        tl.static_assert(V.latent.tile == V.row.group)
        scales = tl.load(places.scales + PART, places.present, 0.0)[:, None]
    return scales


@triton.jit
def load_keys(places: Places, DTYPE: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Return the parts of a tile of rows. Absent ones are zeros."""
    parts: tl.tuple = ()
    for PART in tl.static_range(V.latent.parts):
        part = load_part(places.latent, places.present, PART, V.latent)
        if V.row.group:
            part = narrow(decode(part, V).to(tl.float32) * load_scales(places, PART, V), DTYPE)
        parts += (part,)
    if V.row.rope:
        rope = load_part(places.rope, places.present, 0, V.rope)
        if rope.dtype != DTYPE:
            rope = narrow(rope.to(tl.float32), DTYPE)
        parts += (rope,)
    return parts


@triton.jit
def store_parts(starts: tl.tensor, sums: tl.tuple, factor: tl.tensor, live: tl.tensor, V: tl.constexpr) -> None:
    for PART in tl.static_range(len(sums)):
        if PART < V.latent.parts:
            pointers, mask = part_at(starts, live, PART, V.latent)
        else:
            pointers, mask = part_at(starts + V.row.latent, live, 0, V.rope)
        tl.store(pointers, narrow(sums[PART] * factor[:, None], starts.dtype.element_ty), mask)


@triton.jit
def attend_piece(call: Call, piece: Piece, V: tl.constexpr) -> None:
    DTYPE: tl.constexpr = call.q.latent.dtype.element_ty
    rows = rows_of(call, piece, tl.arange(0, V.block_m), V)
    offset = tl.arange(0, V.block_n)
    entries = look_up(call, piece, piece.first_tile, offset, V)
    q_latent, q_rope = query_rows(call, rows, V)
    q: tl.tuple = ()
    for PART in tl.static_range(V.latent.parts):
        q += (load_part(q_latent, rows.live, PART, V.latent),)
    if V.row.rope:
        q += (load_part(q_rope, rows.live, 0, V.rope),)

    sums = (tl.zeros((V.block_m, V.latent.tile), tl.float32),) * V.latent.parts
    if V.row.value_dim > V.row.latent:
        sums += (tl.zeros((V.block_m, V.rope.tile), tl.float32),)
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
        for PART in tl.static_range(len(sums)):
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
    if V.planned:
        plan_share(call, tl.arange(0, LANES), V)
    first, stop, step = jobs_of(call, V)
    for number in tl.range(first, stop, step, num_stages=1):
        piece = piece_at(call, number, V)
        if piece.steps > 0:
            attend_piece(call, piece, V)
