"""The kernels whose rows are queries: the forward pass, and the queries' gradients."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..._common.device.numerics import LOG2E, NEG_INF, finite_or_zero
from ..._common.device.ptx import follow_previous_kernel
from ..memory import Strided
from ..stats import stats_of
from .products import add_weighted, dots, empty_sums
from .walk import (
    LINES,
    WIDTH,
    Layout,
    Plane,
    Walk,
    allocate_own,
    allocate_ring,
    fetch_band,
    fetch_own,
    find_walk,
    is_inner,
    own_scalars,
    patch_tokens,
    plane_of,
    product_layout,
    slot_of,
    store_own,
    store_records,
    take_own,
)

# The tensors of a band.
KEYS = gl.constexpr(0)
VALUES = gl.constexpr(1)


@gluon.jit
def fetch_step(
    own: gl.shared_memory_descriptor,
    ring: gl.shared_memory_descriptor,
    rows: gl.tuple,
    columns: gl.tuple,
    walk: Walk,
    step: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Start copying a step's rows and its last band."""
    band = step + V.bands - 1
    fetch_own(own, rows, walk, step, V)
    fetch_band(ring, slot_of(band, V), columns, walk, band, step < walk.stop, V)
    async_copy.commit_group()


@gluon.jit
def start_walk(
    own: gl.shared_memory_descriptor,
    ring: gl.shared_memory_descriptor,
    rows: gl.tuple,
    columns: gl.tuple,
    walk: Walk,
    V: gl.constexpr,
) -> None:
    """Start copying all that the first step needs."""
    for band in range(walk.first, walk.first + V.bands - 1):
        fetch_band(ring, slot_of(band, V), columns, walk, band, True, V)
    fetch_step(own, ring, rows, columns, walk, walk.first, V)


