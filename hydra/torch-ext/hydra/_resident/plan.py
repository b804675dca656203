"""Pure functions from a cache's shape and a GPU to launch configurations. The constants come from sweeps on an H100.

Grids never depend on the rows' lengths, so one graph serves them all.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from .._problem import Gpu, ceil_div, power_of_two
from .state import INDEX_BLOCK, RANKS, Shape

STORED_ELEMENTS = 4096  # by one program
MAX_TOTALS = 4096  # of one tile of rows, which every ranking program sums
RANKED_PAGES = 512  # by one program
TALLIED_RANKS = 64  # see `choose.tally`
FETCHING_PROGRAMS = 256  # 32 already fill the bus.


@dataclass(frozen=True)
class Variant:
    head_dim: int
    block_d: int
    page_size: int
    block: int
    dependent_launch: bool
    aligned: bool = False  # the new keys and values
    rows: int = 1  # of q, in a tile
    parts: int = 1  # at least the programs that score a tile
    chunk: int = 1  # of whatever a program works through
    scan: int = 1  # ranks that it counts at a time
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # Left to itself, ptxas spills the storing kernel to stay within 96.


class Step(NamedTuple):
    variant: Variant
    programs: int
    numbers: tuple[int, ...]  # the kernel's last arguments


class Choosing(NamedTuple):
    score: Step
    rank: Step
    listing: Step
    scratch: tuple[int, ...]  # elements of scores, totals, ranks and counts


def _variant(shape: Shape, gpu: Gpu) -> Variant:
    block_d = max(power_of_two(shape.head_dim), 16)
    return Variant(shape.head_dim, block_d, 0 if shape.ring else shape.page_size, shape.block, gpu.capability == (9, 0))


def storing(shape: Shape, gpu: Gpu, aligned: bool) -> Step:
    """Its programs are those for each block of tokens."""
    variant = _variant(shape, gpu)
    chunk, window = min(STORED_ELEMENTS // shape.block, variant.block_d), shape.budget - shape.sinks
    numbers = shape.kv_heads, shape.max_tokens, shape.sinks, window, shape.slots, shape.blocks
    variant = replace(variant, aligned=aligned, chunk=chunk, registers=255)
    return Step(variant, shape.streams * ceil_div(shape.head_dim, chunk), numbers)


def choosing(shape: Shape, gpu: Gpu, heads: int, queries: int) -> Choosing:
    variant, group = _variant(shape, gpu), heads // shape.kv_heads
    count, warps = group * queries, shape.block // INDEX_BLOCK
    rows, pages = min(power_of_two(count), 16), shape.blocks * shape.block // shape.page_size
    items = shape.streams * ceil_div(count, rows)
    resident = 12 if variant.block_d * max(rows, 8) <= 1024 else 8  # warps whose registers fit a multiprocessor
    parts = min(max(resident * gpu.multiprocessors // (warps * items), 1), MAX_TOTALS // rows, shape.blocks)
    # Each listing program counts all the pages before its own, so there must be few.
    listed = 1024 if pages <= 2**14 else 4096
    room = ceil_div(pages, listed) * listed
    sizes = room, shape.kv_heads, shape.max_tokens, shape.budget, shape.sinks, shape.recent
    score = replace(variant, rows=rows, warps=warps, stages=3)
    rank = replace(variant, rows=rows, parts=max(power_of_two(parts), 128), chunk=RANKED_PAGES, scan=TALLIED_RANKS)
    listing = replace(variant, chunk=listed, scan=4 * listed, warps=listed // 256)
    return Choosing(
        Step(score, items * parts, (group, shape.blocks, count, parts, *sizes)),
        Step(rank, shape.streams * room // RANKED_PAGES, (count, parts, *sizes)),
        Step(listing, shape.streams * (room // listed + 1), (shape.pages, shape.width, *sizes)),
        (items * room * rows, items * parts * rows, shape.streams * room, shape.streams * RANKS),
    )


def fetching(shape: Shape, gpu: Gpu) -> tuple[Step, Step]:
    """Placing the missing pages, and copying them."""
    variant, parts = _variant(shape, gpu), min(ceil_div(FETCHING_PROGRAMS, shape.streams), shape.width)
    return (
        Step(replace(variant, chunk=512, warps=16), shape.streams, (shape.width, shape.frames)),
        Step(replace(variant, chunk=2048), shape.streams * parts, (shape.width, parts)),
    )


def attention_splits(shape: Shape, gpu: Gpu) -> int:
    """All streams read about as many tokens, so while there are few, a fixed grid beats sharing out their work."""
    return gpu.multiprocessors // shape.streams if 0 < 4 * shape.streams <= gpu.multiprocessors else 0
