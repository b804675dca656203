"""The portable family of latent attention, in Triton. It takes every call on every supported GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._call.latent_formats import DEEPSEEK_V32, Format
from ..._common.dims import MIN_TILE, Dim
from ..._common.families import Accepted, Run, lazily
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._device.latent.attention import hydra_latent_attention
from .division import divide, shared_fields
from .launches import Launches
from .problem import LatentConfig, LatentProblem
from .records import call_of

NAME = "portable"
# A warp copies parts of so many dims from four rows at once. With wider ones, each thread would locate more rows.
PART_DIMS = 64
# Triton does not pipeline narrower tiles of bytes.
PART_CODES = 128
# The driver takes so much shared memory for each block.
RESERVED_BYTES = 1024


@dataclass(frozen=True)
class PortableConfig(LatentConfig):
    latent: Dim
    rope: Dim
    precision: str
    native_fp8: bool
    warps: int
    stages: int


class Tiles(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int


# A call takes the first of these that fits in shared memory. With 64 rows, a warp would lack registers for its sums.
MANY_ROWS = (Tiles(32, 64, warps=8, stages=3), Tiles(32, 32, warps=8, stages=3), Tiles(32, 16, warps=4, stages=3))
FEW_ROWS = (Tiles(16, 32, warps=4, stages=3), Tiles(16, 16, warps=4, stages=3))
# These are for fp32, and for rows that cannot be copied 16 bytes at a time.
SMALLEST = Tiles(16, 16, warps=8, stages=2)


def tiles_for(problem: LatentProblem) -> Tiles:
    """Return the largest tiles that fit. Tall ones read the keys less often, and take more registers.

    Sweep: `latent-tiles`.
    """
    if problem.dtype is torch.float32 or not problem.aligned:
        return SMALLEST
    candidates = FEW_ROWS if problem.rows <= MIN_TILE else MANY_ROWS + FEW_ROWS
    return next((x for x in candidates if shared_memory(problem, x) <= problem.gpu.shared_memory), SMALLEST)


def shared_memory(problem: LatentProblem, tiles: Tiles) -> int:
    """Estimate a block's bytes: its queries, a tile of rows for each stage but one, and the weights."""
    latent = _latent_dim(problem.row)
    size = problem.dtype.itemsize
    rope = Dim.padded(problem.row.rope).tile if problem.row.rope else 0
    query = (latent.parts * latent.tile + rope) * size
    stored = query
    widened = 0
    if problem.row.group:
        stored = DEEPSEEK_V32.width  # V4's codes fill as many parts.
        # Triton widens V4's parts before they pass through shared memory, and keeps up to half of them twice.
        widened = PART_CODES * size * (latent.parts * 3 // 2 if problem.row.bare_width else 1)
    return tiles.block_m * query + tiles.block_n * ((tiles.stages - 1) * stored + widened + tiles.block_m * size)


def blocks_for(problem: LatentProblem, tiles: Tiles) -> int:
    """Return how many blocks the GPU runs at once. The registers allow 8 warps on a multiprocessor."""
    fitting = problem.gpu.shared_memory // (shared_memory(problem, tiles) + RESERVED_BYTES)
    return max(min(fitting, 8 // tiles.warps), 1) * problem.gpu.multiprocessors


def _latent_dim(row: Format) -> Dim:
    part = PART_CODES if row.group else min(Dim.padded(row.latent).tile, PART_DIMS)
    return Dim(row.latent, part, parts=ceil_div(row.latent, part))


def prepare(problem: LatentProblem) -> Accepted:
    tiles = tiles_for(problem)
    division = divide(problem, tiles.block_m, tiles.block_n, blocks_for(problem, tiles))
    row = problem.row
    config = PortableConfig(
        **shared_fields(problem, division),
        latent=_latent_dim(row),
        rope=Dim.padded(row.rope),
        precision="tf32" if problem.tf32 else "ieee",
        native_fp8=problem.gpu.has_fp8 and bool(row.group),
        warps=tiles.warps,
        stages=tiles.stages,
    )

    def prepare_run(*_: Any) -> Run:
        attention = Launcher(hydra_latent_attention, config, problem.device, call=call_of(problem, division))
        return Launches(problem, division, attention).run

    return Accepted(NAME, (config,), lazily(prepare_run))
