"""The portable kernel that turns the factors into gradients."""

import triton
import triton.language as tl

from ..._common.device.numerics import dot, narrow
from .lists import NO_KEY, Chunk, Targets, first_slot, heads_of, slice_of


@triton.jit
def add_terms(
    targets: Targets, terms: tl.tensor, key: tl.tensor, slot: tl.tensor, column: tl.tensor, V: tl.constexpr
) -> None:
    """Add a tile of terms to their keys' sums, or write them to their slots in `[items * slots]`."""
    wanted = (key != NO_KEY)[:, None] & (column < V.dim)
    if targets.terms is None:
        tl.atomic_add(targets.sums + key.to(tl.int64)[:, None] * V.dim + column, terms, wanted, sem="relaxed")
    else:
        tl.store(targets.terms + slot[:, None] * V.dim + column, narrow(terms, targets.terms.dtype.element_ty), wanted)


@triton.jit
def hydra_sparse_products(chunk: Chunk, targets: Targets, V: tl.constexpr) -> None:
    """Hold a slice of an item's queries and of their output's gradient, and sweep over its keys."""
    item, first_column = slice_of(chunk, targets, tl.program_id(0), V)
    column = (first_column + tl.arange(0, V.block_d))[None, :]
    member = tl.arange(0, V.members)
    row, live = heads_of(chunk, item, member, V)
    inside = live[:, None] & (column < V.dim)
    q = tl.load(chunk.q + row[:, None] * V.dim + column, inside, 0)
    grad_out = tl.load(chunk.grad_out + row[:, None] * V.value_dim + column, inside & (column < V.value_dim), 0)
    grad_q = tl.zeros([V.members, V.block_d], tl.float32)
    for start in range(0, tl.load(chunk.ends + item), V.block_n):
        slot = first_slot(chunk, item) + start + tl.arange(0, V.block_n)
        key = tl.load(chunk.keys + slot)
        factors = chunk.factors + slot[:, None] * (2 * V.members) + member[None, :]
        grad_scores = tl.load(factors)
        weights = tl.load(factors + V.members)
        kv = tl.load(
            chunk.kv + key.to(tl.int64)[:, None] * V.dim + column, (key != NO_KEY)[:, None] & (column < V.dim), 0
        )
        grad_q = dot(tl.trans(grad_scores), kv, grad_q, V.precision)
        terms = dot(grad_scores, q, None, V.precision) * chunk.scale
        add_terms(targets, dot(weights, grad_out, terms, V.precision), key, slot, column, V)
    rounded = narrow(grad_q * chunk.scale, targets.grad_q.dtype.element_ty)
    tl.store(targets.grad_q + row[:, None] * V.dim + column, rounded, inside)
