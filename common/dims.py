"""How a head dim lies in a kernel's tiles."""

from __future__ import annotations

from dataclasses import dataclass

from .integers import next_power_of_two

# Tensor cores sum over at least this many elements.
MIN_TILE = 16


@dataclass(frozen=True)
class Dim:
    """A head dim, cut into parts of one tile each. Queries and keys share one, and values have their own."""

    size: int
    tile: int
    parts: int = 1
    dense: bool = True  # A token's elements are adjacent in memory.

    @staticmethod
    def padded(size: int, least: int = MIN_TILE) -> Dim:
        """Return the dim in a single tile, of at least `least` elements."""
        return Dim(size, max(next_power_of_two(size), least))
