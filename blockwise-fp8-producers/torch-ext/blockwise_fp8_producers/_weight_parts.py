"""Cutting a weight into parts, so that only one of them at a time is held in more than 8 bits."""

from __future__ import annotations

from ._layouts import GROUP

CHUNK_ELEMENTS = 2**25


def row_chunks(n: int, k: int, elements: int | None = None) -> list[tuple[slice, slice]]:
    """Return slices of the `n` rows of a matrix that is `k` wide, each with the slice of its scales."""
    step = max((elements or CHUNK_ELEMENTS) // (GROUP * k), 1)
    starts = range(0, -(-n // GROUP), step)
    return [(slice(start * GROUP, (start + step) * GROUP), slice(start, start + step)) for start in starts]
