"""The kernel family of `precision="fp8"`. As in `hopper`, its kernels are imported when a prepared call first runs."""

from __future__ import annotations

from typing import Any

from ..._common.eight_bit.formats import FAMILY, refuse_gpu
from ..._common.families import Accepted, Run, lazily
from ..layouts import Extent, ForwardCall
from . import plan


def accept_forward(call: ForwardCall, extent: Extent) -> Accepted:
    refuse_gpu(call.gpu)
    configs = plan.quantise_config(call.problem), plan.attention_config(call.problem)

    def prepare(*_: Any) -> Run:
        from .forward import Forward

        return Forward(call, extent, *configs).run

    return Accepted(FAMILY, configs, lazily(prepare))
