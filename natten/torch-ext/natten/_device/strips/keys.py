"""The kernel whose rows are keys: the gradients of the keys and values.

Windows shift at the borders, so a key near one is seen by more queries than a step's bands hold. The bands that it
lacks are fetched for that step alone, through the ring's free slot.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..._common.device.numerics import LOG2E, NEG_INF
from ..._common.device.ptx import follow_previous_kernel
from ..._common.hopper.rings import barrier
from ..geometry import Interval
from ..memory import Strided
from .products import add_weighted, dots, empty_sums
from .walk import (
    LINES,
    PATCH,
    WIDTH,
    Layout,
    Plane,
    Walk,
    allocate_own,
    allocate_ring,
    async_load,
    band_tokens,
    fetch_band,
    fetch_own,
    find_walk,
    is_inner,
    own_warp,
    patch_tokens,
    plane_of,
    product_layout,
    slot_of,
    store_own,
    take_own,
)

# The tensors of a band.
QUERIES = gl.constexpr(0)
GRAD_OUTS = gl.constexpr(1)
# A query's summary has its base, shift and delta, and a fourth float that fills 16 bytes.
RECORD = gl.constexpr(4)


class Bands(NamedTuple):
    """The queries' side: its ring with a summary for each token, and where those come from."""

    ring: gl.shared_memory_descriptor
    summaries: gl.shared_memory_descriptor
    planes: gl.tuple
    summary_plane: Plane


class Rows(NamedTuple):
    """A step's keys and values, and along each axis the queries that see each."""

    k: gl.tensor
    v: gl.tensor
    lines: Interval
    places: Interval


@gluon.constexpr_function
def record_layout(warps: int) -> gl.DistributedLinearLayout:
    """Return a layout for `[warp, token, field]`, in which a thread has the records of its columns of a product."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 0, 1], [0, 0, 2], [0, 1, 0], [0, 8, 0]],
        lane_bases=[[0, 2, 0], [0, 4, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0]],
        warp_bases=[[1 << bit, 0, 0] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[warps, 16, 4],
    )


@gluon.jit
def seen_by(key: gl.tensor, walk: Walk, AXIS: gl.constexpr, V: gl.constexpr) -> Interval:
    """Return the queries that see a key along `AXIS`. A key beyond the grid counts as the last one."""
    WINDOW: gl.constexpr = V.windows[AXIS]
    length = walk.lengths[AXIS]
    key = gl.minimum(key, length - 1)
    start = gl.where(key < WINDOW, 0, key - (WINDOW - 1) // 2)
    stop = gl.where(key >= length - WINDOW, length, key + WINDOW // 2 + 1)
    return Interval(start, stop)


@gluon.jit
def contains(interval: Interval, position: gl.tensor) -> gl.tensor:
    return (position - interval.start).to(gl.uint32) < (interval.stop - interval.start).to(gl.uint32)


@gluon.jit
def fetch_queries(
    bands: Bands, slot: gl.tensor, walk: Walk, band: gl.tensor, wanted: gl.tensor, V: gl.constexpr
) -> None:
    """Start copying a band into a slot, and for each warp the summaries of the patches that it reads."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, RECORD], [1, 32, 1], [V.warps, 1, 1], [2, 1, 0])
    fetch_band(bands.ring, slot, bands.planes, walk, band, wanted, V)
    warp = gl.arange(0, V.warps, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None]
    token = gl.arange(0, bands.summaries.shape[2], gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :]
    field = gl.arange(0, RECORD, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    line, place, inside = band_tokens(walk, band, warp + (token >> 4), token, wanted, V)
    plane = bands.summary_plane
    addresses = plane.base + (line * plane.line_step + place * plane.token_step)[:, :, None] + field
    async_load(bands.summaries.index(slot), addresses, inside[:, :, None])


@gluon.jit
def fetch_step(
    own: gl.shared_memory_descriptor, planes: gl.tuple, bands: Bands, walk: Walk, step: gl.tensor, V: gl.constexpr
) -> None:
    """Start copying a step's rows and its last band."""
    band = step + V.bands - 1
    fetch_own(own, planes, walk, step, V)
    fetch_queries(bands, slot_of(band, V), walk, band, step < walk.stop, V)
    async_copy.commit_group()


@gluon.jit
def as_columns(x: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, product_layout(V.warps)), assert_trivial=True)[:, None, :]


