"""Launching the portable backward pass: a kernel for the queries' gradients, and one for the keys' and values'."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._call.arguments import Inputs, Outcome, Spec, full_axis
from ..._common import runtime
from ..._common.families import Accepted
from ..._common.integers import ceil_div
from ..._common.packing import begin_packed
from ..._common.runtime import TensorLayout
from ..layouts import add_splits, corners_of, stand_in
from ..problem import Call, Role
from .bias import GradientFinisher, TableCopier, bins_for
from .binding import Given, bind, fields_of
from .plan import SUMMARY

# A split of the additional keys' gradients is worth a block if it has this many queries.
QUERIES_PER_SPLIT = 256


class Backward:
    def __init__(self, call: Call) -> None:
        inputs = call.inputs
        self.grad_q, self.grad_k, self.grad_v = (
            runtime.contiguous(x.shape, x.dtype) for x in (inputs.q, inputs.k, inputs.v)
        )
        self.summary = _summary_layout(inputs.q)
        self.bins = None
        if inputs.rpb is not None and call.spec.rpb_gradient:
            self.bins = bins_for(inputs.rpb, inputs.q, exact=call.deterministic)

        swept = {
            **fields_of("inputs", inputs, "q"),
            **fields_of("outcome", call.outcome, "grad_out"),
            "summary": Given("summary", stand_in(self.summary)),
        }
        shared = {**swept, **fields_of("inputs", inputs, "k", "v", "padding")}
        for_queries = {
            **shared,
            **fields_of("inputs", inputs, "extra_k", "extra_v", "extra_padding"),
            **fields_of("outcome", call.outcome, "out", "stats", "grad_lse"),
            "grad_q": Given("grad_q", stand_in(self.grad_q)),
        }
        for_keys = {
            **shared,
            "grad_k": Given("grad_k", stand_in(self.grad_k)),
            "grad_v": Given("grad_v", stand_in(self.grad_v)),
        }
        self.queries = bind(Role.QUERIES, call, for_queries, bins=stand_in(self.bins) if self.bins else None)
        self.keys = bind(Role.KEYS, call, for_keys)
        self.extra_keys = None if inputs.extra_k is None else ExtraKeys(call, swept)

        # Each kernel reads a copy of the bias with margins for its own boxes.
        self.query_table = self.key_table = self.finish_rpb = None
        if inputs.rpb is not None:
            self.query_table = TableCopier(inputs.rpb, self.queries.launcher.config.table)
            self.key_table = TableCopier(inputs.rpb, self.keys.launcher.config.table)
            if self.bins:
                self.finish_rpb = GradientFinisher(inputs.rpb, self.bins, self.queries.launcher.config.table)

    def run(self, inputs: Inputs, outcome: Outcome, stream: int) -> list[Tensor]:
        grad_q = runtime.allocate(*self.grad_q)
        grad_k = runtime.allocate(*self.grad_k)
        grad_v = runtime.allocate(*self.grad_v)
        grads = [grad_q, grad_k, grad_v]
        if inputs.cu_seqlens_q is not None:
            inputs = begin_packed(inputs, grads)
        shared: dict[str, Any] = {"inputs": inputs, "outcome": outcome, "summary": runtime.allocate(*self.summary)}
        bins: Any = self.bins and runtime.allocate(*self.bins).zero_()
        launcher, blocks = self.queries
        if blocks:
            table = self.query_table and self.query_table(inputs.rpb, stream)
            launcher.run(blocks, stream, grad_q=grad_q, bins=bins, table=table, **shared)
        launcher, blocks = self.keys
        if blocks:
            table = self.key_table and self.key_table(inputs.rpb, stream)
            launcher.run(blocks, stream, grad_k=grad_k, grad_v=grad_v, table=table, **shared)
        if self.extra_keys:
            grads += self.extra_keys.run(stream, **shared)
        if self.finish_rpb:
            grads.append(self.finish_rpb(bins, stream))
        return grads


class ExtraKeys:
    """The gradients of the additional keys and values.

    Every query sees these few keys, so blocks share out the queries, and their sums are added afterwards.
    """

    def __init__(self, call: Call, swept: Mapping[str, Given]) -> None:
        inputs: Any = call.inputs
        batch, *grid, _, _ = inputs.q.shape
        _, extras, heads, _ = inputs.extra_k.shape
        blocks = max(batch * heads * ceil_div(extras, 64), 1)
        worthwhile = math.prod(grid) // max(QUERIES_PER_SPLIT, 4 * extras)
        self.splits = max(min(4 * call.gpu.multiprocessors // blocks, worthwhile), 1)
        # The kernel takes them for a grid of the same rank that is one line, and whose windows are unbounded.
        line = *(1 for _ in grid[1:]), extras
        k = inputs.extra_k.unflatten(1, line)
        v = inputs.extra_v.unflatten(1, line)
        padding = None if inputs.extra_padding is None else inputs.extra_padding.unflatten(1, line)
        self.k_sums = runtime.contiguous((batch * self.splits, *k.shape[1:]), torch.float32)
        self.v_sums = runtime.contiguous((batch * self.splits, *v.shape[1:]), torch.float32)
        given = {
            **swept,
            "k": Given("inputs.extra_k", k),
            "v": Given("inputs.extra_v", v),
            "padding": Given("inputs.extra_padding", padding),
            "grad_k": Given("k_sums", stand_in(self.k_sums)),
            "grad_v": Given("v_sums", stand_in(self.v_sums)),
        }
        unbounded = Spec((full_axis(),) * len(grid), call.spec.scale)
        corners = corners_of(call.spec.axes, inputs)
        call = call._replace(spec=unbounded, inputs=Inputs(inputs.q, k, v, grid_sizes=inputs.grid_sizes))
        self.binding = bind(Role.EXTRA_KEYS, call, given, self.splits, corners=corners)

    def run(self, stream: int, inputs: Any, outcome: Outcome, summary: Tensor) -> list[Tensor]:
        k_sums = runtime.allocate(*self.k_sums)
        v_sums = runtime.allocate(*self.v_sums)
        launcher, blocks = self.binding
        if blocks:
            launcher.run(
                blocks,
                stream,
                inputs=inputs,
                outcome=outcome,
                summary=summary,
                k_sums=k_sums,
                v_sums=v_sums,
                table=None,
            )
        return [add_splits(k_sums, self.splits, inputs.extra_k), add_splits(v_sums, self.splits, inputs.extra_v)]


def _summary_layout(q: Tensor) -> TensorLayout:
    """Return the layout of `[batch, *grid, heads, SUMMARY]` with the heads first, so a box is a few short runs."""
    batch, *grid, heads, _ = q.shape
    batch_stride, head_stride, *grid_strides, _ = runtime.contiguous((batch, heads, *grid, SUMMARY), q.dtype).strides
    return TensorLayout((batch, *grid, heads, SUMMARY), (batch_stride, *grid_strides, head_stride, 1), torch.float32)


def prepare_backward(call: Call) -> Accepted:
    backward = Backward(call)
    return Accepted("portable", (backward.queries.launcher.config, backward.keys.launcher.config), backward.run)
