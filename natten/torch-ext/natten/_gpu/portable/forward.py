"""Launching the portable forward kernel."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from ..._call.arguments import Inputs
from ..._common.families import Accepted, Run
from ..._common.packing import begin_packed
from ..layouts import result_layouts, stand_in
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
    out, lse, stats = result_layouts(inputs, call.want_lse, call.train)
    given = {
        **fields_of("inputs", inputs, "q", "k", "v", "extra_k", "extra_v", "padding", "extra_padding"),
        "out": Given("out", stand_in(out)),
        "lse": Given("lse", stand_in(lse) if lse else None),
        "stats": Given("stats", stand_in(stats) if stats else None),
    }
    return bind(Role.FORWARD, call, given)
