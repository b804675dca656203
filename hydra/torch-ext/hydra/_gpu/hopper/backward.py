"""Launching the warp-specialised backward pass: the fused kernel or the sweeps, and the small kernels around them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._call.arguments import Extras, Gradients, Outcome
from ..._common import runtime
from ..._common.dims import Dim
from ..._common.hopper.rings import Queue
from ..._common.hopper.tensor_maps import SwizzledMap
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, int64, pointer
from ..._common.splits import scratch
from ..._device.hopper.kernels import (
    hydra_begin_backward,
    hydra_end_backward,
    hydra_hopper_backward,
    hydra_hopper_sweep,
)
from ..._device.hopper.keys import Job
from ..._device.memory import ResultShape
from .. import records
from ..layouts import BackwardCall
from ..packing import begin_packed
from .maps import clipped_map, plain_map
from .plan import ROWS, TILE, HopperConfig, backward_section, count_items, forward_section
from .sweep_plan import SweepConfig

# A block of the kernels before and after the main ones takes this many elements of a tensor.
PASS_ELEMENTS = 4096


@dataclass(frozen=True)
class PassConfig:
    qk: Dim
    v: Dim
    pass_rows: int
    tokens_first: bool
    dependent_launch: bool = True


class Backward:
    """What both forms of the pass share. Each adds its own kernels in `_launch`."""

    def __init__(self, call: BackwardCall, members: int, sums_width: int | None) -> None:
        """`sums_width` is that of the queries' fp32 sums, if there are any."""
        problem = call.problem
        self.call = call
        self.q_shape = 1 if problem.packed else problem.batch, problem.heads, problem.tokens
        self.k_shape = call.cache.cache_batch, problem.kv_heads, call.cache.keys
        self.rows = self.q_shape[0] * problem.heads * problem.tokens
        self.grad_q = runtime.contiguous(call.q_shape, call.dtype)
        self.pairs = runtime.contiguous(call.stats_shape, torch.float32)
        # If a team is less than a group, several work items add to the same keys' gradients.
        self.adds_to_keys = members < problem.group
        keys_dtype = torch.float32 if self.adds_to_keys else call.dtype
        self.grad_k = runtime.contiguous(call.k_shape, keys_dtype)
        self.grad_v = runtime.contiguous(call.v_shape, keys_dtype)

        qk = Dim.padded(problem.head_dim, least=sums_width or 0)
        pass_rows = PASS_ELEMENTS // max(problem.block_d, qk.tile)
        config = PassConfig(qk, Dim.padded(problem.value_dim), pass_rows, problem.options.tokens_first)
        self.passes = ceil_div(self.rows, pass_rows)
        clears_sums = sums_width and not problem.packed  # Otherwise `begin_packed` has cleared them.
        self.begin = Launcher(
            hydra_begin_backward,
            config,
            call.device,
            out=pointer("outcome.out", call.dtype, ALIGNED if call.out_aligned else 1),
            stats=pointer("outcome.stats", torch.float32),
            grad_out=records.view_of("outcome.grad_out", call.dtype, call.grad_out),
            grad_lse=pointer("outcome.grad_lse", torch.float32 if call.has_grad_lse else None),
            pairs=pointer("pairs", torch.float32),
            sums=pointer("sums", torch.float32 if clears_sums else None, ALIGNED),
            shape=ResultShape(heads=problem.heads, tokens=problem.tokens),
            rows=int64(self.rows),
        )

    def run(self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, outcome: Outcome, stream: int) -> Gradients:
        grad_q = runtime.allocate(*self.grad_q)
        pairs = runtime.allocate(*self.pairs)
        grad_k = runtime.allocate(*self.grad_k)
        grad_v = runtime.allocate(*self.grad_v)
        target = self._queries_target(grad_q)
        _, counter = scratch.borrow(q.device, stream, floats=1, counters=1)
        if self.call.problem.packed:
            extras = begin_packed(q, k, extras, (target, grad_k, grad_v))
        elif self.adds_to_keys:
            runtime.zero_all([grad_k, grad_v])
        shared = {"q": q, "k": k, "v": v, "extras": extras, "outcome": outcome, "pairs": pairs, "counter": counter}
        self._launch(stream, target, grad_q, shared | {"grad_k": grad_k, "grad_v": grad_v})
        return Gradients(q=grad_q, k=grad_k.to(q.dtype), v=grad_v.to(q.dtype), delta=pairs[..., 1])

    def _queries_target(self, grad_q: Tensor) -> Tensor:
        """Return what the main kernels write the queries' gradient to."""
        return grad_q

    def _launch(self, stream: int, target: Tensor, grad_q: Tensor, shared: dict[str, Any]) -> None:
        raise NotImplementedError

    def _job(self, section: int, writes_grad_q: bool) -> Job:
        call = self.call
        problem = call.problem
        return Job(
            batch=records.batch_of(problem, call.extras, call.cache),
            mask=records.mask_of(problem.options),
            stats=pointer("outcome.stats", torch.float32),
            pairs=pointer("pairs", torch.float32),
            grad_q=pointer("grad_q", self.grad_q, ALIGNED) if writes_grad_q else None,
            grad_k=pointer("grad_k", self.grad_k, ALIGNED),
            grad_v=pointer("grad_v", self.grad_v, ALIGNED),
            heads=problem.heads,
            section=section,
            **records.scoring_of(problem, call.extras, call.cache)._asdict(),
        )

    def _query_maps(self, config: HopperConfig, tokens: int, make: Any = clipped_map) -> tuple[Any, Any]:
        """Describe the maps of q and of the output's gradient."""
        call = self.call
        q_map = make(call.dtype, self.q_shape, config.qk, call.q.strides, tokens)
        grad_out_map = make(call.dtype, self.q_shape, config.v, call.grad_out.strides, tokens)
        return q_map.argument("q"), grad_out_map.argument("outcome.grad_out")

    def _key_maps(self, config: HopperConfig, tokens: int) -> tuple[Any, Any]:
        """Describe the maps of k and v."""
        call = self.call
        k_map = clipped_map(call.dtype, self.k_shape, config.qk, call.k.strides, tokens)
        v_map = clipped_map(call.dtype, self.k_shape, config.v, call.v.strides, tokens)
        return k_map.argument("k"), v_map.argument("v")