@gluon.jit
def in_window(BAND: gl.constexpr, INDEX: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Return whether each query sees each key of a patch of one of its bands. That is the same at every step."""
    query_line, query_place = patch_tokens(1, V)
    key_line, key_place = patch_tokens(2, V)
    # As an unsigned number, a negative distance is huge, so one comparison checks both ends.
    seen = (INDEX * WIDTH + key_place - query_place).to(gl.uint32) < V.windows[1]
    if not is_inner(BAND, V.windows[0]):
        seen &= (BAND * LINES + key_line - query_line).to(gl.uint32) < V.windows[0]
    return seen


@gluon.jit
def natten_strip_forward(
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    lse: Strided,
    stats: Strided,
    layout: Layout,
    scale: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Write the outputs of a stretch. A warp holds all scores of its queries, so the softmax needs no rescaling."""
    gl.static_assert(not V.transposed, "a block owns queries")
    walk = find_walk(layout, V)
    rows = (plane_of(q, walk, walk.head),)
    columns = plane_of(k, walk, walk.head // V.group), plane_of(v, walk, walk.head // V.group)
    own = allocate_own(q.pointer.dtype.element_ty, 1, V)
    ring = allocate_ring(q.pointer.dtype.element_ty, V)
    log2_scale = scale * LOG2E
    follow_previous_kernel(V)
    start_walk(own, ring, rows, columns, walk, V)
    for step in range(walk.first, walk.stop):
        queries = take_own(own, V)[0]
        fetch_step(own, ring, rows, columns, walk, step + 1, V)

        scores: gl.tuple = ()
        for BAND in gl.static_range(V.bands):
            for INDEX in gl.static_range(V.patches):
                products = dots(queries, ring, slot_of(step + BAND, V), INDEX, KEYS, V)
                scores += (gl.where(in_window(BAND, INDEX, V), products, NEG_INF),)
        largest = scores[0]
        for PLACE in gl.static_range(1, len(scores)):
            largest = gl.maximum(largest, scores[PLACE])
        row_max = gl.max(largest, 2)
        base = finite_or_zero(row_max)[:, :, None]

        sums = empty_sums(V)
        totals = None
        for BAND in gl.static_range(V.bands):
            for INDEX in gl.static_range(V.patches):
                # Subtracting before scaling makes the largest weight exactly 1, however large the scores are.
                weights = gl.exp2((scores[BAND * V.patches + INDEX] - base) * log2_scale)
                totals = weights if totals is None else totals + weights
                sums = add_weighted(sums, weights, ring, slot_of(step + BAND, V), INDEX, VALUES, V)
        row_sum = gl.sum(totals, 2)

        result = sums * (1 / gl.where(row_sum == 0, 1.0, row_sum))[:, :, None]
        store_own(plane_of(out, walk, walk.head), result, walk, step, V)
        if lse is not None:
            addresses, inside = own_scalars(plane_of(lse, walk, walk.head), walk, step, V)
            gl.store(addresses, row_max * scale + gl.log(row_sum), inside)
        if stats is not None:
            store_records(plane_of(stats, walk, walk.head), stats_of(row_max, row_sum, log2_scale), walk, step, V)
    async_copy.wait_group(0)


@gluon.jit
def load_stats(stats: Plane, grad_lse: Strided, walk: Walk, step: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Return the base, the shift and the lse's gradient of a step's queries."""
    addresses, inside = own_scalars(stats, walk, step, V)
    base = gl.load(addresses, inside, 0.0)
    shift = gl.load(addresses + 1, inside, 0.0)
    lse_gradient = gl.zeros_like(base)
    if grad_lse is not None:
        lse_gradient = gl.load(own_scalars(plane_of(grad_lse, walk, walk.head), walk, step, V)[0], inside, 0.0)
    return base, shift, lse_gradient


@gluon.jit
def natten_strip_query_gradients(
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    stats: Strided,
    grad_out: Strided,
    grad_lse: Strided,
    grad_q: Strided,
    summary: Strided,
    layout: Layout,
    scale: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Write the gradients of a stretch's queries, and for the keys' kernel their summaries: see `keys.RECORD`."""
    gl.static_assert(not V.transposed, "a block owns queries")
    walk = find_walk(layout, V)
    rows = plane_of(q, walk, walk.head), plane_of(grad_out, walk, walk.head), plane_of(out, walk, walk.head)
    columns = plane_of(k, walk, walk.head // V.group), plane_of(v, walk, walk.head // V.group)
    own = allocate_own(q.pointer.dtype.element_ty, len(rows), V)
    ring = allocate_ring(q.pointer.dtype.element_ty, V)
    follow_previous_kernel(V)
    start_walk(own, ring, rows, columns, walk, V)
    coming_stats = load_stats(plane_of(stats, walk, walk.head), grad_lse, walk, walk.first, V)
    for step in range(walk.first, walk.stop):
        queries, grad_outs, outputs = take_own(own, V)
        fetch_step(own, ring, rows, columns, walk, step + 1, V)
        base, shift, lse_gradient = coming_stats
        coming_stats = load_stats(plane_of(stats, walk, walk.head), grad_lse, walk, step + 1, V)

        delta = gl.sum(grad_outs.to(gl.float32) * outputs.to(gl.float32), 2)
        delta = gl.convert_layout(delta, gl.SliceLayout(2, product_layout(V.warps))) - lse_gradient
        store_records(plane_of(summary, walk, walk.head), (base, shift, delta, delta), walk, step, V)

        sums = empty_sums(V)
        for BAND in gl.static_range(V.bands):
            slot = slot_of(step + BAND, V)
            for INDEX in gl.static_range(V.patches):
                scores = dots(queries, ring, slot, INDEX, KEYS, V) - base[:, :, None]
                weights = gl.exp2(scores * (scale * LOG2E) + shift[:, :, None])
                excess = dots(grad_outs, ring, slot, INDEX, VALUES, V) - delta[:, :, None]
                grad_scores = gl.where(in_window(BAND, INDEX, V), weights * excess, 0.0)
                sums = add_weighted(sums, grad_scores, ring, slot, INDEX, KEYS, V)
        store_own(plane_of(grad_q, walk, walk.head), sums * scale, walk, step, V)
    async_copy.wait_group(0)
