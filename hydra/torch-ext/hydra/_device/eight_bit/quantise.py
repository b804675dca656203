"""The two passes that make a call's codes: a small one for the centres, and one for all tiles of q, k and v.

Tiles of keys count from a sequence's first key. Only the keys that some query sees are read.
"""

import triton
import triton.language as tl

from ..._common.device.numerics import INTERPRETED
from ..._common.device.ptx import follow_previous_kernel
from ..._common.eight_bit.codes import TILE, Basis, Targets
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
from ..geometry import Interval, Mask, tile_at, visible_keys
from ..memory import ResultShape, View, address, aligned, heads_first_index, load_rows, prefetch_rows
from ..sequences import Batch, Sequence, sequence_at


@triton.jit
def first_tile_of(batch: Batch, sequence: Sequence, kv_head: tl.tensor, kv_heads: tl.tensor) -> tl.tensor:
    """Return the number of a sequence's first tile of codes. Packed tiles are numbered as in `packed_tile`."""
    if batch.cu_seqlens_k is not None:
        return kv_head * (batch.keys // TILE + batch.size) + sequence.first_key // TILE + sequence.row
    else:
        return (sequence.row * kv_heads + kv_head) * tl.cdiv(batch.keys, TILE)


@triton.jit
def seen_keys(sequence: Sequence, mask: Mask) -> Interval:
    """Return the keys that any of a sequence's queries sees."""
    stop = tl.maximum(visible_keys(sequence, sequence.queries - 1, mask).stop, 0)
    stop = tl.where(sequence.queries > 0, stop, 0)
    return Interval(tl.minimum(visible_keys(sequence, 0, mask).start, stop), stop)


@triton.jit
def load_keys(
    x: View, sequence: Sequence, kv_head: tl.tensor, key: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    return load_rows(x, address(x, sequence.cache_row, kv_head, sequence.first_key + key), wanted, DIM)


@triton.jit
def hydra_find_centres(k: View, batch: Batch, mask: Mask, heads: tl.tensor, basis: Basis, V: tl.constexpr) -> None:
    """The first blocks write the rotation, and each of the others a centre."""
    follow_previous_kernel(V)
    if tl.program_id(0) < ROTATION_PARTS:
        store_rotation(tl.program_id(0), basis, V.qk.size)
    else:
        number = tl.program_id(0) - ROTATION_PARTS
        kv_heads = heads // V.group
        sequence = sequence_at(batch, number // kv_heads, V)
        seen = seen_keys(sequence, mask)
        key = sample_positions(seen.start, seen.stop)
        samples = load_keys(aligned(k, V.kv_aligned), sequence, number % kv_heads, key, key < seen.stop, V.qk)
        store_centre(samples, number, basis)


@triton.jit
def hydra_quantise(
    q: View,
    k: View,
    v: View,
    batch: Batch,
    mask: Mask,
    heads: tl.tensor,
    key_blocks: tl.tensor,
    softmax_scale: tl.tensor,
    targets: Targets,
    V: tl.constexpr,
) -> None:
    """The first `key_blocks` blocks take keys, as many take values, and the rest take queries.

    A block takes one tile of up to `V.block_heads` heads, so that it loads the rotation once for all of them.
    """
    follow_previous_kernel(V)
    block = tl.program_id(0)
    if block < key_blocks:
        round_keys(aligned(k, V.kv_aligned), block, batch, mask, heads // V.group, targets, False, V)
    elif block < 2 * key_blocks:
        round_keys(aligned(v, V.kv_aligned), block - key_blocks, batch, mask, heads // V.group, targets, True, V)
    else:
        round_queries(aligned(q, V.q_aligned), block - 2 * key_blocks, batch, heads, softmax_scale, targets, V)


@triton.jit
def share_of(
    block: tl.tensor, starts: tl.tensor, tokens: tl.tensor, batch: Batch, heads: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """Return a block's sequence, its `Interval` of heads, and its tile."""
    runs = tl.cdiv(heads, V.block_heads)
    row, run, tile = tile_at(block, starts, batch.size, tokens, runs, runs, PER_TOKEN=1, BLOCK=TILE, LATE_FIRST=False)
    first = run * V.block_heads
    return sequence_at(batch, row, V), Interval(first, tl.minimum(first + V.block_heads, heads)), tile


@triton.jit
def round_keys(
    x: View,
    block: tl.tensor,
    batch: Batch,
    mask: Mask,
    kv_heads: tl.tensor,
    targets: Targets,
    OF_VALUES: tl.constexpr,
    V: tl.constexpr,
) -> None:
    sequence, own, tile = share_of(block, batch.cu_seqlens_k, batch.keys, batch, kv_heads, V)
    seen = seen_keys(sequence, mask)
    if (tile >= seen.start // TILE) & (tile * TILE < seen.stop):
        key = tile * TILE + tl.arange(0, TILE)
        present = (key >= seen.start) & (key < seen.stop)
        rotation = load_rotation(targets.basis, V.qk.size)
        for step in range(own.stop - own.start):
            kv_head = own.start + step
            number = first_tile_of(batch, sequence, kv_head, kv_heads) + tile
            if V.kv_aligned and not INTERPRETED:
                following = address(x, sequence.cache_row, kv_head + 1, sequence.first_key + key)
                prefetch_rows(following, present & (kv_head + 1 < own.stop), V.v if OF_VALUES else V.qk)
            if OF_VALUES:
                store_values(load_keys(x, sequence, kv_head, key, present, V.v), number, targets)
            else:
                keys = load_keys(x, sequence, kv_head, key, present, V.qk)
                store_keys(keys, sequence.row * kv_heads + kv_head, rotation, present, None, number, targets)


@triton.jit
def round_queries(
    q: View, block: tl.tensor, batch: Batch, heads: tl.tensor, scale: tl.tensor, targets: Targets, V: tl.constexpr
) -> None:
    sequence, own, tile = share_of(block, batch.cu_seqlens_q, batch.tokens, batch, heads, V)
    if (tile >= 0) & (tile * TILE < sequence.queries):
        first = sequence.first_query + tile * TILE
        token = first + tl.arange(0, TILE)
        live = tile * TILE + tl.arange(0, TILE) < sequence.queries
        rotation = load_rotation(targets.basis, V.qk.size)
        for step in range(own.stop - own.start):
            head = own.start + step
            if V.q_aligned and not INTERPRETED:
                prefetch_rows(address(q, sequence.outer, head + 1, token), live & (head + 1 < own.stop), V.qk)
            store_queries(
                q=load_rows(q, address(q, sequence.outer, head, token), live, V.qk),
                centre=(sequence.row * heads + head) // V.group,
                rotation=rotation,
                scale=scale,
                row=heads_first_index(sequence.outer, head, first, ResultShape(heads=heads, tokens=batch.tokens)),
                live=live,
                targets=targets,
            )
