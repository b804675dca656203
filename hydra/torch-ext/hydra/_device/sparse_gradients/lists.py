"""What the kernels know of a chunk, and the kernel that begins it."""

from typing import NamedTuple

import triton
import triton.language as tl

# A list has this in place of an index that names no key. It sorts after every key.
NO_KEY = tl.constexpr(2**31 - 1)
# A list is padded to a multiple of this many slots, which every tile of keys divides.
STEP = tl.constexpr(128)
LISTED_AT_ONCE = tl.constexpr(1024)
DELTA_COLUMNS = tl.constexpr(64)


class Chunk(NamedTuple):
    """All tensors are contiguous."""

    q: tl.tensor
    kv: tl.tensor
    grad_out: tl.tensor
    lse: tl.tensor
    delta: tl.tensor
    keys: tl.tensor  # [items, slots]
    ends: tl.tensor  # [items]. No key lies in a later slot, and no factors are written there. A multiple of `STEP`.
    factors: tl.tensor  # [items, slots, 2, members]. The scores' gradients come first, and lack the scale.
    items: tl.tensor
    slots: tl.tensor
    heads: tl.tensor
    scale: tl.tensor


class Indices(NamedTuple):
    pointer: tl.tensor
    query_stride: tl.tensor
    slot_stride: tl.tensor
    listed: tl.tensor
    limit: tl.tensor  # The number of keys.
    to_be_sorted: tl.tensor  # Whether the host sorts each list, which brings its keys to the front.


class Targets(NamedTuple):
    """What the kernels of products write, and the order of their blocks."""

    grad_q: tl.tensor
    sums: tl.tensor  # [keys, dim] in fp32, or None if the terms are written out.
    terms: tl.tensor  # [items, slots, dim], or None.
    section: tl.tensor  # So many items take one slice before any of them takes the next.


@triton.jit
def heads_of(chunk: Chunk, item: tl.tensor, member: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return these members' rows in `[queries * heads]`, and whether each is a real head."""
    teams = (chunk.heads + (V.members - 1)) // V.members
    head = item % teams * V.members + member
    return (item // teams).to(tl.int64) * chunk.heads + head, head < chunk.heads


@triton.jit
def first_slot(chunk: Chunk, item: tl.tensor) -> tl.tensor:
    """Return where an item starts in `[items * slots]`."""
    return item.to(tl.int64) * chunk.slots


@triton.jit
def slice_of(chunk: Chunk, targets: Targets, block: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return the item that a block of products takes, and its slice's first column."""
    SLICES: tl.constexpr = (V.dim + V.block_d - 1) // V.block_d
    first = block // (targets.section * SLICES) * targets.section
    size = tl.minimum(targets.section, chunk.items - first)
    rest = block - first * SLICES
    return first + rest % size, rest // size * V.block_d


@triton.jit
def hydra_begin_sparse_backward(
    chunk: Chunk, indices: Indices, out: tl.tensor, grad_lse: tl.tensor, V: tl.constexpr
) -> None:
    """Write an item's list of keys, its end and its `delta`."""
    item = tl.program_id(0)
    query = item // tl.cdiv(chunk.heads, V.members)
    given = indices.pointer + query.to(tl.int64) * indices.query_stride
    end = 0
    count = 0
    for first in range(0, chunk.slots, LISTED_AT_ONCE):
        slot = first + tl.arange(0, LISTED_AT_ONCE)
        index = tl.load(given + slot.to(tl.int64) * indices.slot_stride, slot < indices.listed, -1)
        present = (index >= 0) & (index < indices.limit)
        key = tl.where(present, index.to(tl.int32), NO_KEY)
        tl.store(chunk.keys + first_slot(chunk, item) + slot, key, slot < chunk.slots)
        end = tl.maximum(end, tl.max(tl.where(present, slot + 1, 0)))
        count += tl.sum(present.to(tl.int32))
    tl.store(chunk.ends + item, tl.cdiv(tl.where(indices.to_be_sorted != 0, count, end), STEP) * STEP)

    row, live = heads_of(chunk, item, tl.arange(0, V.members), V)
    products = tl.zeros([V.members, DELTA_COLUMNS], tl.float32)
    for first in range(0, V.value_dim, DELTA_COLUMNS):
        column = first + tl.arange(0, DELTA_COLUMNS)
        offset = row[:, None] * V.value_dim + column
        inside = live[:, None] & (column < V.value_dim)
        grad_out = tl.load(chunk.grad_out + offset, inside, 0)
        products += tl.load(out + offset, inside, 0).to(tl.float32) * grad_out.to(tl.float32)
    delta = tl.sum(products, 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + row, live, 0)
    tl.store(chunk.delta + row, delta, live)
