"""A warp's matrix products with the patches of a band."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from .walk import PATCH, factor_layout, product_layout, right_factor


@gluon.jit
def empty_sums(V: gl.constexpr) -> gl.tensor:
    return gl.zeros([V.warps, PATCH, V.dim], gl.float32, product_layout(V.warps))


@gluon.jit
def dots(
    rows: gl.tensor,
    ring: gl.shared_memory_descriptor,
    slot: gl.tensor,
    INDEX: gl.constexpr,
    TENSOR: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    """Return the dot products of the rows with the columns of a patch."""
    blank = gl.zeros([V.warps, PATCH, PATCH], gl.float32, product_layout(V.warps))
    return mma_v2(rows, right_factor(ring, slot, INDEX, TENSOR, True, V), blank)


@gluon.jit
def add_weighted(
    sums: gl.tensor,
    weights: gl.tensor,
    ring: gl.shared_memory_descriptor,
    slot: gl.tensor,
    INDEX: gl.constexpr,
    TENSOR: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    """Add the weighted columns of a patch to each row's sums."""
    left = gl.convert_layout(weights.to(ring.dtype), factor_layout(0, V.warps), assert_trivial=True)
    return mma_v2(left, right_factor(ring, slot, INDEX, TENSOR, False, V), sums)
