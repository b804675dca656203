"""Reading keys and values, and ordering those reads after the previous kernel."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow_previous_kernel(V: tl.constexpr) -> None:
    """Under programmatic dependent launch a kernel starts early, and may load or store only after this."""
    if V.dependent_launch:
        gdc_wait()
        # At once: blocks that start as ours end crowd onto the first free multiprocessors, and run 4% slower.
        gdc_launch_dependents()


@triton.jit
def known_strides(b: tl.tensor, h: tl.tensor, t: tl.tensor, d: tl.tensor, ALIGNED: tl.constexpr) -> tl.tuple:
    """The same strides, in a form from which the compiler can tell that 16-byte loads are safe."""
    if ALIGNED:
        return b // 8 * 8, h // 8 * 8, t // 8 * 8, 1
    else:
        return b, h, t, d


@triton.jit
def load_keys(source: tl.tuple, key: tl.tensor, wanted: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A tile of K or V. Unwanted keys read as zeros: they may hold NaN, which a zero weight would not remove."""
    base, stride_t, stride_d = source
    column = tl.arange(0, V.block_d)
    pointers = base + key.to(tl.int64)[:, None] * stride_t + column.to(tl.int64) * stride_d
    return tl.load(pointers, wanted[:, None] & (column < V.head_dim), 0.0)


@triton.jit
def prefetch_keys(source: tl.tuple, key: tl.tensor, stop: tl.tensor, V: tl.constexpr) -> None:
    """Start moving the dense rows `key` below `stop` to the L2. It is coherent, so earlier writes may be pending."""
    base, stride_t, _ = source
    LINE: tl.constexpr = 1024 // base.dtype.element_ty.primitive_bitwidth
    column = tl.arange(0, (V.block_d + LINE - 1) // LINE) * LINE
    wanted = (key < stop)[:, None] & (column < V.head_dim)
    tl.inline_asm_elementwise(
        "{ .reg .pred wanted; setp.ne.s32 wanted, $2, 0; @wanted prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [base + key.to(tl.int64)[:, None] * stride_t + column, wanted.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
