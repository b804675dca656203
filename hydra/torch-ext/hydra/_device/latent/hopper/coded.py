"""The kernel for few rows on an FP8 cache. Its products are transposed, like those of `narrow`.

The codes stay codes in shared memory, which nearly halves a tile. They are widened in the registers, once for each
product, and never rounded: a *group* of codes has its own products, and its scale goes on the scores and the weights.

A block is one warpgroup, which also gathers its tiles. Two blocks share a multiprocessor, so that one computes while
the other waits for memory. `V` is a `_gpu.latent.hopper.CodedConfig`.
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
from ..keys import Places, locate, look_up
from ..records import Call
from ..schedule import Piece, jobs_of, piece_at, query_rows, rows_of
from .codes import keys_of, paired_like_keys, value_dims, values_of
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
    """A tile's copies start two steps early, and its labels' loads one. Its entries are looked up a step before that."""
    LAYOUT: gl.constexpr = product_layout(V.block_m)
    copied = gl.arange(0, V.block_n, gl.SliceLayout(1, gathering(8, V.row.group // 16, gl.num_warps())))
    scored = gl.arange(0, V.block_n, gl.SliceLayout(1, LAYOUT))
    first = piece.first_tile
    first_entries = look_up(call, piece, first, copied, V)
    second_entries = look_up(call, piece, first + 1, copied, V)
    to_copy = look_up(call, piece, first + SLOTS, copied, V)
    first_labelled = look_up(call, piece, first, scored, V)
    to_label = look_up(call, piece, first + 1, scored, V)
    start_tile(buffers, first_turn, locate(call, piece, first, copied, first_entries, V), piece.steps > 0, V)
    start_tile(buffers, first_turn + 1, locate(call, piece, first + 1, copied, second_entries, V), piece.steps > 1, V)
    labels = load_labels(call, piece, first, scored, first_labelled, V)
    restore = gl.convert_layout(store_queries(call, piece, buffers, V), gl.SliceLayout(0, LAYOUT))

    offset = gl.arange(0, V.block_m, gl.SliceLayout(0, LAYOUT))
    last_key = rows_of(call, piece, offset, V).last_key
    softmax = empty_softmax(V)
    sums: gl.tuple = ()
    for _ in gl.static_range(V.row.value_dim // V.row.group):
        sums += (gl.zeros([V.row.group, V.block_m], gl.float32, LAYOUT),)

    for turn in range(first_turn, first_turn + piece.steps):
        tile = first + turn - first_turn
        async_copy.wait_group(SLOTS - 1)
        fence_async_shared()
        barrier()
        next_labels = load_labels(call, piece, tile + 1, scored, to_label, V)
        to_label = look_up(call, piece, tile + 2, scored, V)
        later_entries = look_up(call, piece, tile + SLOTS + 1, copied, V)
        scores = scores_of(buffers, turn, labels, restore, V)
        softmax, weights, rescale = weigh(call, softmax, scores, labels.position, last_key)
        store_weights(buffers, weights, labels, V)
        sums = add_values(sums, rescale, buffers, turn, V)
        barrier()
        places = locate(call, piece, tile + SLOTS, copied, to_copy, V)
        start_tile(buffers, turn + SLOTS, places, tile + SLOTS < first + piece.steps, V)
        to_copy = later_entries
        labels = next_labels

    row = gl.arange(0, V.row.group, gl.SliceLayout(1, LAYOUT))
    dims: gl.tuple = ()
    for FIRST in gl.static_range(0, V.row.value_dim, V.row.group):
        dims += (FIRST + (value_dims(row) if FIRST < V.row.latent else row),)
    store_columns(call, piece, softmax, sums, dims, V)


@gluon.jit
def start_tile(buffers: Buffers, turn: gl.tensor, places: Places, exists: gl.tensor, V: gl.constexpr) -> None:
    """Start copying a tile, if it exists. Either way, that counts as one group of copies for a wait."""
    if exists:
        pairs = places.latent.to(gl.pointer_type(gl.uint16))
        for GROUP in gl.static_range(len(buffers.codes)):
            codes = buffers.codes[GROUP].index(turn % SLOTS)
            copy_columns(codes, pairs, places.present, GROUP * V.row.group // 2)
        copy_columns(buffers.rope.index(turn % SLOTS), places.rope, places.present, 0)
    async_copy.commit_group()


@gluon.jit
def load_labels(
    call: Call, piece: Piece, tile: gl.tensor, offset: gl.tensor, entries: gl.tensor, V: gl.constexpr
) -> Labels:
    places = locate(call, piece, tile, offset, entries, V)
    return Labels(position=places.position, scales=load_scales(places, V))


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
    return restore.reshape([V.block_m])


@gluon.jit
def scores_of(buffers: Buffers, turn: gl.tensor, labels: Labels, restore: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Each group is widened while the product before it runs."""
    zeros = gl.zeros([V.block_n, V.block_m], gl.float32, product_layout(V.block_m))
    q_rope = buffers.q_rope.index(only_slot(turn)).permute((1, 0))
    coming = warpgroup_mma(buffers.rope.index(turn % SLOTS), q_rope, zeros, use_acc=False, is_async=True)
    scores = zeros
    factor = gl.full_like(zeros, 1.0)
    for GROUP in gl.static_range(len(buffers.codes)):
        keys = keys_of(buffers.codes[GROUP].index(turn % SLOTS), V)
        q = buffers.q.index(only_slot(turn)).slice(GROUP * V.row.group, V.row.group, dim=1).permute((1, 0))
        following = warpgroup_mma(keys, q, zeros, use_acc=False, is_async=True)
        scores += warpgroup_mma_wait(1, deps=[coming]) * factor
        coming = following
        # The sum makes an infinite scale NaN, like its product with a code of 0. A score of -inf would hide the key.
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
    for GROUP in gl.static_range(len(sums)):
        if GROUP < len(buffers.codes):
            values = values_of(buffers.codes[GROUP].index(turn % SLOTS), V)
        else:
            values = buffers.rope.index(turn % SLOTS).permute((1, 0))
        rescaled = sums[GROUP] * rescale
        if GROUP > 0:
            added += (warpgroup_mma_wait(0, deps=[coming]),)
        coming = warpgroup_mma(values, buffers.weights[GROUP].index(only_slot(turn)), rescaled, is_async=True)
    return added + (warpgroup_mma_wait(0, deps=[coming]),)
