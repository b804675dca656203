"""Launching the portable forward kernel over a work list."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..._common import prepared
from ..._common.families import Accepted, Run, lazily
from ..._common.launcher import Launcher
from ..._device.attention import hydra_attention
from .. import records
from ..layouts import Extent, ForwardCall
from ..work_list import ItemShape, Planner
from .plan import AttentionConfig, plan_listed


def prepare_listed(call: ForwardCall, extent: Extent) -> Accepted:
    config, blocks = plan_listed(call.problem, call.gpu)

    def prepare(*_: Any) -> Run:
        key = call, config
        planner, attention = prepared.known.get(key) or prepared.remember(key, _kernels(call, config, blocks))
        return partial(planner.run, attention, extent)

    return Accepted("portable", (config,), lazily(prepare))  # On Hopper, it seldom runs.


def _kernels(call: ForwardCall, config: AttentionConfig, blocks: int) -> tuple[Planner, Launcher]:
    planner = Planner(call, ItemShape(config.block_m, config.edge_n, blocks))
    attention = Launcher(
        hydra_attention,
        config,
        call.device,
        **records.operands_of(call),
        k_desc=None,
        v_desc=None,
        batch=planner.batch,
        scoring=records.scoring_of(call.problem, call.extras, records.moving_cache("extent.cache")),
        grid=planner.work_list,
    )
    return planner, attention
