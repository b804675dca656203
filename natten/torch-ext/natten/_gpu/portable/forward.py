"""Launching the portable forward kernel."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ..._call.arguments import STATS, Inputs
from ..._common.families import Accepted, Run
from ..._common.packing import begin_packed
from ..._common.runtime import contiguous
from ..layouts import stand_in
from ..problem import Call, Role
from .bias import TableCopier
from .binding import Binding, Given, bind, fields_of


def prepare_forward(call: Call) -> Accepted:
    inputs = call.inputs
    launcher, blocks = _bind(call)
    copy_table = None if inputs.rpb is None else TableCopier(inputs.rpb, launcher.config.table)
    packed = inputs.cu_seqlens_q is not None

    def run(inputs: Inputs, out: Tensor, lse: Tensor | None, stats: Tensor | None, stream: int) -> None:
        if packed:
            inputs = begin_packed(inputs, (out, stats), lse)
        if blocks:
            table = copy_table and copy_table(inputs.rpb, stream)
            launcher.run(blocks, stream, inputs=inputs, out=out, lse=lse, stats=stats, table=table)

    return Accepted("portable", (launcher.config,), run)


def forward_by_address(call: Call) -> Run | None:
    """Return `run(stream, q, k, v, out, lse)`, which takes addresses, or None if the call needs more than those."""
    launcher, blocks = _bind(call)
    launch = launcher.by_address("inputs.q", "inputs.k", "inputs.v", "out", "lse") if blocks else None
    return None if launch is None else partial(launch, blocks)


def _bind(call: Call) -> Binding:
    inputs = call.inputs
    rows = inputs.q.shape[:-1]
    given = {
        **fields_of("inputs", inputs, "q", "k", "v", "extra_k", "extra_v", "padding"),
        "out": Given("out", stand_in(contiguous((*rows, inputs.v.shape[-1]), inputs.q.dtype))),
        "lse": Given("lse", stand_in(contiguous(rows, torch.float32)) if call.want_lse else None),
        "stats": Given("stats", stand_in(contiguous((*rows, STATS), torch.float32)) if call.train else None),
    }
    return bind(Role.FORWARD, call, given)
