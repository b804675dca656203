"""The kernel for few rows on an FP8 cache. Its products are transposed, like those of `narrow`.

The codes stay codes in shared memory, which nearly halves a tile. They are widened in the registers, once for each
product. A *group* of codes has its own products, and its scale goes on the scores and on the weights, before those are
rounded to bf16.

A block is one warpgroup, which also gathers its tiles. Two blocks share a multiprocessor, so that one widens codes
while the other waits for its products. `V` is a `_gpu.latent.hopper.CodedConfig`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...._common.hopper.pieces import only_slot
from ...._common.hopper.rings import ROWS, barrier, product_layout
from ...e4m3 import fit_fp16
from ..keys import locate, look_up
from ..records import Call
from ..schedule import Piece, jobs_of, piece_at, query_rows, rows_of
from .codes import factor_layout, keys_of, paired_like_keys, value_dims, values_of
from .columns import empty_softmax, store_columns, weigh
from .copies import beside, copy_columns, gathering, load_scales, scale_of, spread
from .start import start
from .tiles import CHUNK, allocate

SLOTS = gl.constexpr(2)


class Buffers(NamedTuple):
    """The shared memory. Each group has buffers of its own, since Triton puts barriers between writes to one buffer."""

    q: gl.shared_memory_descriptor  # In fp16, and in the order of `paired_like_keys`.
    q_rope: gl.shared_memory_descriptor
    codes: gl.tuple  # These and `rope` have `SLOTS` tiles. An element is a pair of codes.
    rope: gl.shared_memory_descriptor
    weights: gl.tuple


class Keys(NamedTuple):
    """A number for each key of a tile, twice: a thread copies some keys, and holds the scores of others."""

    copied: gl.tensor
    scored: gl.tensor


class Labels(NamedTuple):
    """What a thread needs to know of the keys whose scores it holds."""

    position: gl.tensor
    scales: gl.tuple  # See `load_scales`.


@gluon.jit
def hydra_hopper_latent_coded(call: Call, V: gl.constexpr) -> None:
    gl.static_assert(V.block_n == ROWS, "the keys are the rows of one product")
    gl.static_assert(V.row.value_dim == V.row.latent or V.row.group == CHUNK, "rotary values must fill a group")
    codes: gl.tuple = ()
    weights: gl.tuple = ()
    for FIRST in gl.static_range(0, V.row.value_dim, V.row.group):
        weights += (allocate(gl.bfloat16, 1, V.block_n, V.block_m),)
        if FIRST < V.row.latent:
            codes += (allocate(gl.uint16, SLOTS, V.block_n, V.row.group // 2),)
    buffers = Buffers(
        q=allocate(gl.float16, 1, V.block_m, V.row.value_dim),
        q_rope=allocate(gl.bfloat16, 1, V.block_m, CHUNK),
        codes=codes,
        rope=allocate(gl.bfloat16, SLOTS, V.block_n, CHUNK),
        weights=weights,
    )
    start(call, V)
    turn = 0
    first, stop, stride = jobs_of(call, V)
    for number in range(first, stop, stride):
        piece = piece_at(call, number, V)
        if piece.steps > 0:
            attend(call, piece, buffers, turn, V)
            turn += piece.steps


@gluon.jit
def attend(call: Call, piece: Piece, buffers: Buffers, first_turn: gl.tensor, V: gl.constexpr) -> None:
    """Attend over a piece. The first tile has the turn `first_turn`, which decides its slot."""
    LAYOUT: gl.constexpr = product_layout(V.block_m)
    copied = gl.arange(0, V.block_n, gl.SliceLayout(1, gathering(8, V.row.group // 16, gl.num_warps())))
    scored = gl.arange(0, V.block_n, gl.SliceLayout(1, LAYOUT))
    offsets = Keys(copied=copied, scored=scored)
    first_entries = look_up_both(call, piece, piece.first_tile, offsets, V)
    entries = look_up_both(call, piece, piece.first_tile + 1, offsets, V)
    labels = start_tile(call, piece, buffers, piece.first_tile, first_turn, offsets, first_entries, V)
    restore = gl.convert_layout(store_queries(call, piece, buffers, V), gl.SliceLayout(0, LAYOUT))
    last_key = rows_of(call, piece, gl.arange(0, V.block_m, gl.SliceLayout(0, LAYOUT)), V).last_key
    softmax = empty_softmax(V)
    sums: gl.tuple = ()
    for _ in gl.static_range(len(buffers.weights)):
        sums += (gl.zeros([V.row.group, V.block_m], gl.float32, LAYOUT),)

    for turn in range(first_turn, first_turn + piece.steps):
        async_copy.wait_group(0)
        barrier()
        scores = scores_of(buffers, turn, labels, restore, V)
        softmax, weights, rescale = weigh(call, softmax, scores, labels.position, last_key)
        store_weights(buffers, weights, labels, V)
        # The weights' fence waits for every load on its way, so the next tile's loads start only now.
        next_tile = piece.first_tile + turn - first_turn + 1
        labels = start_tile(call, piece, buffers, next_tile, turn + 1, offsets, entries, V)
        entries = look_up_both(call, piece, next_tile + 1, offsets, V)
        sums = add_values(sums, rescale, buffers, turn, V)

    row = gl.arange(0, V.row.group, gl.SliceLayout(1, LAYOUT))
    dims: gl.tuple = ()
    for FIRST in gl.static_range(0, V.row.value_dim, V.row.group):
        dims += (FIRST + (value_dims(row) if FIRST < V.row.latent else row),)
    store_columns(call, piece, softmax, sums, dims, V)


@gluon.jit
def look_up_both(call: Call, piece: Piece, tile: gl.tensor, offsets: Keys, V: gl.constexpr) -> Keys:
    return Keys(
        copied=look_up(call, piece, tile, offsets.copied, V),
        scored=look_up(call, piece, tile, offsets.scored, V),
    )


@gluon.jit
def start_tile(
    call: Call,
    piece: Piece,
    buffers: Buffers,
    tile: gl.tensor,
    turn: gl.tensor,
    offsets: Keys,
    entries: Keys,
    V: gl.constexpr,
) -> Labels:
    """Start copying a tile and loading its labels. Past the piece's last tile, nothing is read."""
    scored = locate(call, piece, tile, offsets.scored, entries.scored, V)
    labels = Labels(position=scored.position, scales=load_scales(scored, V))
    if tile < piece.first_tile + piece.steps:
        places = locate(call, piece, tile, offsets.copied, entries.copied, V)
        pairs = places.latent.to(gl.pointer_type(gl.uint16))
        for GROUP in gl.static_range(len(buffers.codes)):
            copy_columns(buffers.codes[GROUP].index(turn % SLOTS), pairs, places.present, GROUP * V.row.group // 2)
        copy_columns(buffers.rope.index(turn % SLOTS), places.rope, places.present, 0)
        async_copy.commit_group()
    return labels


@gluon.jit
def store_queries(call: Call, piece: Piece, buffers: Buffers, V: gl.constexpr) -> gl.tensor:
    """Put the queries in shared memory, and return the factor that restores each one's latent part."""
    offset = gl.arange(0, V.block_m, gl.SliceLayout(1, gathering(8, 8, gl.num_warps())))
    rows = rows_of(call, piece, offset, V)
    latent, rope = query_rows(call, rows, V)
    latent = spread(latent, 0, V.row.value_dim, ELEMENTS=8)
    rope = spread(rope, 0, CHUNK, ELEMENTS=8)
    column = gl.arange(0, V.row.value_dim, gl.SliceLayout(0, latent.type.layout))
    q = gl.load(latent, beside(rows.live, latent) & (column < V.row.latent)[None, :], 0.0)
    buffers.q_rope.index(0).store(gl.load(rope, beside(rows.live, rope), 0.0))
    q, restore = fit_fp16(q)
    buffers.q.index(0).store(paired_like_keys(q))
    fence_async_shared()
    return restore.reshape([V.block_m])


@gluon.jit
def scores_of(buffers: Buffers, turn: gl.tensor, labels: Labels, restore: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Each group is widened while the product before it runs.

    The rotary part passes through the registers too. A product that read it in place would need `fence_async_shared`.
    """
    zeros = gl.zeros([V.block_n, V.block_m], gl.float32, product_layout(V.block_m))
    q_rope = buffers.q_rope.index(only_slot(turn)).permute((1, 0))
    rope = buffers.rope.index(turn % SLOTS).load(factor_layout(V.block_m))
    coming = warpgroup_mma(rope, q_rope, zeros, use_acc=False, is_async=True)
    scores = zeros
    factor = gl.full_like(zeros, 1.0)
    for GROUP in gl.static_range(len(buffers.codes)):
        keys = keys_of(buffers.codes[GROUP].index(turn % SLOTS), V)
        q = buffers.q.index(only_slot(turn)).slice(GROUP * V.row.group, V.row.group, dim=1).permute((1, 0))
        following = warpgroup_mma(keys, q, zeros, use_acc=False, is_async=True)
        scores += warpgroup_mma_wait(1, deps=[coming]) * factor
        coming = following
        # `0 * scale` turns an infinite scale into NaN. Otherwise, a score of -inf would hide the key.
        scale = scale_of(labels.scales, GROUP, V)
        factor = (scale + 0.0 * scale)[:, None] * restore[None, :]
    return scores + warpgroup_mma_wait(0, deps=[coming]) * factor


@gluon.jit
def store_weights(buffers: Buffers, weights: gl.tensor, labels: Labels, V: gl.constexpr) -> None:
    """Store the weights once for each group of the values, times its scales."""
    for GROUP in gl.static_range(V.row.value_dim // V.row.group):
        scaled = weights
        if GROUP * V.row.group < V.row.latent:
            scaled = weights * scale_of(labels.scales, GROUP, V)[:, None]
        buffers.weights[GROUP].index(0).store(scaled.to(gl.bfloat16))
    fence_async_shared()
    barrier()


@gluon.jit
def add_values(sums: gl.tuple, rescale: gl.tensor, buffers: Buffers, turn: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Each group is widened while the product before it runs."""
    added: gl.tuple = ()
    coming = None
    for GROUP in gl.static_range(len(sums)):
        if GROUP < len(buffers.codes):
            values = values_of(buffers.codes[GROUP].index(turn % SLOTS), V)
        else:
            values = buffers.rope.index(turn % SLOTS).permute((1, 0)).load(factor_layout(V.block_m))
        rescaled = sums[GROUP] * rescale
        if coming is not None:
            added += (warpgroup_mma_wait(0, deps=[coming]),)
        coming = warpgroup_mma(values, buffers.weights[GROUP].index(only_slot(turn)), rescaled, is_async=True)
    return added + (warpgroup_mma_wait(0, deps=[coming]),)
