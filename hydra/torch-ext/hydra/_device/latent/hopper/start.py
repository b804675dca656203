"""What each of the kernels does first."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...._common.device.ptx import follow_previous_kernel
from ..planner import LANES, plan_share
from ..records import Call


@gluon.jit
def start(call: Call, V: gl.constexpr) -> None:
    """Publish any new barriers, wait for the previous kernel, and find this block's work."""
    fence_async_shared()
    follow_previous_kernel(V)
    if V.planned:
        LAYOUT: gl.constexpr = gl.BlockedLayout([LANES // (32 * V.warps)], [32], [V.warps], [0])
        plan_share(call, gl.arange(0, LANES, LAYOUT), V)
