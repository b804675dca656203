"""The portable family of latent attention, in Triton. It takes every call on every supported GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._common.dims import MIN_TILE, Dim
from ..._common.families import Accepted, Run, lazily
from ..._common.integers import next_power_of_two
from ..._common.launcher import Launcher
from ..._device.latent.attention import hydra_latent_attention
from .division import divide, shared_fields
from .launches import Launches
from .problem import LatentConfig, LatentProblem
from .records import call_of

NAME = "portable"


@dataclass(frozen=True)
class PortableConfig(LatentConfig):
    latent: Dim  # In an FP8 format, each group is a part.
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
    blocks_per_multiprocessor: int


def tiles_for(problem: LatentProblem) -> Tiles:
    block_m = min(max(next_power_of_two(problem.rows), MIN_TILE), 32)
    return Tiles(block_m, 32, warps=4, stages=3, blocks_per_multiprocessor=1)


def prepare(problem: LatentProblem) -> Accepted:
    tiles = tiles_for(problem)
    blocks = tiles.blocks_per_multiprocessor * problem.gpu.multiprocessors
    division = divide(problem, tiles.block_m, tiles.block_n, blocks)
    row = problem.row
    config = PortableConfig(
        **shared_fields(problem, division),
        latent=Dim(row.group, row.group, parts=row.latent // row.group) if row.group else Dim.padded(row.latent),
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
