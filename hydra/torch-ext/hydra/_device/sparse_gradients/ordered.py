"""Adding a chunk's terms to the keys' sums in a fixed order.

The terms are sorted by key and cut into *stretches* of `V.stretch`, one for each block, so the work is even however
often a key is listed. A block adds each key's total to the sums. But the total of its last key, which may go on in the
next stretch, is a *carry*, and a second kernel adds those. Each kernel adds to a sum at most once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .lists import NO_KEY


class Sorted(NamedTuple):
    keys: tl.tensor  # In ascending order.
    carries: tl.tensor  # [stretches, dim], in fp32.
    sums: tl.tensor


@triton.jit
def add_to_sums(job: Sorted, key: tl.tensor, total: tl.tensor, V: tl.constexpr) -> None:
    """Nothing else adds to these sums now. The addition is atomic only so that the block need not wait for a load."""
    column = tl.arange(0, V.block_d)
    tl.atomic_add(job.sums + key.to(tl.int64) * V.dim + column, total, column < V.dim, sem="relaxed")


@triton.jit
def hydra_add_sparse_terms(job: Sorted, terms: tl.tensor, slots: tl.tensor, V: tl.constexpr) -> None:
    """`slots` has the row of `terms` for each of the sorted keys."""
    stretch = tl.program_id(0).to(tl.int64)
    first = stretch * V.stretch
    key = tl.load(job.keys + first)
    if key != NO_KEY:
        # Four terms at a time fill one vector of sums, so no value changes threads.
        column = tl.max_contiguous(tl.arange(0, V.block_d), 4)
        slot = tl.load(slots + first)
        total = tl.zeros([V.block_d], tl.float32)
        for step in range(V.stretch):
            following = first + tl.minimum(step + 1, V.stretch - 1)
            next_key = tl.load(job.keys + following)
            next_slot = tl.load(slots + following)
            total += tl.load(terms + slot * V.dim + column, (key != NO_KEY) & (column < V.dim), 0).to(tl.float32)
            if next_key != key:
                add_to_sums(job, key, total, V)
                total = tl.zeros([V.block_d], tl.float32)
            key = next_key
            slot = next_slot
        tl.store(job.carries + stretch * V.dim + column, total, column < V.dim)


@triton.jit
def key_of_carry(job: Sorted, stretch: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.load(job.keys + (stretch + 1) * V.stretch - 1, (stretch >= 0) & (stretch < tl.num_programs(0)), NO_KEY)


@triton.jit
def hydra_add_sparse_carries(job: Sorted, V: tl.constexpr) -> None:
    """The first carry of a key collects the others, which follow it."""
    stretch = tl.program_id(0).to(tl.int64)
    key = key_of_carry(job, stretch, V)
    if (key != NO_KEY) & (key != key_of_carry(job, stretch - 1, V)):
        column = tl.arange(0, V.block_d)
        total = tl.zeros([V.block_d], tl.float32)
        while key_of_carry(job, stretch, V) == key:
            total += tl.load(job.carries + stretch * V.dim + column, column < V.dim, 0)
            stretch += 1
        add_to_sums(job, key, total, V)
