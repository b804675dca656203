"""The kernel family of `precision="fp8"`. As in `hopper`, its kernels are imported when a prepared call first runs."""

from __future__ import annotations

from typing import Any

from ..._call.arguments import Inputs
from ..._common.eight_bit.formats import FAMILY, refuse_gpu
from ..._common.families import Accepted, Run, lazily
from ..problem import Call
from . import plan


def accept_forward(call: Call) -> Accepted:
    refuse_gpu(call.gpu)
    spec = call.spec
    gpu = call.gpu
    boxes = plan.best_boxes(spec.axes, call.inputs.q.shape[1:-2], call.inputs.k.shape[1:-2])
    configs = plan.configs_of(call, boxes)

    def prepare(inputs: Inputs, out: Any, lse: Any, stats: Any, stream: int) -> Run:
        from .forward import Forward

        return Forward(spec, gpu, boxes, configs, inputs, lse).run

    return Accepted(FAMILY, configs, lazily(prepare))
