"""Launching the planner, which lists the experts' tiles of rows for the Hopper kernel."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._common import runtime
from ..._common.integers import ceil_div, next_power_of_two
from ..._common.launcher import Launcher
from ..._common.parameters import pointer
from ..._device.planner import FIELDS, blockwise_fp8_producers_plan
from ..._operands import Grouping
from .. import records
from ..problem import Call
from .plan import TILE


@dataclass(frozen=True)
class PlannerConfig:
    by_offsets: bool
    expert_tile: int
    dependent_launch: bool
    block_m: int = TILE
    block_n: int = 64
    columns: int = 1024


class Planner:
    def __init__(self, call: Call) -> None:
        problem = call.problem
        row_tiles = problem.row_tiles(TILE)
        config = PlannerConfig(
            by_offsets=problem.grouping is Grouping.OFFSETS,
            expert_tile=next_power_of_two(problem.experts),
            dependent_launch=call.gpu.uses_dependent_launch,
        )
        self.table = runtime.contiguous((1 + FIELDS.value * row_tiles,), torch.int32)
        self.blocks = row_tiles * ceil_div(problem.columns, config.columns)
        self.launcher = Launcher(
            blockwise_fp8_producers_plan,
            config,
            call.device,
            job=records.job_of(call, TILE)._replace(scales=None, weight_scales=None),  # type: ignore[arg-type]
            table=pointer("table", torch.int32),
        )

    def run(self, bounds: Tensor | None, out: Tensor, stream: int) -> Tensor:
        table = runtime.allocate(*self.table)
        self.launcher.run(self.blocks, stream, vector=bounds, out=out, table=table)
        return table
