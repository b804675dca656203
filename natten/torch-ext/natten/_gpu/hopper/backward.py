"""The warp-specialised backward pass: a small kernel that prepares it, and then the fused kernel or the sweeps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._call.arguments import Inputs, Outcome, Spec
from ..._common import runtime
from ..._common.gpu import Gpu
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, int64, pointer
from ..._device.hopper.kernels import natten_begin_backward, natten_end_backward
from .keys import ExtraKeyGradients, KeyGradients, Keys
from .maps import COUNTER, SUMMARIES, sums_layout, without_padding
from .plan import HopperConfig, SweepConfig
from .queries import QuerySweep

# A query's summary has its base, shift and delta.
SUMMARY_FLOATS = 3


class Backward:
    """`configs` are those of `plan.backward_configs`."""

    def __init__(
        self, spec: Spec, gpu: Gpu, configs: Sequence[HopperConfig], inputs: Inputs, grad_lse: Tensor | None
    ) -> None:
        inputs = without_padding(inputs, keys_too=True)
        q = inputs.q
        batch, *grid, heads, _ = q.shape
        rows = batch * math.prod(grid) * heads
        config = configs[0]
        fused = not isinstance(config, SweepConfig)
        self.passes = ceil_div(rows, config.pass_rows)
        self.summaries = runtime.contiguous((SUMMARY_FLOATS * rows,), torch.float32)
        self.begin = Launcher(
            natten_begin_backward,
            config,
            q.device,
            out=pointer("outcome.out", q.dtype, ALIGNED),
            stats=pointer("outcome.stats", torch.float32, ALIGNED),
            grad_out=pointer("outcome.grad_out", q.dtype, ALIGNED),
            grad_lse=pointer("outcome.grad_lse", grad_lse, ALIGNED),
            summaries=SUMMARIES,
            sums=pointer("sums", torch.float32 if fused else None, ALIGNED),
            counter=COUNTER,
            rows=int64(rows),
            tokens=math.prod(grid),
            heads=heads,
        )
        for_keys = [each for each in configs if each.transposed]
        keys, extra_keys = _keys_of(inputs)
        self.keys = KeyGradients(spec, gpu, for_keys, q, keys)
        self.extra_keys = None if inputs.extra_k is None else ExtraKeyGradients(spec, gpu, for_keys, q, extra_keys)
        self.sums = sums_layout(q, config) if fused else None
        self.queries = QuerySums(spec, config, q) if fused else QuerySweep(spec, gpu, config, inputs)

    def run(self, inputs: Inputs, outcome: Outcome, stream: int) -> list[Tensor]:
        inputs = without_padding(inputs, keys_too=True)
        keys, extra_keys = _keys_of(inputs)
        shared: dict[str, Any] = {
            "outcome": Outcome._make(x if x is None else _dense_and_aligned(x) for x in outcome),
            "summaries": runtime.allocate(*self.summaries),
            "counter": runtime.allocate((1,), (1,), torch.int32),
        }
        if self.sums:
            shared["sums"] = runtime.allocate(*self.sums)
        self.begin.run(self.passes, stream, **{"sums": None, **shared})
        grads = self.keys.run(inputs.q, keys, stream, shared)
        if self.extra_keys:
            grads += self.extra_keys.run(inputs.q, extra_keys, stream, shared)
        return [self.queries.run(inputs, stream, shared), *grads]


class QuerySums:
    """The queries' gradients, from the sums that the fused kernel has left."""

    def __init__(self, spec: Spec, config: HopperConfig, q: Tensor) -> None:
        rows = math.prod(q.shape[:-1])
        self.blocks = ceil_div(rows, config.pass_rows)
        self.grad_q = runtime.contiguous(q.shape, q.dtype)
        self.launcher = Launcher(
            natten_end_backward,
            config,
            q.device,
            sums=pointer("sums", torch.float32, ALIGNED),
            grad_q=pointer("grad_q", q.dtype, ALIGNED),
            rows=int64(rows),
            scale=float(spec.scale),
        )

    def run(self, inputs: Inputs, stream: int, shared: dict[str, Any]) -> Tensor:
        grad_q = runtime.allocate(*self.grad_q)
        self.launcher.run(self.blocks, stream, sums=shared["sums"], grad_q=grad_q)
        return grad_q


def _keys_of(inputs: Any) -> tuple[Keys, Keys]:
    """Return the grid's keys and the additional ones."""
    return Keys(inputs.k, inputs.v, inputs.padding), Keys(inputs.extra_k, inputs.extra_v, inputs.extra_padding)


def _dense_and_aligned(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format) if x.data_ptr() & 15 else x.contiguous()
