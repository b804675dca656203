"""Tile shapes and split counts. The rules come from sweeps on H100s and an H200; other GPUs get them shrunk to fit."""

from __future__ import annotations

from typing import NamedTuple

from ._problem import Gpu, Layout, Problem, ceil_div, power_of_two

# Up to this many rows per KV head, one tile holds them all and the kernel is bound by memory.
MAX_DECODE_ROWS = 64
# Up to this many rows, plain fp32 multiply-adds keep up with memory.
MAX_SCALAR_ROWS = 8
# Bytes of K per tile. Decoding is fastest with just enough loads in flight to fill the bus, for then all blocks advance
# evenly. On an H100, a block draws at most 14 GB/s with TINY tiles, 22 with SMALL, 32 with NARROW and 41 with WIDE.
TINY, SMALL, NARROW, WIDE = 4096, 8192, 16384, 32768
NARROW_BYTES_PER_SECOND = 32e9


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Schedule(NamedTuple):
    tiles: Tiles
    max_splits: int
    split_keys: int  # the fewest keys that are worth a block


def precision(problem: Problem) -> str:
    """Three bf16 parts hold all 24 bits of an fp32, so "bf16x6" is as accurate as "ieee" and runs on tensor cores."""
    if problem.tf32:
        return "tf32"
    return "bf16x6" if problem.full_fp32 and problem.rows > MAX_SCALAR_ROWS else "ieee"


def schedule(problem: Problem, gpu: Gpu) -> Schedule:
    if problem.rows <= (MAX_SCALAR_ROWS if problem.full_fp32 else MAX_DECODE_ROWS):
        return _decode(problem, gpu)
    tiles = _fit(_prefill_tiles(problem, gpu), problem, gpu)
    return _in_waves(tiles, problem, gpu.multiprocessors * (2 if tiles.warps == 4 else 1))


def _decode(problem: Problem, gpu: Gpu) -> Schedule:
    def tiles(key_bytes: int, warps: int) -> Tiles:
        # Tensor cores take 16 rows at a time. Without them, padding is wasted work.
        rows = max(power_of_two(problem.rows), 1 if problem.full_fp32 else 16)
        return _fit(Tiles(rows, min(max(key_bytes // problem.row_bytes, 16), 128), warps, 3), problem, gpu)

    units = gpu.multiprocessors
    splits, load = units // problem.sequences, problem.sequences / units
    if problem.full_fp32:
        return _in_waves(tiles(WIDE, 4), problem, units)
    small = problem.rows <= 16 and problem.row_bytes <= 256
    if small and 0.58 < load < 0.8:  # too few blocks for narrow tiles, and too uneven for wide ones
        return Schedule(tiles(SMALL, 4), 3, 256)
    if splits:  # at most one block per multiprocessor
        fills_bus = problem.sequences * splits * NARROW_BYTES_PER_SECOND > gpu.bandwidth
        single = tiles(NARROW if fills_bus and load < 0.95 else WIDE, 4)
        return Schedule(single, splits, single.keys)
    if small and load <= 2.6:  # Smaller blocks all run at once, which leaves no tail.
        return Schedule(tiles(SMALL, 4), 2 if load <= 1.6 else 1, 256)
    if small and load <= 4:
        return Schedule(tiles(TINY, 1), 1, 256)
    return _in_waves(tiles(WIDE if problem.rows <= 32 else NARROW, 4), problem, units)


def _prefill_tiles(problem: Problem, gpu: Gpu) -> Tiles:
    if problem.full_fp32:
        return Tiles(32 if problem.block_d <= 128 and problem.rows > 16 else 16, 32, 4, 2)  # Larger ones spill.
    if problem.element_size == 4 or problem.kv_layout < Layout.ROWS_ALIGNED:
        return Tiles(64, 32, 4 if problem.block_d <= 128 else 8, 2)  # Both need twice the registers.
    if problem.block_d == 256:
        return Tiles(128, 64, 8, 2)
    if problem.rows <= 128:
        return Tiles(128, 64, 8, 3)
    # The large tile leaves room for one block per multiprocessor, so nothing hides its start and end.
    long_rows = min(problem.queries // 2, problem.options.window or problem.queries) >= 3072  # keys, on average
    if problem.block_d == 128 and long_rows and gpu.capability == (9, 0):
        return Tiles(128, 128, 8, 3)
    return Tiles(64, 64, 4, 3)


def _in_waves(tiles: Tiles, problem: Problem, slots: int) -> Schedule:
    """Split the keys so that the last wave of blocks is nearly full, if there are few waves."""
    items = problem.sequences * ceil_div(problem.rows, tiles.rows)
    if items >= 3 * slots:
        return Schedule(tiles, 1, tiles.keys)

    def cost(splits: int) -> float:
        waves = ceil_div(items * splits, slots)
        return waves / splits * 1.06**waves  # Each wave starts and drains its pipelines.

    splits = min(range(1, 4 * slots // items + 1), key=cost)
    return Schedule(tiles, splits, 1024 if items * splits > slots else max(tiles.keys, 2 * tiles.rows))


def _fit(tiles: Tiles, problem: Problem, gpu: Gpu) -> Tiles:
    while _shared_bytes(tiles, problem, gpu) > gpu.shared_memory:
        if tiles.keys > 32:
            tiles = tiles._replace(keys=tiles.keys // 2)
        elif tiles.stages > 2:
            tiles = tiles._replace(stages=2)
        elif tiles.keys > 16:
            tiles = tiles._replace(keys=16)
        else:
            tiles = tiles._replace(rows=tiles.rows // 2)
    return tiles


def _shared_bytes(tiles: Tiles, problem: Problem, gpu: Gpu) -> int:
    """An estimate that the tests check. Asynchronous tensor cores (sm_90, sm_100) hold one more buffer of K and V."""
    asynchronous = gpu.capability[0] in (9, 10, 11) and tiles.rows >= 64 and not problem.full_fp32
    buffers = tiles.stages if asynchronous else tiles.stages - 1
    weights = 0 if asynchronous and problem.element_size == 2 else tiles.rows * tiles.keys * 4
    return (tiles.rows + 2 * buffers * tiles.keys) * problem.row_bytes + weights + 2048
