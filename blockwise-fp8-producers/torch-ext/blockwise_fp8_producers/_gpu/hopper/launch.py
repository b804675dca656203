"""Launching the Hopper kernel, and for experts the planner before it."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._common import runtime
from ..._common.hopper.tensor_maps import SwizzledMap
from ..._common.launcher import Launcher
from ..._common.parameters import pointer
from ..._device.hopper import blockwise_fp8_producers_hopper_product
from ..._layouts import GROUP
from .. import records
from ..problem import Call
from .plan import CONSUMER_ROWS, TILE, HopperConfig, count_items
from .planner import Planner


class Launches:
    def __init__(self, call: Call, config: HopperConfig) -> None:
        problem = call.problem
        k = problem.groups * GROUP
        tile = 1, TILE, GROUP
        out = runtime.contiguous((problem.outer, problem.rows, problem.columns), problem.out_dtype)
        codes_map = SwizzledMap(torch.float8_e4m3fn, (problem.outer, problem.rows, k), call.codes, tile)
        weight_map = SwizzledMap(torch.float8_e4m3fn, (problem.experts, problem.columns, k), call.weight_codes, tile)
        out_map = SwizzledMap(out.dtype, out.shape, out.strides, block_shape=(1, CONSUMER_ROWS, GROUP))
        self.out = call.out
        self.blocks = min(count_items(problem, config.parts), call.gpu.multiprocessors)
        self.planner = None if problem.is_dense else Planner(call)
        self.launcher = Launcher(
            blockwise_fp8_producers_hopper_product,
            config,
            call.device,
            codes_desc=codes_map.argument("codes"),
            weight_desc=weight_map.argument("weight_codes"),
            out_desc=out_map.argument("out"),
            job=records.job_of(call, TILE),
            table=pointer("table", None if problem.is_dense else torch.int32),
        )

    def run(
        self,
        codes: Tensor,
        scales: Tensor,
        weight_codes: Tensor,
        weight_scales: Tensor,
        vector: Tensor | None,
        stream: int,
    ) -> Tensor:
        out = runtime.allocate(*self.out)
        self.launcher.run(
            self.blocks,
            stream,
            codes=codes,
            scales=scales,
            weight_codes=weight_codes,
            weight_scales=weight_scales,
            vector=vector,
            out=out,
            table=self.planner and self.planner.run(vector, out, stream),
        )
        return out
