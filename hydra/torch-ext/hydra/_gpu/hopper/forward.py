"""Launching the warp-specialised forward kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._call.arguments import Extras
from ..._common.hopper.rings import Queue
from ..._common.launcher import Launcher
from ..._common.parameters import pointer
from ..._device.hopper.kernels import hydra_hopper_forward
from ..._device.hopper.queries import Job
from .. import records, scratch
from ..layouts import Extent, ForwardCall
from .maps import clipped_map, plain_map
from .plan import ROWS, HopperConfig, count_items, forward_section


class Forward:
    def __init__(self, call: ForwardCall, extent: Extent, config: HopperConfig) -> None:
        problem = call.problem
        q_shape = 1 if problem.packed else problem.batch, problem.heads, problem.tokens
        k_shape = extent.cache.cache_batch, problem.kv_heads, extent.cache.keys
        items = count_items(problem, problem.tokens)
        self.blocks = min(items, call.gpu.multiprocessors)
        self.launcher = Launcher(
            hydra_hopper_forward,
            config,
            call.device,
            q_desc=plain_map(call.dtype, q_shape, config.qk, extent.q_strides, ROWS).argument("q"),
            k_desc=clipped_map(call.dtype, k_shape, config.qk, extent.k_strides, config.block_n).argument("k"),
            v_desc=clipped_map(call.dtype, k_shape, config.v, extent.v_strides, config.block_n).argument("v"),
            job=Job(
                batch=records.batch_of(problem, call.extras, extent.cache),
                mask=records.mask_of(problem.options),
                results=records.results_of(call),
                lost=records.lost_of(call.extras),
                section=forward_section(problem, extent.cache.keys),
                prescale=problem.prescale,
                score_scale=problem.score_scale,
            ),
            queue=Queue(counter=pointer("counter", torch.int32), items=items),
        )

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        extras: Extras,
        out: Tensor,
        lse: Tensor | None,
        stats: Tensor | None,
        stream: int,
    ) -> None:
        _, counter = scratch.borrow(q.device, stream, floats=1, counters=1)
        self.launcher.run(
            self.blocks, stream, q=q, k=k, v=v, extras=extras, out=out, lse=lse, stats=stats, counter=counter
        )
