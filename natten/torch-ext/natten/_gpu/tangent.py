"""Forward-mode derivatives on the GPU. Only the portable kernels have them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._call.arguments import Inputs, Spec
from .._call.tangents import Tangents
from .._common import runtime
from .._common.families import Run
from .._common.torch_state import tf32_allowed
from . import portable
from .problem import Call


def prepare_tangent(spec: Spec, inputs: Inputs) -> Callable[[Inputs, Tensor, Tangents], tuple[Tensor, Tensor]]:
    """Prepare for the calls whose tensors lie in memory like these and like the first call's output and tangents."""
    gpu = runtime.describe(inputs.q.device)
    device_index = inputs.q.get_device()
    fp32 = inputs.q.dtype is torch.float32
    chosen: dict[bool, Run] = {}

    def run(inputs: Inputs, out: Tensor, tangents: Tangents) -> tuple[Tensor, Tensor]:
        if device_index != runtime.current_device():
            with torch.cuda.device(device_index):
                return run(inputs, out, tangents)
        tf32 = fp32 and tf32_allowed()
        if tf32 not in chosen:
            chosen[tf32] = portable.prepare_tangent(Call(spec, gpu, inputs, tf32), out, tangents)
        return chosen[tf32](inputs, out, tangents, runtime.current_stream(device_index))

    return run
