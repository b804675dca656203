"""What the plan is a function of. The number of keys is left out, because it changes with every token."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from ._arguments import Options
from ._scalars import FLOAT32_MIN


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # bytes that one block may use
    bandwidth: float = 0.0  # bytes per second, or 0 if unknown


class Layout(IntEnum):
    """What a compiled kernel may assume about a tensor. Each level includes the promises of those before it."""

    UNALIGNED = 0
    BASE_ALIGNED = 1  # The address is a multiple of 16 bytes.
    ROWS_ALIGNED = 2  # So is every row's, and rows are dense.
    MAPPABLE = 3  # No stride is 0, so a tensor map can describe it.


class Problem(NamedTuple):
    batch: int
    heads: int
    queries: int  # the most in one sequence; in a packed batch, some may have more
    head_dim: int
    kv_heads: int
    element_size: int  # of q
    tf32: bool
    q_layout: Layout
    kv_layout: Layout
    options: Options
    indirect: bool  # where sequences lie is read on the device
    packed: int  # q's tokens if the sequences are packed, else 0
    page_size: int  # 0: no pages
    fp8: bool

    @property
    def sequences(self) -> int:
        return self.batch * self.kv_heads

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def rows(self) -> int:
        """Of q, for each KV head."""
        return self.group * self.queries

    @property
    def reach(self) -> int:
        """The most keys that a query can see."""
        return self.options.pinned + self.options.behind + 1 + self.options.ahead

    def items(self, tile_rows: int) -> int:
        """Tiles of rows, over all sequences and KV heads. For a packed batch, it counts some that are empty."""
        if self.packed:
            return (self.packed * self.group // tile_rows + self.batch) * self.kv_heads
        return self.sequences * ceil_div(self.rows, tile_rows)

    @property
    def block_d(self) -> int:
        return max(power_of_two(self.head_dim), 16)

    @property
    def row_bytes(self) -> int:
        return self.block_d * self.element_size

    @property
    def has_gain(self) -> bool:
        """See `_device.softmax.score`."""
        return bool(self.options.softcap) or self.options.scale < FLOAT32_MIN or self.fp8

    @property
    def full_fp32(self) -> bool:
        return self.element_size == 4 and not self.tf32


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest that is at least `n`."""
    return 1 << (n - 1).bit_length()
