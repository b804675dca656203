"""The forward pass on the GPU: allocate the results, and run the chosen kernels."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .._call.arguments import Inputs, Results, Spec
from .._common import runtime
from .._common.families import Run
from .._common.torch_state import tf32_allowed
from . import choose
from .layouts import result_layouts
from .problem import Call


def prepare_forward(spec: Spec, inputs: Inputs, want_lse: bool, train: bool) -> Callable[[Inputs], Results]:
    """Prepare for the calls whose inputs lie in memory like these."""
    gpu = runtime.describe(inputs.q.device)
    device_index = inputs.q.get_device()
    fp32 = inputs.q.dtype is torch.float32
    (out_shape, out_strides, dtype), lse_layout, stats_layout = result_layouts(inputs, want_lse, train)
    chosen: dict[bool, Run] = {}  # The key is whether TF32 is allowed, which no guard sees.

    def run(inputs: Inputs) -> Results:
        if device_index != runtime.current_device():
            with torch.cuda.device(device_index):
                return run(inputs)
        tf32 = fp32 and tf32_allowed()
        if tf32 not in chosen:
            chosen[tf32] = choose.forward(Call(spec, gpu, inputs, tf32, want_lse=want_lse, train=train))
        out = runtime.allocate(out_shape, out_strides, dtype)
        lse = lse_layout and runtime.allocate(*lse_layout)
        stats = stats_layout and runtime.allocate(*stats_layout)
        chosen[tf32](inputs, out, lse, stats, runtime.current_stream(device_index))
        return out, lse, stats

    return run


def prepare_shortcut(spec: Spec, inputs: Inputs, want_lse: bool) -> Callable[[int, int, int], Results] | None:
    """Return inference as a function of the addresses of q, k and v, or None if it needs more than those.

    That saves a microsecond, which counts where a small window's eager call waits for the host.
    """
    if inputs.q.dtype is torch.float32:  # Each such call must ask whether TF32 is allowed.
        return None
    call = Call(spec, runtime.describe(inputs.q.device), inputs, tf32=False, want_lse=want_lse, train=False)
    launch = choose.forward_by_address(call)
    if launch is None:
        return None
    device_index = inputs.q.get_device()
    (out_shape, out_strides, dtype), lse_layout, _ = result_layouts(inputs, want_lse, train=False)

    def run(q_at: int, k_at: int, v_at: int) -> Results:
        if device_index != runtime.current_device():
            with torch.cuda.device(device_index):
                return run(q_at, k_at, v_at)
        out = runtime.allocate(out_shape, out_strides, dtype)
        lse = lse_layout and runtime.allocate(*lse_layout)
        lse_at = None if lse is None else lse.data_ptr()
        launch(runtime.current_stream(device_index), q_at, k_at, v_at, out.data_ptr(), lse_at)
        return out, lse, None

    return run
