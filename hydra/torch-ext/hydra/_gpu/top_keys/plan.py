"""The configs of the kernels of `top_keys`, and how a call is cut into passes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._call.checks import FP8
from ..._common.dims import MIN_TILE, Dim
from ..._common.gpu import Gpu
from ..._common.integers import ceil_div, next_power_of_two
from ..._device.top_keys import job

TILE: int = job.TILE.value
SCRATCH_BYTES = 240 * 2**20
# Each block of the scoring kernel reads the ranges of all groups of its pass.
MAX_GROUPS = 512
MAX_MEMBERS = 8
MIN_CAPACITY = 1024
MAX_CAPACITY = 8192
# The portable kernel has so many blocks for each multiprocessor. That is whole waves if 1 to 4 or 6 fit at once.
PORTABLE_BLOCKS = 12
MIN_TILES_PER_BLOCK = 4
# Rows of at least this many keys are read by many blocks, if those all fit on the GPU at once.
MIN_SPREAD_KEYS = 49152
SPREAD_BLOCKS = 4  # For each multiprocessor.


class Problem(NamedTuple):
    sequences: int
    queries: int  # For each sequence.
    heads: int
    dim: Dim
    top_k: int  # The argument `count`, which is also a method of tuples.
    page_size: int  # 0 without a table.
    q_dtype: torch.dtype
    k_dtype: torch.dtype
    aligned: bool  # Whether the keys can be read 16 bytes at a time.

    @property
    def is_fp8(self) -> bool:
        return self.q_dtype == FP8

    @property
    def tiles_in_pages(self) -> bool:
        """Whether each tile of keys lies within one page."""
        return self.page_size > 0 and self.page_size % TILE == 0


@dataclass(frozen=True)
class ScoreConfig:
    heads: int
    head_tile: int
    members: int
    dim: Dim
    page_size: int
    tiles_in_pages: bool
    max_groups: int
    native_fp8: bool
    fp8_products: bool
    dependent_launch: bool
    warps: int
    stages: int


@dataclass(frozen=True)
class ChooseConfig:
    page_size: int
    capacity: int
    holds_list: bool  # Whether `capacity` is at least twice the count.
    sweep: int  # The ranks that a block reads at once.
    words: int  # The words of marks that it lists at once.
    parts: int  # The blocks for each row, in the kernels that spread it.
    dependent_launch: bool
    warps: int
    stages: int = 1


class Cut(NamedTuple):
    groups: int  # For each pass but the last.
    pitch: int
    tiles: int  # The most that a query's range touches.


def members_of(problem: Problem, head_tile: int, columns: int) -> int:
    """Return how many queries are scored together. Without pages, their number is a length and must not matter."""
    most = max(min(columns // head_tile, MAX_MEMBERS), 1)
    return min(next_power_of_two(problem.queries), most) if problem.page_size else most


def portable_config(problem: Problem, gpu: Gpu, max_members: int) -> ScoreConfig:
    fp32 = problem.q_dtype == torch.float32
    columns = 32 if fp32 else 128 if gpu.is_hopper else 64
    head_tile = min(max(next_power_of_two(problem.heads), MIN_TILE), columns)
    return ScoreConfig(
        heads=problem.heads,
        head_tile=head_tile,
        members=min(members_of(problem, head_tile, columns), max_members),
        dim=problem.dim,
        page_size=problem.page_size,
        tiles_in_pages=problem.tiles_in_pages,
        max_groups=MAX_GROUPS,
        native_fp8=gpu.has_fp8,
        fp8_products=problem.is_fp8 and gpu.has_fp8,
        dependent_launch=gpu.uses_dependent_launch,
        warps=8 if fp32 else 4,
        stages=2 if fp32 else 5 if problem.page_size else 3,  # A table's entries take stages of their own.
    )


def capacity_of(count: int) -> int:
    return min(max(2 * next_power_of_two(count), MIN_CAPACITY), MAX_CAPACITY)


def list_config(problem: Problem, gpu: Gpu) -> ChooseConfig:
    capacity = capacity_of(problem.top_k)
    return ChooseConfig(
        page_size=problem.page_size,
        capacity=capacity,
        holds_list=2 * problem.top_k <= capacity,
        sweep=16384,
        words=2048,
        parts=1,
        dependent_launch=gpu.uses_dependent_launch,
        warps=16,
    )


def spread_config(problem: Problem, gpu: Gpu) -> ChooseConfig:
    """Return the config of the two kernels that read a row with many blocks."""
    return ChooseConfig(
        page_size=0,
        capacity=capacity_of(problem.top_k),
        holds_list=True,
        sweep=8192,
        words=0,
        parts=16,
        dependent_launch=gpu.uses_dependent_launch,
        warps=8,
    )


def spreads(rows: int, keys: int, parts: int, gpu: Gpu) -> bool:
    return keys >= MIN_SPREAD_KEYS and rows * parts <= SPREAD_BLOCKS * gpu.multiprocessors


def pitch_of(keys: int, count: int) -> tuple[int, int]:
    """Return the words in a row of the scratch memory for ranges of up to so many keys, and the tiles they touch.

    A row has a rank for each key of those tiles, then a bit for each, and at its end the candidates.
    """
    tiles = ceil_div(keys, TILE) + 1
    return (tiles + ceil_div(tiles, 32)) * TILE + capacity_of(count), tiles


def max_members(keys: int, count: int) -> int:
    """Return the most queries of a group whose rows fit in the scratch memory."""
    rows = SCRATCH_BYTES // (4 * pitch_of(keys, count)[0])
    return min(1 << (rows.bit_length() - 1), MAX_MEMBERS)


def cut_into_passes(groups: int, members: int, keys: int, count: int) -> Cut:
    """Cut the groups into the fewest passes, of about equal size."""
    pitch, tiles = pitch_of(keys, count)
    most = min(SCRATCH_BYTES // (4 * pitch * members), MAX_GROUPS)
    return Cut(groups=ceil_div(groups, ceil_div(groups, most)), pitch=pitch, tiles=tiles)
