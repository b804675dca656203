"""Launching the kernel for forward-mode derivatives."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._call.arguments import Inputs
from ..._call.tangents import Tangents
from ..._common import runtime
from ..._common.families import Run
from ..._common.packing import begin_packed
from ..._common.parameters import pointer
from ..layouts import stand_in
from ..problem import Call, Role
from .bias import TableCopier
from .binding import Given, bind, fields_of

TOKENS = "q", "k", "v", "extra_k", "extra_v"


def prepare_tangent(call: Call, out: Tensor, tangents: Tangents) -> Run:
    """Return `run(inputs, out, tangents, stream)`, which returns the tangents of the output and the lse."""
    inputs = call.inputs
    out_layout = runtime.contiguous(out.shape, out.dtype)
    lse_layout = runtime.contiguous(out.shape[:-1], torch.float32)
    given = {
        **fields_of("inputs", inputs, *TOKENS, "padding", "extra_padding"),
        **{f"tangent_{name}": each for name, each in fields_of("tangents", tangents, *TOKENS).items()},
        "out": Given("out", out),
        "tangent_out": Given("tangent_out", stand_in(out_layout)),
        "tangent_lse": Given("tangent_lse", stand_in(lse_layout)),
    }
    tangent_table = pointer("tangent_table", None if tangents.rpb is None else torch.float32)
    launcher, blocks = bind(Role.TANGENT, call, given, tangent_table=tangent_table)
    copy_table = None if inputs.rpb is None else TableCopier(inputs.rpb, launcher.config.table)
    copy_tangent_table = None if tangents.rpb is None else TableCopier(tangents.rpb, launcher.config.table)
    packed = inputs.cu_seqlens_q is not None

    def run(inputs: Inputs, out: Tensor, tangents: Tangents, stream: int) -> tuple[Tensor, Tensor]:
        tangent_out = runtime.allocate(*out_layout)
        tangent_lse = runtime.allocate(*lse_layout)
        if packed:
            inputs = begin_packed(inputs, (tangent_out, tangent_lse))
        if blocks:
            launcher.run(
                blocks,
                stream,
                inputs=inputs,
                out=out,
                tangents=tangents,
                tangent_out=tangent_out,
                tangent_lse=tangent_lse,
                table=copy_table and copy_table(inputs.rpb, stream),
                tangent_table=copy_tangent_table and copy_tangent_table(tangents.rpb, stream),
            )
        return tangent_out, tangent_lse

    return run
