"""The loop of the forward pass over a work list, for queries and a cache that are both in e4m3.

Both products run on the codes, and the weights are rounded as in `_common.eight_bit`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..._common.device.numerics import LOG2E, NEG_INF
from ..._common.eight_bit.sums import WEIGHT_BITS, Sums, Weights, add_values, as_codes, empty_sums, layout_of
from ..._common.hopper.rings import ROWS, release, take
from ..._common.hopper.softmax import softmax_step, sums_by_thread

# A scale of 0 would turn the -inf of hidden keys into NaN.
MIN_GAIN = gl.constexpr(1e-37)


@gluon.jit
def codes_of(q: gl.shared_memory_descriptor, scale: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    """Narrow a tile of queries that were widened to bf16. They take the scale's sign."""
    rows = q.load(gl.DotOperandLayout(0, layout_of(KEYS), 4)).to(gl.float32)
    return (rows * gl.where(scale < 0, -1.0, 1.0)).to(gl.float8e4nv)


@gluon.jit
def sweep(
    CURSOR_AT: gl.constexpr,
    MASKED: gl.constexpr,
    job: gl.tuple,
    work: gl.tuple,
    bounds: gl.tuple,
    q: gl.tensor,
    scale: gl.tensor,
    rings: gl.tuple,
    V: gl.constexpr,
) -> Sums:
    """Attend over a work item's tiles. The two jit functions are those of `listed`."""
    SCORES: gl.constexpr = layout_of(V.block_n)
    gain = gl.abs(scale) * LOG2E + MIN_GAIN
    nothing = gl.full([ROWS], NEG_INF, gl.float32, gl.SliceLayout(1, SCORES))
    blank = gl.zeros([ROWS, V.block_n], gl.float32, SCORES)
    sums = empty_sums(V.block_n, V.v.tile)
    for step in range(work.steps):
        turn = work.turn + step
        coming = warpgroup_mma(q, take(rings.k, turn).permute((1, 0)), blank, use_acc=False, is_async=True)
        cursor = CURSOR_AT(job, step, V)
        products = warpgroup_mma_wait(0, deps=[coming])
        release(rings.k, turn)
        exact, top, _ = softmax_step(MASKED(products, job, bounds, cursor, V), nothing, gain, WEIGHT_BITS)
        weights = Weights(codes=as_codes(exact), top_score=top * gain, total=sums_by_thread(exact), value_scale=1.0)
        sums = add_values(sums, weights, take(rings.v, turn))
        release(rings.v, turn)
    return sums
