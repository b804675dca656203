"""The geometry whose rows are queries, for the forward pass and for the sweep that sums their gradients.

A work item sweeps the boxes of keys in its windows, and then the additional keys, a tile at a time.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import LOG2E, NEG_INF
from ..._common.hopper.rings import ROWS, columns_of
from ..stats import stats_of
from .boxes import (
    Bounds,
    Outer,
    Work,
    coordinate_of,
    find_bounds,
    find_work,
    hide,
    is_padding,
    load_summaries,
    map_coords,
    needs_mask,
    next_box,
    result_rows,
    store_rows,
    tokens_of,
    wrapped,
)

# A warp gathers one bit from each of so many keys in a word.
WORD = gl.constexpr(32)


class Job(NamedTuple):
    axes: gl.tuple
    heads: gl.tensor
    q: Outer
    k: Outer
    v: Outer
    padding: gl.tensor  # Contiguous `[batch, *grid]`, or None.
    extras: gl.tensor  # The number of additional keys. This and the next two are None without any.
    extra_k: Outer
    extra_v: Outer
    extra_padding: gl.tensor  # Contiguous `[batch, extras]`, or None.
    score_scale: gl.tensor
    out: gl.tensor = None  # These three are for the forward pass.
    lse: gl.tensor = None
    stats: gl.tensor = None
    grad_out: Outer = None  # And these for the queries' gradients.
    summaries: gl.tensor = None
    grad_q: gl.tensor = None


class Cursor(NamedTuple):
    """A tile of keys."""

    origin: gl.tuple
    extra: gl.tensor  # Its first additional key, or -1 while the sweep is in the grid.
    batch: gl.tensor
    padding: gl.tuple  # A consumer loads the box's padding while its scores are on their way: a tensor for each word.


@gluon.jit
def work_at(job: Job, item: gl.tensor, V: gl.constexpr) -> Work:
    extra_steps = 0 if job.extras is None else gl.cdiv(job.extras, V.block_n)
    return find_work(job.axes, job.heads, None, item, 1, extra_steps, V)


@gluon.jit
def lanes() -> gl.tensor:
    """Return the numbers of a warp's threads. Every warp has them all, so a sum over them takes no barrier."""
    return gl.arange(0, WORD, gl.BlockedLayout([1], [WORD], [gl.num_warps()], [0]))


@gluon.jit
def cursor_at(job: Job, work: Work, origin: gl.tuple, extra: gl.tensor, V: gl.constexpr) -> Cursor:
    padding: gl.tuple = ()
    if job.padding is not None:
        for FIRST in gl.static_range(0, V.block_n, WORD):
            box = wrapped(origin, job.axes, V)
            padding += (is_padding(job.padding, FIRST + lanes(), box, job.axes, work, True, V),)
    return Cursor(origin=origin, extra=extra, batch=work.batch, padding=padding)


@gluon.jit
def first_tile(job: Job, work: Work, V: gl.constexpr) -> Cursor:
    # Given a plain -1, Triton 3.6 would crash on the loads in the branch that is then dead.
    return cursor_at(job, work, work.start, -gl.minimum(work.steps, 1), V)


