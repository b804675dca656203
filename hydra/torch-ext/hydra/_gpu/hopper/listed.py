"""Launching the warp-specialised forward kernel over a work list."""

from __future__ import annotations

from functools import partial

from ..._common import prepared
from ..._common.families import Run
from ..._common.launcher import Launcher
from ..._device.hopper.gather import Job
from ..._device.hopper.listed import hydra_hopper_listed
from .. import records
from ..layouts import Extent, ForwardCall
from ..work_list import ItemShape, Planner
from .plan import ListedConfig


def prepare_listed(call: ForwardCall, extent: Extent, config: ListedConfig) -> Run:
    key = call, config
    planner, attention = prepared.known.get(key) or prepared.remember(key, _kernels(call, config))
    return partial(planner.run, attention, extent)


def _kernels(call: ForwardCall, config: ListedConfig) -> tuple[Planner, Launcher]:
    planner = Planner(call, ItemShape(config.block_m, config.block_n, blocks=call.gpu.multiprocessors))
    job = Job(
        **records.operands_of(call),
        batch=planner.batch,
        work_list=planner.work_list,
        score_scale=call.problem.score_scale,
        divided=int(call.problem.divided) if call.problem.fp8 else None,
    )
    return planner, Launcher(hydra_hopper_listed, config, call.device, job=job)
