"""Pure functions from a cache's shape and a GPU to launch configurations. The constants come from sweeps on an H100.

Grids never depend on the rows' lengths, so one graph serves them all.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from .._call.page_ranks import RANKS
from .._common.dims import Dim
from .._common.gpu import Gpu
from .._common.integers import ceil_div, next_power_of_two
from .state import INDEX_BLOCK, Shape

STORED_ELEMENTS = 4096  # One program stores this many elements of k, and of v.
MAX_PARTIAL_LSES = 4096  # Every ranking program sums all those of a tile of query rows.
MAX_QUERY_ROWS = 16  # A scoring program takes a tile of at most this many.
RANKED_PAGES = 512  # One program ranks this many pages.
LOCAL_RANKS = 64  # A program counts this many ranks by itself: see `add_to_histogram`.
FETCHING_PROGRAMS = 256  # 32 already fill the bus.


@dataclass(frozen=True)
class ResidentConfig:
    """The compile-time constants of the resident cache's kernels, which know it as `V`."""

    dim: Dim
    page_size: int  # A ring has 0.
    block: int  # This many tokens form a block of the index.
    dependent_launch: bool
    aligned: bool = False  # The rows of the new keys and values are aligned.
    rows: int = 1  # A tile has this many query rows.
    parts: int = 1  # This is a power of two, and at least the number of programs that score one tile.
    chunk: int = 1  # A program takes this many channels, pages or elements at a time, depending on its kernel.
    scan: int = 1  # A program counts this many ranks at a time.
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # Left to itself, ptxas spills the storing kernel to stay within 96.


class Step(NamedTuple):
    """The configuration and the grid of one launch."""

    config: ResidentConfig
    programs: int


class Choosing(NamedTuple):
    score: Step
    rank: Step
    listing: Step
    parts: int  # This many programs score one tile of query rows.
    padded_pages: int  # A KV row's indexed pages are rounded up to whole programs.
    scores: int  # These four count the elements of the scratch tensors.
    partial_lse: int
    ranks: int
    histogram: int


class Fetching(NamedTuple):
    place: Step
    fetch: Step
    parts: int  # This many programs copy the pages of one KV row.


def _config(shape: Shape, gpu: Gpu) -> ResidentConfig:
    return ResidentConfig(
        dim=Dim.padded(shape.head_dim),
        page_size=0 if shape.ring else shape.page_size,
        block=shape.block,
        dependent_launch=gpu.uses_dependent_launch,
    )


def storing(shape: Shape, gpu: Gpu, aligned: bool) -> Step:
    """Plan the kernel that appends. A launch takes this many programs for each block that its tokens may touch."""
    config = _config(shape, gpu)
    chunk = min(STORED_ELEMENTS // shape.block, config.dim.tile)
    config = replace(config, aligned=aligned, chunk=chunk, registers=255)
    return Step(config, shape.kv_rows * ceil_div(shape.head_dim, chunk))


def choosing(shape: Shape, gpu: Gpu, heads: int, queries: int) -> Choosing:
    """Plan the three kernels that score the pages, rank them and list the chosen ones."""
    config = _config(shape, gpu)
    query_rows = heads // shape.kv_heads * queries
    rows = min(next_power_of_two(query_rows), MAX_QUERY_ROWS)
    tiles = shape.kv_rows * ceil_div(query_rows, rows)

    # Each tile's blocks are shared out among as many programs as the GPU can run at once.
    warps = shape.block // INDEX_BLOCK
    # The registers of this many warps fit in a multiprocessor.
    resident_warps = 12 if config.dim.tile * max(rows, 8) <= 1024 else 8
    parts_that_fit = max(resident_warps * gpu.multiprocessors // (warps * tiles), 1)
    parts = min(parts_that_fit, MAX_PARTIAL_LSES // rows, shape.blocks)

    # Each listing program counts all the pages before its own, so there must be few programs.
    pages = shape.blocks * shape.block // shape.page_size
    listed_pages = 1024 if pages <= 2**14 else 4096
    padded_pages = ceil_div(pages, listed_pages) * listed_pages

    score = replace(config, rows=rows, warps=warps, stages=3)
    rank = replace(config, rows=rows, parts=max(next_power_of_two(parts), 128), chunk=RANKED_PAGES, scan=LOCAL_RANKS)
    listing = replace(config, chunk=listed_pages, scan=4 * listed_pages, warps=listed_pages // 256)
    return Choosing(
        score=Step(score, tiles * parts),
        rank=Step(rank, shape.kv_rows * padded_pages // RANKED_PAGES),
        listing=Step(listing, shape.kv_rows * (padded_pages // listed_pages + 1)),
        parts=parts,
        padded_pages=padded_pages,
        scores=tiles * padded_pages * rows,
        partial_lse=tiles * parts * rows,
        ranks=shape.kv_rows * padded_pages,
        histogram=shape.kv_rows * RANKS,
    )


def fetching(shape: Shape, gpu: Gpu) -> Fetching:
    """Plan the two kernels that give the missing pages a frame, and copy them into it."""
    config = _config(shape, gpu)
    parts = min(ceil_div(FETCHING_PROGRAMS, shape.kv_rows), shape.table_width)
    return Fetching(
        place=Step(replace(config, chunk=512, warps=16), shape.kv_rows),
        fetch=Step(replace(config, chunk=2048), shape.kv_rows * parts),
        parts=parts,
    )


def attention_splits(shape: Shape, gpu: Gpu) -> int:
    """Return `num_splits` for the paged attention, or 0 to leave it to that kernel's plan.

    All KV rows read about as many tokens, so while there are few, a fixed grid beats sharing out their work.
    """
    return gpu.multiprocessors // shape.kv_rows if 0 < 4 * shape.kv_rows <= gpu.multiprocessors else 0
