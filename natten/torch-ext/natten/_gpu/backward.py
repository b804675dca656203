"""The backward pass on the GPU."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._call.arguments import Inputs, Outcome, Spec
from .._common import runtime
from .._common.families import Run
from .._common.torch_state import tf32_allowed
from ..context import are_deterministic_algorithms_enabled
from . import choose
from .problem import Call


def prepare_backward(spec: Spec, inputs: Inputs) -> Callable[[Inputs, Outcome], list[Tensor]]:
    """Prepare for the calls whose tensors lie in memory like these and like the first call's outcome."""
    gpu = runtime.describe(inputs.q.device)
    device_index = inputs.q.get_device()
    fp32 = inputs.q.dtype is torch.float32
    chosen: dict[tuple[bool, bool], Run] = {}

    def run(inputs: Inputs, outcome: Outcome) -> list[Tensor]:
        if device_index != runtime.current_device():
            with torch.cuda.device(device_index):
                return run(inputs, outcome)
        tf32 = fp32 and tf32_allowed()
        deterministic = torch.are_deterministic_algorithms_enabled() or are_deterministic_algorithms_enabled()
        if (tf32, deterministic) not in chosen:
            call = Call(spec, gpu, inputs, tf32, outcome=outcome, deterministic=deterministic)
            chosen[tf32, deterministic] = choose.backward(call)
        return chosen[tf32, deterministic](inputs, outcome, runtime.current_stream(device_index))

    return run
