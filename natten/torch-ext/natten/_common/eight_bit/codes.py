# Generated from common/eight_bit/codes.py by `scripts/run sync`. Edit that file, not this one.
"""Where the codes and their scales lie in memory, as the kernels see it. All tensors are contiguous."""

from typing import NamedTuple

import triton.language as tl

from . import formats

TILE = tl.constexpr(formats.TILE)
ROWS = tl.constexpr(formats.ROWS)
CONSUMERS = tl.constexpr(formats.CONSUMERS)
MIN_SCALE = tl.constexpr(formats.MIN_SCALE)


class Basis(NamedTuple):
    """What a first small launch prepares for the others."""

    centres: tl.tensor  # fp32 `[sequences, dim]`, where each KV head counts as a sequence.
    rotation: tl.tensor  # bf16 `[dim, dim]`
    counter: tl.tensor  # An int32 of 0, for attention's `Queue`.


class Codes(NamedTuple):
    q: tl.tensor  # int8 `[rows, dim]`
    k: tl.tensor  # int8 `[tiles, TILE, dim]`
    v: tl.tensor  # e4m3 `[tiles, dim, TILE]`, since 8-bit factors must be contiguous along the sum: see `transposed`.


class Scales(NamedTuple):
    """They are all fp32.

    A token's own scale is NaN if it is not finite. A key's is 0 if it is hidden, and negated if it is not centred.
    """

    of_queries: tl.tensor  # `[rows]`. Each includes all other factors of a score in base 2, but for the key's.
    shifts: tl.tensor  # `[rows]`, in base 2.
    of_tiles: tl.tensor  # `[tiles, 2]`, for the keys and the values. It is -1 for irregular ones.
    of_keys: tl.tensor  # `[tiles, 2, TILE]`, the same for each token.


class Targets(NamedTuple):
    """What the passes before attention write."""

    basis: Basis
    codes: Codes
    scales: Scales
