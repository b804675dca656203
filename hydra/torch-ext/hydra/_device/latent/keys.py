"""Where a tile's keys lie. `look_up` only issues loads and `locate` only computes, so a kernel can run the first early.

Both take the `offset`s of some keys within a tile. Tiles count from the job's first, and those of the extra cache
follow those of the main list. Every entry that is read from the device is checked here.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..sequences import entry_at, quotient, remainder
from .records import Cache, Call
from .schedule import Piece, tiles_for

# No row sees this position, so a kernel's whole mask is `position <= last_key`.
ABSENT = tl.constexpr(2**31 - 1)


class Places(NamedTuple):
    """Where each key's row starts. An absent key must not be read, since it may hold anything or not exist.

    In an FP8 format, `latent` points to bytes, `rope` to bf16, and `scales` to fp32 or to e8m0 bytes. Otherwise
    `scales` means nothing.
    """

    latent: tl.tensor
    rope: tl.tensor
    scales: tl.tensor
    present: tl.tensor
    position: tl.tensor


@triton.jit
def look_up(call: Call, piece: Piece, tile: tl.tensor, offset: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return each key's page, or its entry of the list. It is -1 past the job's keys, and past the piece's tiles."""
    inside = tile < piece.first_tile + piece.steps
    token = piece.source.to(tl.int64)
    if V.listed:
        entries = call.lists.indices + token * call.lists.stride
        length = piece.length
        if V.has_extra:
            main_tiles = tiles_for(piece.length, V)
            extra = tile >= main_tiles
            entries = tl.where(extra, call.extra_lists.indices + token * call.extra_lists.stride, entries)
            length = tl.where(extra, piece.extra_length, length)
            tile = tl.where(extra, tile - main_tiles, tile)
        key = tile * V.block_n + offset
        return tl.load(entries + key, key < tl.where(inside, length, 0), -1)
    else:
        key = tile * V.block_n + offset
        wanted = key < tl.where(inside, piece.length, 0)
        if V.page_size:
            return entry_at(call.batch, piece.source, quotient(piece.first_key + key, V.page_size), wanted)
        else:
            return tl.where(wanted, piece.source, -1)


@triton.jit
def locate(call: Call, piece: Piece, tile: tl.tensor, offset: tl.tensor, entries: tl.tensor, V: tl.constexpr) -> Places:
    """Return the places of the keys whose `entries` came from `look_up`."""
    if V.listed:
        page, row = page_and_row(entries, V.page_size)
        if V.has_extra:
            extra = tile >= tiles_for(piece.length, V)
            extra_page, extra_row = page_and_row(entries, V.extra_page_size)
            page = tl.where(extra, extra_page, page)
            row = tl.where(extra, extra_row, row)
            page_size = tl.where(extra, V.extra_page_size, V.page_size)
            cache = Cache(
                latent=tl.where(extra, call.extra_cache.latent, call.cache.latent),
                page_stride=tl.where(extra, call.extra_cache.page_stride, call.cache.page_stride),
                row_stride=tl.where(extra, call.extra_cache.row_stride, call.cache.row_stride),
                rope=None,
                rope_page_stride=None,
                rope_row_stride=None,
                size=tl.where(extra, call.extra_cache.size, call.cache.size),
            )
            places = places_in(cache, entries, page, row, row * 0, page_size, V)
        else:
            places = places_in(call.cache, entries, page, row, row * 0, V.page_size, V)
    else:
        key = tile * V.block_n + offset
        row = piece.first_key + key
        if V.page_size:
            row = remainder(row, V.page_size)
        places = places_in(call.cache, entries, entries.to(tl.int32), row, key, V.page_size, V)
    return places


@triton.jit
def page_and_row(entries: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tuple:
    """Split the entries of a list. A `PAGE_SIZE` of 0 means that all rows are evenly spaced."""
    row = entries.to(tl.int32)
    page = row * 0
    if PAGE_SIZE:
        page = quotient(row, PAGE_SIZE)
        row = remainder(row, PAGE_SIZE)
    return page, row


@triton.jit
def places_in(
    cache: Cache,
    entries: tl.tensor,
    page: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
    page_size: tl.tensor,
    V: tl.constexpr,
) -> Places:
    present = (entries >= 0) & (entries < cache.size)
    page = page.to(tl.int64)
    row = row.to(tl.int64)
    start = cache.latent + page * cache.page_stride
    if V.row.bare_width:
        latent = start + row * V.row.bare_width
        scales = start + (row * (V.row.width - V.row.bare_width) + page_size * V.row.bare_width)
    else:
        latent = start + row * cache.row_stride
        scales = (latent + V.row.latent).to(tl.pointer_type(tl.float32)) if V.row.group else latent
    if V.row.group:
        rope = (latent + V.row.rope_at).to(tl.pointer_type(tl.bfloat16))
    elif cache.rope is None:  # Triton 3.6 fails to assign layouts if this is derived from `latent`.
        rope = (cache.latent + V.row.latent) + page * cache.page_stride + row * cache.row_stride
    else:
        rope = cache.rope + page * cache.rope_page_stride + row * cache.rope_row_stride
    return Places(
        latent=latent, rope=rope, scales=scales, present=present, position=tl.where(present, position, ABSENT)
    )
