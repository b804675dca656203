"""Adding a chunk's terms to the keys' sums in a fixed order.

The terms are sorted by key and cut into *stretches* of `V.stretch`, so the work is even however often a key is listed.
A key's last term in a stretch adds the key's total there to the sums. But the total of a stretch's last key, which may
go on in the next, is a *carry*, and a second kernel adds those. Each kernel adds to a sum at most once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .lists import NO_KEY


class Sorted(NamedTuple):
    keys: tl.tensor  # In ascending order.
    carries: tl.tensor  # [stretches, dim], in fp32.
    sums: tl.tensor
    stretches: tl.tensor


@triton.jit
def tile_of_block(V: tl.constexpr) -> tl.tuple:
    """Return the stretches that this block takes side by side, and its columns."""
    SLICES: tl.constexpr = (V.dim + V.block_d - 1) // V.block_d
    stretch = (tl.program_id(0) // SLICES).to(tl.int64) * V.block_m + tl.arange(0, V.block_m)
    return stretch[:, None], (tl.program_id(0) % SLICES * V.block_d + tl.arange(0, V.block_d))[None, :]


@triton.jit
def add_to_sums(
    job: Sorted, key: tl.tensor, column: tl.tensor, total: tl.tensor, wanted: tl.tensor, V: tl.constexpr
) -> None:
    """Nothing else adds to these sums now. The addition is atomic only so that the block need not wait for a load."""
    pointers = job.sums + key.to(tl.int64) * V.dim + column
    tl.atomic_add(pointers, total, wanted & (key != NO_KEY) & (column < V.dim), sem="relaxed")


@triton.jit
def hydra_add_sparse_terms(job: Sorted, terms: tl.tensor, slots: tl.tensor, V: tl.constexpr) -> None:
    """`slots` has the row of `terms` for each of the sorted keys."""
    stretch, column = tile_of_block(V)
    live = stretch < job.stretches
    first = stretch * V.stretch
    key = tl.load(job.keys + first, live, NO_KEY)
    slot = tl.load(slots + first, live, 0)
    total = tl.zeros([V.block_m, V.block_d], tl.float32)
    for step in range(1, V.stretch + 1):
        goes_on = live & (step < V.stretch)
        next_key = tl.load(job.keys + first + step, goes_on, NO_KEY)
        next_slot = tl.load(slots + first + step, goes_on, 0)
        total += tl.load(terms + slot * V.dim + column, (key != NO_KEY) & (column < V.dim), 0).to(tl.float32)
        ends = goes_on & (next_key != key)
        add_to_sums(job, key, column, total, ends, V)
        total = tl.where(ends, 0.0, total)
        key = next_key
        slot = next_slot
    tl.store(job.carries + stretch * V.dim + column, total, live & (column < V.dim))


@triton.jit
def key_of_carry(job: Sorted, stretch: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.load(job.keys + (stretch + 1) * V.stretch - 1, (stretch >= 0) & (stretch < job.stretches), NO_KEY)


@triton.jit
def hydra_add_sparse_carries(job: Sorted, V: tl.constexpr) -> None:
    """The first carry of a key collects the others, which follow it."""
    stretch, column = tile_of_block(V)
    key = key_of_carry(job, stretch, V)
    leads = (key != NO_KEY) & (key != key_of_carry(job, stretch - 1, V))
    total = tl.zeros([V.block_m, V.block_d], tl.float32)
    ahead = 0
    wanted = leads
    while tl.max(wanted.to(tl.int32)) > 0:
        total += tl.load(job.carries + (stretch + ahead) * V.dim + column, wanted & (column < V.dim), 0)
        ahead += 1
        wanted &= key_of_carry(job, stretch + ahead, V) == key
    add_to_sums(job, key, column, total, leads, V)
