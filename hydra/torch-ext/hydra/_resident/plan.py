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

STORED_ELEMENTS = 4096  # by one program
MAX_TOTALS = 4096  # of one tile of rows, which every ranking program sums
RANKED_PAGES = 512  # by one program
TALLIED_RANKS = 64  # see `choose.tally`
FETCHING_PROGRAMS = 256  # 32 already fill the bus.


@dataclass(frozen=True)
class ResidentConfig:
    dim: Dim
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
    config: ResidentConfig
    programs: int


class Choosing(NamedTuple):
    score: Step
    rank: Step
    listing: Step
    parts: int  # The programs that score one tile of rows.
    room: int  # The pages of a stream, rounded up to whole programs.
    scores: int  # These four count the elements of the scratch tensors.
    totals: int
    ranks: int
    counts: int


class Fetching(NamedTuple):
    place: Step
    fetch: Step
    parts: int  # The programs that copy one stream's pages.


def _config(shape: Shape, gpu: Gpu) -> ResidentConfig:
    return ResidentConfig(
        dim=Dim.padded(shape.head_dim),
        page_size=0 if shape.ring else shape.page_size,
        block=shape.block,
        dependent_launch=gpu.uses_dependent_launch,
    )


def storing(shape: Shape, gpu: Gpu, aligned: bool) -> Step:
    """Its programs are those for each block of tokens."""
    config = _config(shape, gpu)
    chunk = min(STORED_ELEMENTS // shape.block, config.dim.tile)
    config = replace(config, aligned=aligned, chunk=chunk, registers=255)
    return Step(config, shape.streams * ceil_div(shape.head_dim, chunk))


def choosing(shape: Shape, gpu: Gpu, heads: int, queries: int) -> Choosing:
    config, group = _config(shape, gpu), heads // shape.kv_heads
    count, warps = group * queries, shape.block // INDEX_BLOCK
    rows, pages = min(next_power_of_two(count), 16), shape.blocks * shape.block // shape.page_size
    items = shape.streams * ceil_div(count, rows)
    resident = 12 if config.dim.tile * max(rows, 8) <= 1024 else 8  # warps whose registers fit a multiprocessor
    parts = min(max(resident * gpu.multiprocessors // (warps * items), 1), MAX_TOTALS // rows, shape.blocks)
    # Each listing program counts all the pages before its own, so there must be few.
    listed = 1024 if pages <= 2**14 else 4096
    room = ceil_div(pages, listed) * listed
    score = replace(config, rows=rows, warps=warps, stages=3)
    rank = replace(config, rows=rows, parts=max(next_power_of_two(parts), 128), chunk=RANKED_PAGES, scan=TALLIED_RANKS)
    listing = replace(config, chunk=listed, scan=4 * listed, warps=listed // 256)
    return Choosing(
        score=Step(score, items * parts),
        rank=Step(rank, shape.streams * room // RANKED_PAGES),
        listing=Step(listing, shape.streams * (room // listed + 1)),
        parts=parts,
        room=room,
        scores=items * room * rows,
        totals=items * parts * rows,
        ranks=shape.streams * room,
        counts=shape.streams * RANKS,
    )


def fetching(shape: Shape, gpu: Gpu) -> Fetching:
    """Placing the missing pages, and copying them."""
    config, parts = _config(shape, gpu), min(ceil_div(FETCHING_PROGRAMS, shape.streams), shape.width)
    return Fetching(
        place=Step(replace(config, chunk=512, warps=16), shape.streams),
        fetch=Step(replace(config, chunk=2048), shape.streams * parts),
        parts=parts,
    )


def attention_splits(shape: Shape, gpu: Gpu) -> int:
    """All streams read about as many tokens, so while there are few, a fixed grid beats sharing out their work."""
    return gpu.multiprocessors // shape.streams if 0 < 4 * shape.streams <= gpu.multiprocessors else 0
