"""Launching the portable forward kernel over a work list."""

from __future__ import annotations

from functools import partial

from ..._common import prepared
from ..._common.families import Accepted
from ..._common.launcher import Launcher
from ..._device.attention import hydra_attention
from .. import records
from ..layouts import Extent, ForwardCall
from ..work_list import ItemShape, Planner
from .plan import AttentionConfig, plan_listed


def prepare_listed(call: ForwardCall, extent: Extent) -> Accepted:
    key = prepare_listed, call
    config, planner, attention = prepared.known.get(key) or prepared.remember(key, _kernels(call))
    return Accepted("portable", (config,), partial(planner.run, attention, extent))


def _kernels(call: ForwardCall) -> tuple[AttentionConfig, Planner, Launcher]:
    config, blocks = plan_listed(call.problem, call.gpu)
    planner = Planner(call, ItemShape(config.block_m, config.edge_n, blocks))
    attention = Launcher(
        hydra_attention,
        config,
        call.device,
        **records.operands_of(call),
        k_desc=None,
        v_desc=None,
        batch=planner.batch,
        scoring=records.scoring_of(call.problem),
        grid=planner.work_list,
    )
    return config, planner, attention
