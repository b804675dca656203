"""What the plan is a function of. The number of keys is left out, because it changes with every token."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from .._call.arguments import Options
from .._call.scalars import FLOAT32_MIN
from .._common.dims import Dim
from .._common.integers import ceil_div

# Up to this many rows per KV head, one tile holds them all and the kernel is bound by memory.
MAX_DECODE_ROWS = 64
# The longest sequence is a property of the batch, so a plan that must not depend on it assumes one of this length.
LONG_PROMPT = 1024
# The heads that run side by side may read this much again and again. More would not stay in the L2.
SECTION_BYTES = 2**24
# Within a window of this many keys, rows differ too little for shares to pay.
MAX_SHORT_WINDOW = 1024
# Tiles of at least this many dims all lie alike in shared memory. Each narrower width has a layout of its own.
FULL_SWIZZLE = 64


class Layout(IntEnum):
    """What a compiled kernel may assume about a tensor. Each level includes the promises of those before it."""

    UNALIGNED = 0
    BASE_ALIGNED = 1  # The address is a multiple of 16 bytes.
    ROWS_ALIGNED = 2  # So is every row's, and rows are dense, with a multiple of 8 elements.
    MAPPABLE = 3  # No stride is 0, so a tensor map can describe it.


class MaskForm(NamedTuple):
    """What the plan knows of an `attn_mask`."""

    element_size: int  # This is 1 for bools. Any other mask is a bias.
    contiguous: bool  # A query's entries lie side by side.
    aligned: bool  # Every tile of keys lies in aligned pieces of 16 entries.


def _dim_beside(size: int, other: int) -> Dim:
    """Return a dim whose tile has the same layout as the other dim's.

    If tiles of two layouts take turns in the same shared memory, ptxas 12.8 can give a product a broken descriptor.
    """
    return Dim.padded(size, least=min(Dim.padded(other).tile, FULL_SWIZZLE))


class Problem(NamedTuple):
    batch: int
    heads: int
    queries: int  # This is the most in one sequence. In a packed batch it is a hint, and some may have more.
    head_dim: int
    value_dim: int
    kv_heads: int
    element_size: int  # This is q's, which an FP8 cache does not share.
    tf32: bool
    q_layout: Layout
    kv_layout: Layout
    options: Options
    indirect: bool  # It takes a read on the device to know where a sequence lies.
    packed: int  # This counts q's tokens if the sequences are packed, and is 0 otherwise.
    page_size: int  # 0 means no pages.
    fp8: bool
    fp8_q: bool = False  # The queries are in e4m3 too. The kernels get them widened to bf16.
    attn_mask: MaskForm | None = None
    alibi: bool = False
    prompt: bool = False  # There is no cache of earlier keys, so they are never split.
    divided: bool = False  # The decoding kernel takes a packed batch's single queries, and a work list all others.

    @property
    def sequences(self) -> int:
        """The number of sequences of keys: one for each batch row and KV head."""
        return self.batch * self.kv_heads

    @property
    def tokens(self) -> int:
        """The length of q's token dim."""
        return self.packed or self.queries

    @property
    def all_rows(self) -> int:
        """The number of q's rows, over all sequences and heads."""
        return (self.packed or self.batch * self.queries) * self.heads

    @property
    def served(self) -> bool:
        """Whether it is a server's batch, whose size changes with every step. That must not compile anything."""
        return bool(self.packed or self.page_size)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def rows(self) -> int:
        """The number of q's rows that read one sequence of keys."""
        return self.group * self.queries

    @property
    def max_visible_keys(self) -> int:
        """The most keys that a query can see."""
        options = self.options
        windowed = options.sink_tokens + options.window_left + 1 + options.window_right
        return min(windowed, options.attention_chunk or windowed)

    @property
    def has_short_window(self) -> bool:
        """Whether the rows see so few keys that they differ little, and have few splits. Sweep: `shares`."""
        return self.max_visible_keys <= MAX_SHORT_WINDOW

    def items(self, tile_rows: int) -> int:
        """Count the tiles of rows over all sequences and KV heads. In a packed batch, some of them are empty."""
        if self.packed:
            return (self.packed * self.group // tile_rows + self.batch) * self.kv_heads
        return self.sequences * ceil_div(self.rows, tile_rows)

    def head_tiles(self, tokens: int, tile: int) -> int:
        """Count one head's tiles of these tokens. In a packed batch, some of them are empty."""
        return tokens // tile + self.batch if self.packed else self.batch * ceil_div(tokens, tile)

    def section(self, kv_head_bytes: int) -> int:
        """Return how many query heads may run side by side while their keys and values stay in the L2."""
        return max(SECTION_BYTES // kv_head_bytes, 1) * self.group

    @property
    def qk(self) -> Dim:
        return _dim_beside(self.head_dim, other=self.value_dim)

    @property
    def v(self) -> Dim:
        return _dim_beside(self.value_dim, other=self.head_dim)

    @property
    def block_d(self) -> int:
        """The width of the wider tile, which is what the tuning rules go by."""
        return Dim.padded(max(self.head_dim, self.value_dim)).tile

    @property
    def row_bytes(self) -> int:
        return self.block_d * self.element_size

    @property
    def has_prescale(self) -> bool:
        """Whether products are scaled before they become scores: see `_device.scores.Scoring`."""
        return bool(self.options.softcap) or self.options.softmax_scale < FLOAT32_MIN or self.fp8

    @property
    def prescale(self) -> float:
        options = self.options
        return options.softmax_scale * options.k_scale / (options.softcap or 1.0) if self.has_prescale else 1.0

    @property
    def mask_aligned(self) -> bool:
        return self.attn_mask is not None and self.attn_mask.aligned

    @property
    def changes_scores(self) -> bool:
        """Whether an option costs instructions for every score."""
        return bool(self.attn_mask or self.alibi or self.options.dropout_p or self.options.softcap)

    @property
    def has_bias(self) -> bool:
        return self.alibi or (self.attn_mask is not None and self.attn_mask.element_size > 1)

    @property
    def score_scale(self) -> float:
        return 1.0 if self.has_bias else self.product_scale

    @property
    def product_scale(self) -> float:
        """What turns a capped product into a logit."""
        options = self.options
        return float(options.softcap or (1.0 if self.has_prescale else options.softmax_scale))

    @property
    def full_fp32(self) -> bool:
        return self.element_size == 4 and not self.tf32
