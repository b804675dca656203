"""The score hook of the warp-specialised kernels. It rounds as the portable one in `_device.scores` does.

A tile's rows are queries or keys, and its columns are the others. A `job` has the fields of a `Scoring`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import LOG2E, NEG_INF
from ..._common.hopper.rings import columns_of
from ..dropout import reaches


@gluon.jit
def capped(products: gl.tensor, prescale: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Return the capped products."""
    if V.has_softcap:  # This tanh is off by up to 2e-7, which only a small cap can afford.
        growth = gl.exp2(products * (prescale * (2 * LOG2E))) + 1
        inverse = gl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [growth], gl.float32, is_pure=True, pack=1
        )
        products = 1 - 2 * inverse
    elif V.has_prescale:
        products = gl.fma(products, prescale, 0.0)
    return products


@gluon.jit
def biased(scores: gl.tensor, job: gl.tuple, entries: gl.tensor, ahead: gl.tensor, slope: gl.tensor) -> gl.tensor:
    """Turn capped products into scores, with -inf for the pairs that a mask of bools hides.

    `entries` are the mask's, or None. `ahead` is each row's position less that of the first column.
    """
    bias = None
    seen = None
    if entries is not None:
        if entries.dtype.is_floating():
            bias = entries.to(gl.float32)
        else:
            seen = entries != 0
    if job.slopes is not None:  # Each row's position is converted once.
        varying, constant = columns_of(scores)
        distance = gl.abs((ahead[:, None] - varying).to(gl.float32) - constant.to(gl.float32))
        bias = distance * -slope if bias is None else gl.fma(distance, -slope, bias)
    if bias is not None:
        scores = gl.fma(scores, job.product_scale, bias)
    if seen is not None:
        scores = gl.where(seen, scores, NEG_INF)
    return scores


@gluon.jit
def spread_columns(first: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Return the positions of a tile's columns, one for each thread.

    Computing one column's word for dropout and handing it round is cheaper than computing all that a thread needs.
    """
    return first + gl.arange(0, V.block_n, gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def kept_pairs(job: gl.tuple, of_rows: gl.tensor, of_columns: gl.tensor) -> gl.tensor:
    """Return which pairs dropout keeps, given the words of the rows, and those of `spread_columns`."""
    row_words = of_rows[:, None]
    return reaches(
        job.dropout, row_words, gl.convert_layout(of_columns, gl.SliceLayout(0, row_words.type.layout))[None, :]
    )
