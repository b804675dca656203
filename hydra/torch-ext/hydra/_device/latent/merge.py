"""The kernel that merges the pieces of split jobs, in a fixed order.

Each team but the first has a few blocks here, which serve the job that it took over. So a job has blocks in proportion
to its pieces. A block's tile covers all of those, and the more they are, the fewer rows and dims it covers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.device.numerics import LOG2E, NEG_INF, finite_or_zero, narrow
from ..._common.device.ptx import follow_previous_kernel
from .records import Call
from .results import conclude, summaries_at, sums_at
from .schedule import ENTRY, SPLIT_FIRST_ROW, SPLIT_FIRST_TEAM, SPLIT_ROWS, SPLIT_TEAMS, slot_of

# The numbers that a block reads at a time.
MERGE_TILE = tl.constexpr(8192)


class Split(NamedTuple):
    """A job that several teams share, and this block's place among those that merge it."""

    first_team: tl.tensor
    teams: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor
    worker: tl.tensor
    workers: tl.tensor


@triton.jit
def merge_job(call: Call, split: Split, PIECES: tl.constexpr, V: tl.constexpr) -> None:
    """Merge this block's tiles of a job, `PIECES` pieces at a time."""
    DIMS: tl.constexpr = V.value_tile if V.value_tile * PIECES < MERGE_TILE else MERGE_TILE // PIECES
    ROWS: tl.constexpr = MERGE_TILE // (PIECES * DIMS)
    TILES_PER_ROW: tl.constexpr = (V.row.value_dim + DIMS - 1) // DIMS
    log2_scale = call.scale * LOG2E
    for tile in range(split.worker, tl.cdiv(split.rows, ROWS) * TILES_PER_ROW, split.workers):
        offset = tile // TILES_PER_ROW * ROWS + tl.arange(0, ROWS)
        live = offset < split.rows
        dim = tile % TILES_PER_ROW * DIMS + tl.arange(0, DIMS)
        acc = tl.zeros((ROWS, DIMS), tl.float32)
        row_max = tl.full((ROWS,), NEG_INF, tl.float32)
        row_sum = tl.zeros((ROWS,), tl.float32)
        peak = row_max
        for first in range(0, split.teams, PIECES):
            piece = first + tl.arange(0, PIECES)
            slot_row = slot_of(call.plan, split.first_team + piece, piece == 0)[:, None] * V.block_m + offset
            wanted = (piece < split.teams)[:, None] & live
            summary = summaries_at(call, slot_row, V)
            sums = tl.load(
                sums_at(call, slot_row, V)[:, :, None] + dim, wanted[:, :, None] & (dim < V.row.value_dim), 0.0
            )
            maxes = tl.load(summary, wanted, NEG_INF)
            totals = tl.load(summary + 1, wanted, 0.0)
            if call.results.max_logits is not None:
                peak = tl.maximum(peak, tl.max(tl.load(summary + 2, wanted, NEG_INF), 0))
            new_max = tl.maximum(row_max, tl.max(maxes, 0))
            base = finite_or_zero(new_max)
            rescale = tl.exp2((row_max - base) * log2_scale)
            weights = tl.exp2((maxes - base) * log2_scale)
            row_sum = row_sum * rescale + tl.sum(totals * weights, 0)
            acc = acc * rescale[:, None] + tl.sum(sums * weights[:, :, None], 0)
            row_max = new_max
        row = split.first_row + offset
        token = row // call.q.heads
        written = live & (tile % TILES_PER_ROW == 0)
        factor = conclude(call, token, row - token * call.q.heads, written, row_max, row_sum, peak, True)
        out = call.results.out + row.to(tl.int64)[:, None] * V.row.value_dim + dim
        tl.store(out, narrow(acc * factor[:, None], out.dtype.element_ty), live[:, None] & (dim < V.row.value_dim))


@triton.jit
def hydra_latent_merge(call: Call, blocks_per_team: tl.tensor, V: tl.constexpr) -> None:
    follow_previous_kernel(V)
    entry = call.plan.table + (tl.program_id(0) // blocks_per_team + 1) * ENTRY
    first_team = tl.load(entry + SPLIT_FIRST_TEAM)
    teams = tl.load(entry + SPLIT_TEAMS)
    split = Split(
        first_team=first_team,
        teams=teams,
        first_row=tl.load(entry + SPLIT_FIRST_ROW),
        rows=tl.load(entry + SPLIT_ROWS),
        worker=tl.program_id(0) - first_team * blocks_per_team,
        workers=(teams - 1) * blocks_per_team,
    )
    if split.rows > 0:
        if teams <= 4:
            merge_job(call, split, 4, V)
        elif teams <= 16:
            merge_job(call, split, 16, V)
        elif teams <= 64:
            merge_job(call, split, 64, V)
        else:
            merge_job(call, split, 256, V)