@gluon.jit
def summaries_of(bands: Bands, slot: gl.tensor, INDEX: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Return the base, the shift and the delta of each warp's patch number `INDEX`, which broadcast over a product."""
    records = bands.summaries.index(slot).slice(INDEX * PATCH, PATCH, dim=1).load(record_layout(V.warps))
    even_fields, odd_fields = records.reshape([V.warps, PATCH, 2, 2]).split()
    base, delta = even_fields.split()
    shift, _ = odd_fields.split()
    return as_columns(base, V), as_columns(shift, V), as_columns(delta, V)


@gluon.jit
def add_band(
    sums: gl.tuple,
    rows: Rows,
    bands: Bands,
    slot: gl.tensor,
    walk: Walk,
    band: gl.tensor,
    log2_scale: gl.tensor,
    INNER: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """Return the sums for the keys and for the values, with those of a band's queries added.

    Both lines of an `INNER` band see both lines of keys, or lie beyond the grid, where their zeros add nothing.
    """
    grad_k, grad_v = sums
    query_line, query_place = patch_tokens(2, V)
    for INDEX in gl.static_range(V.patches):
        seen = contains(rows.places, walk.band_left + (own_warp() + INDEX) * WIDTH + query_place)
        if not INNER:
            seen &= contains(rows.lines, band * LINES - V.top + query_line)
        base, shift, delta = summaries_of(bands, slot, INDEX, V)
        scores = dots(rows.k, bands.ring, slot, INDEX, QUERIES, V) - base
        weights = gl.exp2(gl.where(seen, scores * log2_scale + shift, NEG_INF))
        grad_scores = weights * (dots(rows.v, bands.ring, slot, INDEX, GRAD_OUTS, V) - delta)
        grad_v = add_weighted(grad_v, weights, bands.ring, slot, INDEX, GRAD_OUTS, V)
        grad_k = add_weighted(grad_k, grad_scores, bands.ring, slot, INDEX, QUERIES, V)
    return grad_k, grad_v


@gluon.jit
def add_border_bands(
    sums: gl.tuple, rows: Rows, bands: Bands, walk: Walk, step: gl.tensor, log2_scale: gl.tensor, V: gl.constexpr
) -> gl.tuple:
    """Add the bands before and after those in the ring that also see this step's keys. Most steps have none."""
    first = (seen_by(step * LINES, walk, 0, V).start + V.top) >> 1
    last = (seen_by(step * LINES + 1, walk, 0, V).stop - 1 + V.top) >> 1
    before = gl.maximum(step - first, 0)
    after = gl.maximum(last + 1 - step - V.bands, 0)
    free = slot_of(step + V.bands, V)
    for index in range(before + after):
        band = step - before + index + gl.where(index < before, 0, V.bands)
        fetch_queries(bands, free, walk, band, True, V)
        async_copy.commit_group()
        async_copy.wait_group(0)
        barrier()
        sums = add_band(sums, rows, bands, free, walk, band, log2_scale, False, V)
        barrier()
    return sums


@gluon.jit
def natten_strip_key_gradients(
    q: Strided,
    k: Strided,
    v: Strided,
    grad_out: Strided,
    summary: Strided,
    grad_k: Strided,
    grad_v: Strided,
    layout: Layout,
    scale: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Write the gradients of a stretch's keys and values."""
    gl.static_assert(V.transposed and V.group == 1, "a block owns keys, and only one query head reads them")
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
    walk = find_walk(layout, V)
    planes = plane_of(k, walk, walk.head), plane_of(v, walk, walk.head)
    own = allocate_own(k.pointer.dtype.element_ty, len(planes), V)
    bands = Bands(
        ring=allocate_ring(q.pointer.dtype.element_ty, V),
        summaries=gl.allocate_shared_memory(gl.float32, [V.bands + 1, V.warps, V.summaries, RECORD], PLAIN),
        planes=(plane_of(q, walk, walk.head), plane_of(grad_out, walk, walk.head)),
        summary_plane=plane_of(summary, walk, walk.head),
    )
    log2_scale = scale * LOG2E
    key_line, key_place = patch_tokens(1, V)
    places = seen_by(walk.left + own_warp() * WIDTH + key_place, walk, 1, V)
    follow_previous_kernel(V)
    for early in range(walk.first, walk.first + V.bands - 1):
        fetch_queries(bands, slot_of(early, V), walk, early, True, V)
    fetch_step(own, planes, bands, walk, walk.first, V)

    for step in range(walk.first, walk.stop):
        keys, values = take_own(own, V)
        rows = Rows(k=keys, v=values, lines=seen_by(step * LINES + key_line, walk, 0, V), places=places)
        sums = add_border_bands((empty_sums(V), empty_sums(V)), rows, bands, walk, step, log2_scale, V)
        fetch_step(own, planes, bands, walk, step + 1, V)
        for BAND in gl.static_range(V.bands):
            band = step + BAND
            sums = add_band(
                sums, rows, bands, slot_of(band, V), walk, band, log2_scale, is_inner(BAND, V.windows[0]), V
            )
        store_own(plane_of(grad_k, walk, walk.head), sums[0] * scale, walk, step, V)
        store_own(plane_of(grad_v, walk, walk.head), sums[1], walk, step, V)
    async_copy.wait_group(0)