class Fused(Backward):
    def __init__(self, call: BackwardCall, config: HopperConfig) -> None:
        width = config.qk.tile
        super().__init__(call, config.members, sums_width=width)
        problem = call.problem
        items = count_items(problem, call.cache.keys) // config.members
        self.blocks = min(items, call.gpu.multiprocessors)

        # The sums for q lie like its gradient, after a margin of one tile: see `_device.hopper.keys.sums_coords`.
        head_stride = width if config.tokens_first else problem.tokens * width
        token_stride = problem.heads * width if config.tokens_first else width
        self.margin = ROWS * token_stride
        self.margined_sums = runtime.contiguous((self.margin + self.rows * width,), torch.float32)
        sums_map = SwizzledMap(
            torch.float32,
            shape=(self.q_shape[0], problem.heads, problem.tokens + ROWS, width),
            strides=(problem.heads * problem.tokens * width, head_stride, token_stride, 1),
            block_shape=(1, 1, ROWS, ROWS),
        )
        q_desc, grad_out_desc = self._query_maps(config, ROWS)
        k_desc, v_desc = self._key_maps(config, TILE)
        self.main = Launcher(
            hydra_hopper_backward,
            config,
            call.device,
            q_desc=q_desc,
            k_desc=k_desc,
            v_desc=v_desc,
            grad_out_desc=grad_out_desc,
            sums_desc=sums_map.argument("margined_sums"),
            job=self._job(backward_section(problem, config), writes_grad_q=False),
            queue=Queue(counter=pointer("counter", torch.int32), items=items),
        )
        self.end = Launcher(
            hydra_end_backward,
            self.begin.config,
            call.device,
            sums=pointer("sums", torch.float32, ALIGNED),
            grad_q=pointer("grad_q", self.grad_q, ALIGNED),
            rows=int64(self.rows),
            scale=problem.prescale * problem.score_scale,
        )

    def _queries_target(self, grad_q: Tensor) -> Tensor:
        return runtime.allocate(*self.margined_sums)

    def _launch(self, stream: int, target: Tensor, grad_q: Tensor, shared: dict[str, Any]) -> None:
        sums = target[self.margin :]
        self.begin.run(self.passes, stream, outcome=shared["outcome"], pairs=shared["pairs"], sums=sums)
        self.main.run(self.blocks, stream, margined_sums=target, **shared)
        self.end.run(self.passes, stream, sums=sums, grad_q=grad_q)


class Sweeps(Backward):
    def __init__(self, call: BackwardCall, configs: Sequence[SweepConfig]) -> None:
        super().__init__(call, members=configs[-1].members, sums_width=None)
        self.sweeps = [self._sweep(config) for config in configs]

    def _sweep(self, config: SweepConfig) -> tuple[Launcher, int]:
        """Return a sweep's launcher, and its number of blocks."""
        call = self.call
        problem = call.problem
        if config.holds_keys:
            held = self._key_maps(config, config.block_m)
            streamed = self._query_maps(config, config.block_n)
            items = count_items(problem, call.cache.keys, config.block_m) // config.members
            section = backward_section(problem, config)
        else:
            held = self._query_maps(config, config.block_m, make=plain_map)
            streamed = self._key_maps(config, config.block_n)
            items = count_items(problem, problem.tokens, config.block_m)
            section = forward_section(problem, call.cache.keys)
        launcher = Launcher(
            hydra_hopper_sweep,
            config,
            call.device,
            held_qk_desc=held[0],
            held_v_desc=held[1],
            qk_desc=streamed[0],
            v_desc=streamed[1],
            job=self._job(section, writes_grad_q=True),
            queue=Queue(counter=pointer("counter", torch.int32), items=items),
        )
        return launcher, min(items, call.gpu.multiprocessors)

    def _launch(self, stream: int, target: Tensor, grad_q: Tensor, shared: dict[str, Any]) -> None:
        self.begin.run(self.passes, stream, outcome=shared["outcome"], pairs=shared["pairs"], sums=None)
        for launcher, blocks in self.sweeps:
            launcher.run(blocks, stream, grad_q=target, **shared)
