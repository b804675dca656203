"""The launches of one call: any family's attention kernel, and the merge."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._call.latent import LatentTensors
from ..._call.latent_formats import Format
from ..._common import runtime
from ..._common.integers import ceil_div, next_power_of_two
from ..._common.launcher import Launcher
from ..._device.latent.merge import MERGE_TILE, hydra_latent_merge
from ..._device.latent.results import SUMMARY
from ..._device.latent.schedule import ENTRY
from .division import Division
from .problem import LatentProblem
from .records import call_of, only

# The merge's blocks all fit on the GPU at once, so that it ends quickly if nothing was split.
MERGE_BLOCKS_PER_MULTIPROCESSOR = 2


@dataclass(frozen=True)
class MergeConfig:
    row: Format
    value_tile: int
    block_m: int
    dependent_launch: bool
    warps: int = 8
    stages: int = 1


class Launches:
    """`attention` takes `call_of(problem, division)`, and its kernel plans its own share."""

    def __init__(self, problem: LatentProblem, division: Division, attention: Launcher) -> None:
        self.attention = attention
        self.blocks = division.blocks
        self.planned = division.planned
        if not division.planned:
            return
        value = problem.row.value_dim
        table_size = division.teams * ENTRY.value + 2 * division.jobs + 1
        self.table = runtime.contiguous((table_size,), torch.int32)
        slot_rows = 2 * division.blocks * division.block_m
        self.partials = runtime.contiguous((slot_rows * (value + SUMMARY.value),), torch.float32)

        # A job that is split in two has as many numbers to merge as fill this many tiles.
        tiles = ceil_div(2 * min(division.members * division.block_m, problem.rows) * value, MERGE_TILE.value)
        room = MERGE_BLOCKS_PER_MULTIPROCESSOR * problem.gpu.multiprocessors // division.teams
        blocks_per_team = max(min(tiles, room), 1)
        self.merge_blocks = (division.teams - 1) * blocks_per_team
        call = call_of(problem, division)
        heads = only(call.q, heads=problem.heads)
        self.merge = Launcher(
            hydra_latent_merge,
            MergeConfig(
                row=Format(latent=value, rope=0, value_dim=value),
                value_tile=next_power_of_two(value),
                block_m=division.block_m,
                dependent_launch=problem.gpu.uses_dependent_launch,
            ),
            problem.device,
            call=only(call, q=heads, scale=call.scale, plan=call.plan, results=call.results),
            blocks_per_team=blocks_per_team,
        )

    def run(
        self, tensors: LatentTensors, out: Tensor, lse: Tensor | None, max_logits: Tensor | None, stream: int
    ) -> None:
        table = partials = None
        if self.planned:
            table = runtime.allocate(*self.table)
            partials = runtime.allocate(*self.partials)
        self.attention.run(
            self.blocks,
            stream,
            tensors=tensors,
            out=out,
            lse=lse,
            max_logits=max_logits,
            table=table,
            partials=partials,
        )
        if self.planned and self.merge_blocks:
            self.merge.run(
                self.merge_blocks,
                stream,
                tensors=tensors,
                out=out,
                lse=lse,
                max_logits=max_logits,
                table=table,
                partials=partials,
            )
