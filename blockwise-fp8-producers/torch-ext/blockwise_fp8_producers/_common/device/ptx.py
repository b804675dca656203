# Generated from common/device/ptx.py by `scripts/run sync`. Edit that file, not this one.
"""The instructions that portable kernels need and Triton's language lacks."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .numerics import INTERPRETED


@triton.jit
def follow_previous_kernel(V: tl.constexpr) -> None:
    """Wait for the previous kernel. Under programmatic dependent launch, a kernel may load or store only after this."""
    if V.dependent_launch:
        gdc_wait()
        # The next kernel may start at once. Blocks that start only as ours end crowd onto the first free
        # multiprocessors, and run 4% slower.
        gdc_launch_dependents()


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    """Return the logarithm in one instruction, with an absolute error near 2^-22."""
    if INTERPRETED:
        return tl.log2(x)
    else:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def load_in_place(pointers: tl.tensor) -> tl.tensor:
    """Load fp32 constants in the layout of their user. `tl.load` would pick its own, and go through shared memory."""
    if INTERPRETED:
        return tl.load(pointers)
    else:
        addresses = pointers.to(tl.int64)
        return tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [addresses], tl.float32, is_pure=True, pack=1
        )


@triton.jit
def prefetch(addresses: tl.tensor, wanted: tl.tensor) -> None:
    """Start moving these addresses' lines to the L2. It is coherent, so earlier writes may still be pending."""
    tl.inline_asm_elementwise(
        "{ .reg .pred wanted; setp.ne.s32 wanted, $2, 0; @wanted prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [addresses, wanted.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
