"""The sweeps of latent attention, which sweep.py runs with the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from types import ModuleType
from typing import Any

import latent
import torch
from torch import Tensor

from hub_kernels.bench import Inputs
from hub_kernels.bench.sweeps import Sweep, internal, the_opposite

# Each entry has the rows, keys, warps and stages of a tile.
PORTABLE_TILES = [(16, 16, 4, 3), (16, 32, 4, 3), (16, 64, 8, 3), (32, 32, 8, 3), (32, 64, 8, 3), (64, 32, 8, 3)]


@dataclass(frozen=True)
class LatentCase:
    shape: latent.Case

    @property
    def description(self) -> str:
        if isinstance(self.shape, latent.Dense):
            lengths = self.shape.lengths
            return f"B={len(lengths)} H={self.shape.heads} Tq={self.shape.queries} Tk={max(lengths)}"
        kind = "FP8 decoding" if isinstance(self.shape, latent.SparseDecode) else "prefill"
        return f"H={self.shape.heads} Tq={self.shape.queries} {self.shape.listed} of {self.shape.keys} keys, {kind}"

    def inputs(self, device: torch.device) -> Inputs:
        return self.shape.inputs(device)

    def run(self, kernel: ModuleType, *inputs: Tensor) -> Tensor:
        return latent.workload(kernel, self.shape, device=inputs[0].device).run(*inputs)


# These head counts take both heights of the narrow kernel, and the wide one alone and in a team.
HEADS = (16, 32, 64, 128)
CASES = [
    *(
        LatentCase(latent.Dense(heads, [keys] * batch))
        for heads, (batch, keys) in product(HEADS, ((100, 6000), (3, 40000)))
    ),
    *(LatentCase(latent.SparseDecode(heads, batch=100)) for heads in HEADS),
    *(LatentCase(latent.SparsePrefill(heads, queries=3000)) for heads in HEADS),
]


def portable_tiles(kernel: ModuleType, choice: Any, problem: Any) -> list[Any]:
    return [choice._make(tiles) for tiles in PORTABLE_TILES]


def pipelines(kernel: ModuleType, choice: Any, problem: Any) -> Iterator[Any]:
    """Vary one part of the pipeline at a time."""
    if choice.block_m == internal(kernel, "_gpu.latent.hopper").WIDE_ROWS:
        yield from (choice._replace(early_halves=halves) for halves in (0, 1))
    else:
        yield from (choice._replace(half_slots=slots, rope_slots=(slots + 1) // 2) for slots in (4, 5))
        if problem.row.group:
            yield from (choice._replace(producers=producers) for producers in (1, 2))


def describe_pipeline(tuning: Any) -> str:
    return f"s{tuning.half_slots} p{tuning.producers} early {tuning.early_halves}"


SWEEPS = [
    Sweep(
        name="latent-tiles",
        summary="the tiles of the portable kernel for latent attention",
        rule="_gpu.latent.portable.tiles_for",
        cases=CASES,
        candidates=portable_tiles,
        describe=lambda tiles: f"{tiles.block_m}x{tiles.block_n} w{tiles.warps} s{tiles.stages}",
        held={"_gpu.latent.hopper.why_not": "a sweep asks for the portable kernel"},
    ),
    Sweep(
        name="latent-pipeline",
        summary="the slots, the producers and the order of products in the Hopper kernels for latent attention",
        rule="_gpu.latent.hopper.tuning_for",
        cases=CASES,
        candidates=pipelines,
        describe=describe_pipeline,
        held={"_gpu.latent.hopper.is_coded": False},
    ),
    Sweep(
        name="latent-coded",
        summary="whether FP8 keys stay codes in shared memory",
        rule="_gpu.latent.hopper.is_coded",
        cases=[LatentCase(latent.SparseDecode(heads, batch)) for heads, batch in product((8, 16, 32), (5, 100))],
        candidates=the_opposite,
        describe=lambda coded: "codes" if coded else "widened",
    ),
]
