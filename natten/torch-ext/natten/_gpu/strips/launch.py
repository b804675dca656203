"""Launching the strip kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._call.arguments import Inputs, Outcome
from ..._common import runtime
from ..._common.launcher import Launcher
from ..._common.parameters import pointer
from ..._device.strips.keys import RECORD, natten_strip_key_gradients
from ..._device.strips.queries import natten_strip_forward, natten_strip_query_gradients
from ..._device.strips.walk import Layout
from ..layouts import check_blocks, result_layouts, stand_in, strided
from ..problem import Call
from .plan import Plan


class Forward:
    def __init__(self, call: Call, plan: Plan) -> None:
        out, lse, stats = result_layouts(call.inputs, call.want_lse, call.train)
        self.blocks = check_blocks(plan.blocks, call.inputs.q)
        self.launcher = _launcher(
            natten_strip_forward,
            call,
            plan,
            out=_tokens("out", stand_in(out)),
            lse=_floats("lse", stand_in(lse)[..., None] if lse else None),
            stats=_floats("stats", stand_in(stats) if stats else None),
        )

    def run(self, inputs: Inputs, out: Tensor, lse: Tensor | None, stats: Tensor | None, stream: int) -> None:
        self.launcher.run(self.blocks, stream, inputs=inputs, out=out, lse=lse, stats=stats)


class Backward:
    def __init__(self, call: Call, for_queries: Plan, for_keys: Plan) -> None:
        q = call.inputs.q
        outcome: Any = call.outcome
        batch, *grid, heads, _ = q.shape
        self.blocks = check_blocks(for_queries.blocks, q), check_blocks(for_keys.blocks, q)
        self.grad = runtime.contiguous(q.shape, q.dtype)
        # With the heads first, a band's summaries are two runs.
        self.summary = runtime.contiguous((batch, heads, *grid, RECORD.value), torch.float32)
        summary = strided("summary", stand_in(self.summary).movedim(1, -2), alignment=RECORD.value)
        grad_out = _tokens("outcome.grad_out", outcome.grad_out)
        self.queries = _launcher(
            natten_strip_query_gradients,
            call,
            for_queries,
            out=_tokens("outcome.out", outcome.out),
            stats=_floats("outcome.stats", outcome.stats),
            grad_out=grad_out,
            grad_lse=_floats("outcome.grad_lse", None if outcome.grad_lse is None else outcome.grad_lse[..., None]),
            grad_q=_tokens("grad_q", stand_in(self.grad)),
            summary=summary,
        )
        self.keys = _launcher(
            natten_strip_key_gradients,
            call,
            for_keys,
            grad_out=grad_out,
            summary=summary,
            grad_k=_tokens("grad_k", stand_in(self.grad)),
            grad_v=_tokens("grad_v", stand_in(self.grad)),
        )

    def run(self, inputs: Inputs, outcome: Outcome, stream: int) -> list[Tensor]:
        grad_q, grad_k, grad_v = (runtime.allocate(*self.grad) for _ in range(3))
        shared = {"inputs": inputs, "outcome": outcome, "summary": runtime.allocate(*self.summary)}
        query_blocks, key_blocks = self.blocks
        self.queries.run(query_blocks, stream, grad_q=grad_q, **shared)
        self.keys.run(key_blocks, stream, grad_k=grad_k, grad_v=grad_v, **shared)
        return [grad_q, grad_k, grad_v]


def _tokens(path: str, like: Tensor) -> Any:
    return strided(path, like, alignment=8)


def _floats(path: str, like: Tensor | None) -> Any:
    return pointer(path, None) if like is None else strided(path, like, alignment=1)


def _launcher(kernel: Any, call: Call, plan: Plan, **tensors: Any) -> Launcher:
    q, k, v, *_ = call.inputs
    layout = Layout(
        heads=q.shape[-2],
        tokens=tuple(q.shape[1:3]),
        dilations=tuple(axis.dilation for axis in call.spec.axes),
        strips=plan.strips,
        stretches=plan.stretches,
        steps=plan.steps,
        lead=plan.lead,
    )
    return Launcher(
        kernel,
        plan.config,
        q.device,
        q=_tokens("inputs.q", q),
        k=_tokens("inputs.k", k),
        v=_tokens("inputs.v", v),
        layout=layout,
        scale=float(call.spec.scale),
        **tensors,
    )