@gluon.jit
def next_tile(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> Cursor:
    origin, started_over = next_box(job.axes, work, cursor.origin, V)
    extra = cursor.extra
    if job.extras is not None:
        extra = gl.where(extra >= 0, extra + V.block_n, gl.where(started_over, 0, -1))
    return cursor_at(job, work, origin, extra, V)


@gluon.jit
def q_coords(job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    origin = ()
    for AXIS in gl.static_range(V.rank):
        origin += (work.origin[AXIS] + coordinate_of(PART * ROWS, V.rows, AXIS),)
    return map_coords(job.q, work, work.head, origin, V)


@gluon.jit
def tile_coords(job: Job, outer: Outer, extra_outer: Outer, work: Work, cursor: Cursor, V: gl.constexpr) -> gl.tuple:
    """Return where a tile of keys or values lies, in the form that `fill_either` takes."""
    kv_head = work.head // V.group
    in_grid = map_coords(outer, work, kv_head, wrapped(cursor.origin, job.axes, V), V)
    if job.extras is None:
        return in_grid
    else:
        return in_grid, (work.batch * extra_outer.batch + kv_head * extra_outer.head, cursor.extra, 0)


@gluon.jit
def k_coords(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> gl.tuple:
    return tile_coords(job, job.k, job.extra_k, work, cursor, V)


@gluon.jit
def v_coords(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> gl.tuple:
    return tile_coords(job, job.v, job.extra_v, work, cursor, V)


@gluon.jit
def bounds_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Bounds:
    return find_bounds(job.axes, work, PART, LAYOUT, V)


@gluon.jit
def hide_keys(scores: gl.tensor, hidden: gl.tuple) -> gl.tensor:
    """Return the scores, with -inf for some keys. `hidden` has a flag for each, spread over `lanes`."""
    words: gl.tuple = ()
    any_hidden = 0
    for INDEX in gl.static_range(len(hidden)):
        words += (gl.sum((hidden[INDEX] != 0).to(gl.int32) << lanes(), 0),)
        any_hidden |= words[INDEX]
    if any_hidden != 0:
        varying, constant = columns_of(scores)
        word = words[0] >> varying
        for INDEX in gl.static_range(1, len(words)):
            word = gl.where(constant >= INDEX * WORD, words[INDEX] >> varying, word)
        scores = gl.where((word & (1 << (constant & (WORD - 1)))) != 0, NEG_INF, scores)
    return scores


@gluon.jit
def hidden_extras(job: Job, cursor: Cursor, V: gl.constexpr) -> gl.tuple:
    """Return which of a tile's additional keys are padding or past the last one."""
    hidden: gl.tuple = ()
    for FIRST in gl.static_range(0, V.block_n, WORD):
        key = cursor.extra + FIRST + lanes()
        if job.extra_padding is None:
            hidden += (key >= job.extras,)
        else:
            hidden += (gl.load(job.extra_padding + cursor.batch.to(gl.int64) * job.extras + key, key < job.extras, 1),)
    return hidden


@gluon.jit
def visible_in_grid(products: gl.tensor, job: Job, bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    if needs_mask(bounds, cursor.origin, V):
        products = hide(products, bounds, cursor.origin, V)
    if job.padding is not None:
        products = hide_keys(products, cursor.padding)
    return products


@gluon.jit
def visible_scores(products: gl.tensor, job: Job, bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    if job.extras is None or cursor.extra < 0:
        products = visible_in_grid(products, job, bounds, cursor, V)
    else:
        products = hide_keys(products, hidden_extras(job, cursor, V))
    return products


@gluon.jit
def finish(
    row_max: gl.tensor, row_sum: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """Write the lse and the stats, and return the factor that turns each row's weighted sum into its output."""
    LAYOUT: gl.constexpr = row_max.type.layout
    index, inside = result_rows(job.axes, job.heads, work, PART, LAYOUT, V)
    if job.lse is not None:
        gl.store(job.lse + index, row_max * job.score_scale + gl.log(row_sum), inside)
    if job.stats is not None:
        base, shift = stats_of(row_max, row_sum, job.score_scale * LOG2E)
        gl.store(job.stats + 2 * index, base, inside)
        gl.store(job.stats + 2 * index + 1, shift, inside)
    return 1 / gl.where(row_sum == 0, 1.0, row_sum)


@gluon.jit
def store(result: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    store_rows(job.out, result, job, work, PART, 0, V.v, V)


@gluon.jit
def held_q_coords(job: Job, work: Work, V: gl.constexpr) -> gl.tuple:
    return map_coords(job.q, work, work.head, work.origin, V)


@gluon.jit
def held_grad_out_coords(job: Job, work: Work, V: gl.constexpr) -> gl.tuple:
    return map_coords(job.grad_out, work, work.head, work.origin, V)


@gluon.jit
def summaries(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    tokens = tokens_of(PART * ROWS + gl.arange(0, ROWS, LAYOUT), work.origin, job.axes, work, False, V)
    return load_summaries(job.summaries, work.batch.to(gl.int64) * job.heads + work.head, tokens)
