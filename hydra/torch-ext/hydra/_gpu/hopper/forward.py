"""Launching the warp-specialised forward kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._call.arguments import Extras
from ..._common import prepared
from ..._common.hopper.rings import Queue
from ..._common.launcher import Launcher
from ..._common.parameters import INT32, per_call, pointer
from ..._common.splits import scratch
from ..._device.hopper.kernels import hydra_hopper_forward
from ..._device.hopper.queries import Job
from .. import records
from ..layouts import Extent, ForwardCall
from ..packing import begin_packed
from .maps import clipped_map, plain_map
from .plan import ROWS, HopperConfig, count_items, forward_section


class Forward:
    """A call at one extent. Its launcher serves them all, since self- and cross-attention may take turns."""

    def __init__(self, call: ForwardCall, extent: Extent, config: HopperConfig) -> None:
        problem = call.problem
        q_shape = 1 if problem.packed else problem.batch, problem.heads, problem.tokens
        k_shape = extent.cache.cache_batch, problem.kv_heads, extent.cache.keys
        self.q_map = plain_map(call.dtype, q_shape, config.qk, extent.q_strides, ROWS)
        self.k_map = clipped_map(call.dtype, k_shape, config.qk, extent.k_strides, config.block_n)
        self.v_map = clipped_map(call.dtype, k_shape, config.v, extent.v_strides, config.block_n)
        self.cache = extent.cache
        self.section = forward_section(problem, extent.cache.keys)
        items = count_items(problem, problem.tokens) * config.item_parts
        self.blocks = min(items, call.gpu.multiprocessors)
        key = call, config
        self.launcher = prepared.known.get(key) or prepared.remember(key, self._launcher(call, config, items))

    def _launcher(self, call: ForwardCall, config: HopperConfig, items: int) -> Launcher:
        problem = call.problem
        cache = records.moving_cache("cache")
        return Launcher(
            hydra_hopper_forward,
            config,
            call.device,
            q_desc=per_call("q_desc", self.q_map.type),
            k_desc=per_call("k_desc", self.k_map.type),
            v_desc=per_call("v_desc", self.v_map.type),
            job=Job(
                batch=records.batch_of(problem, call.extras, cache),
                mask=records.mask_of(problem.options),
                results=records.results_of(call),
                lost=records.lost_of(call.extras),
                heads=problem.heads,
                section=per_call("section", INT32),
                **records.scoring_of(problem, call.extras, cache)._asdict(),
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
        if extras.cu_seqlens_q is not None:
            extras = begin_packed(q, k, extras, (out, stats), lse)
        _, counter = scratch.borrow(q.device, stream, floats=1, counters=1)
        self.launcher.run(
            self.blocks,
            stream,
            q_desc=self.q_map.over(q),
            k_desc=self.k_map.over(k),
            v_desc=self.v_map.over(v),
            extras=extras,
            cache=self.cache,
            section=self.section,
            out=out,
            lse=lse,
            stats=stats,
            counter=counter,
        )
