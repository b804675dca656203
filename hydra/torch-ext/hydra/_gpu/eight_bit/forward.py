"""Launching the three kernels of `precision="fp8"`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._call.arguments import Extras
from ..._common import prepared
from ..._common.eight_bit.buffers import Sizes, targets_argument
from ..._common.eight_bit.formats import ROTATION_PARTS, TILE
from ..._common.hopper.rings import Queue
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import INT32, per_call
from ..._device.eight_bit.attention import hydra_eight_bit_forward
from ..._device.eight_bit.quantise import hydra_find_centres, hydra_quantise
from ..._device.hopper.queries import Job
from ..._device.scores import Scoring
from .. import records
from ..layouts import Extent, ForwardCall
from ..packing import begin_packed
from .plan import AttentionConfig, QuantiseConfig


class Forward:
    """A call at one extent. Its launchers serve them all."""

    def __init__(
        self, call: ForwardCall, extent: Extent, quantising: QuantiseConfig, attending: AttentionConfig
    ) -> None:
        problem = call.problem
        keys = extent.cache.keys
        self.extent = extent
        key_tiles = problem.head_tiles(keys, TILE)
        self.key_blocks = key_tiles * ceil_div(problem.kv_heads, quantising.block_heads)
        self.sizes = Sizes(
            rows=problem.all_rows,
            tiles=max(key_tiles * problem.kv_heads, 1),
            sequences=problem.sequences,
            qk_dim=problem.head_dim,
            v_dim=problem.value_dim,
        )
        self.maps = self.sizes.maps()
        self.section = problem.section(kv_head_bytes=max(keys, TILE) * (problem.head_dim + problem.value_dim))
        query_blocks = problem.head_tiles(problem.tokens, TILE) * ceil_div(problem.heads, quantising.block_heads)
        self.quantising_blocks = 2 * self.key_blocks + query_blocks
        items = problem.head_tiles(problem.tokens, attending.block_m) * problem.heads
        self.blocks = min(items, call.gpu.multiprocessors)
        key = call, attending
        launchers: tuple[Launcher, ...] | None = prepared.known.get(key)
        if launchers is None:
            launchers = *self._quantisers(call, quantising), self._attender(call, attending, items)
            prepared.remember(key, launchers)
        self.find_centres, self.quantise, self.attend = launchers

    def _quantisers(self, call: ForwardCall, config: QuantiseConfig) -> tuple[Launcher, Launcher]:
        problem = call.problem
        operands = records.operands_of(call)
        targets = targets_argument()
        shared = {
            "k": operands["k"],
            "mask": operands["mask"],
            "batch": records.batch_of(problem, call.extras, records.moving_cache("extent.cache")),
            "heads": problem.heads,
        }
        find_centres = Launcher(hydra_find_centres, config, call.device, **shared, basis=targets.basis)
        quantise = Launcher(
            hydra_quantise,
            config,
            call.device,
            **shared,
            q=operands["q"],
            v=operands["v"],
            key_blocks=per_call("key_blocks", INT32),
            softmax_scale=float(problem.options.softmax_scale),
            targets=targets,
        )
        return find_centres, quantise

    def _attender(self, call: ForwardCall, config: AttentionConfig, items: int) -> Launcher:
        problem = call.problem
        targets = targets_argument()
        no_scoring: dict[str, Any] = dict.fromkeys(Scoring._fields)  # The codes' scales hold the softmax's scale.
        return Launcher(
            hydra_eight_bit_forward,
            config,
            call.device,
            **{f"{name}_desc": per_call(f"{name}_desc", each.type) for name, each in self.maps.items()},
            scales=targets.scales,
            job=Job(
                batch=records.batch_of(problem, call.extras, records.moving_cache("extent.cache")),
                mask=records.mask_of(problem.options),
                results=records.results_of(call)._replace(score_scale=1.0),
                lost=records.lost_of(call.extras),
                heads=problem.heads,
                section=per_call("section", INT32),
                **no_scoring,
            ),
            queue=Queue(counter=targets.basis.counter, items=items),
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
        buffers = self.sizes.allocate()
        if extras.cu_seqlens_q is not None:
            extras = begin_packed(q, k, extras, (out, stats), lse)
        shared = {"extras": extras, "extent": self.extent, "buffers": buffers}
        self.find_centres.run(ROTATION_PARTS + self.sizes.sequences, stream, k=k, **shared)
        self.quantise.run(self.quantising_blocks, stream, q=q, k=k, v=v, key_blocks=self.key_blocks, **shared)
        self.attend.run(
            self.blocks,
            stream,
            q_desc=self.maps["q"].over(buffers.q),
            k_desc=self.maps["k"].over(buffers.k),
            v_desc=self.maps["v"].over(buffers.v),
            section=self.section,
            out=out,
            lse=lse,
            stats=stats,
            **shared,
        )
