"""Launching the portable kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._common import runtime
from ..._common.families import Accepted
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, pointer
from ..._common.splits import scratch
from ..._device.portable import blockwise_fp8_producers_product
from ..._device.records import Splits
from .. import records
from ..problem import Call
from .plan import ProductConfig, config_of

NAME = "portable"


def prepare(call: Call) -> Accepted:
    problem = call.problem
    config = config_of(problem, call.gpu)
    launcher = _launcher(call, config)
    tiles = problem.row_tiles(config.block_m) * ceil_div(problem.columns, config.block_n)
    blocks = tiles * config.splits
    floats = config.splits * problem.rows * problem.columns if config.splits > 1 else 0
    device = call.device
    layout = call.out

    def run(
        codes: Tensor,
        scales: Tensor,
        weight_codes: Tensor,
        weight_scales: Tensor,
        vector: Tensor | None,
        stream: int,
    ) -> Tensor:
        out = runtime.allocate(*layout)
        partials, counters = scratch.borrow(device, stream, floats, tiles) if floats else (None, None)
        launcher.run(
            blocks,
            stream,
            codes=codes,
            scales=scales,
            weight_codes=weight_codes,
            weight_scales=weight_scales,
            vector=vector,
            out=out,
            partials=partials,
            counters=counters,
        )
        return out

    return Accepted(NAME, (config,), run)


def _launcher(call: Call, config: ProductConfig) -> Launcher:
    is_split = config.splits > 1
    return Launcher(
        blockwise_fp8_producers_product,
        config,
        call.device,
        codes=records.codes_of("codes", call.codes, has_experts=config.by_counts),
        weight=records.codes_of("weight_codes", call.weight_codes, has_experts=True),
        job=records.job_of(call, config.block_m),
        splits=Splits(
            partials=pointer("partials", torch.float32 if is_split else None, ALIGNED),
            counters=pointer("counters", torch.int32 if is_split else None),
            groups=ceil_div(call.problem.groups, config.splits),
        ),
    )
