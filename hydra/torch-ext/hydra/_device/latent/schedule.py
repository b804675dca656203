"""Which rows and keys a thread block takes.

Rows are numbered `token * heads + head`. A *team* is `members` neighbouring blocks that walk the same keys at the same
time, each with `V.block_m` rows of its own, so that the L2 serves all but one. A *job* is as many rows as a team
holds, of one sequence, or of one token if the keys are listed.

With `V.planned`, the jobs' costs lie end to end, and each team takes an equal *share* of them, as in Stream-K. A job
costs the overhead and then its tiles. A block's part of a job is a *piece*. Only a team's first and last pieces can be
partial, so it needs two slots for partial results. Without `V.planned`, the teams take whole jobs in turn.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..sequences import read, sequence_at
from .records import Call, Lists, Plan

# The planner's table starts with an entry of `ENTRY` numbers for each team. Then come the costs before each job and
# after the last, and then, for packed queries, each job's sequence.
ENTRY = tl.constexpr(8)
SHARE = tl.constexpr(0)
FIRST_JOB = tl.constexpr(1)
STOP_JOB = tl.constexpr(2)
# These describe the job that the team takes over from the one before. It has no rows if there is none.
SPLIT_FIRST_TEAM = tl.constexpr(3)
SPLIT_TEAMS = tl.constexpr(4)
SPLIT_FIRST_ROW = tl.constexpr(5)
SPLIT_ROWS = tl.constexpr(6)


class Job(NamedTuple):
    first_row: tl.tensor
    rows: tl.tensor
    tiles: tl.tensor  # It is 0 without rows, and otherwise at least 1.
    source: tl.tensor  # Its row of the block table or of the cache, or the token whose lists it reads.
    first_key: tl.tensor  # Where in that row its keys start.
    length: tl.tensor  # The number of its keys, or of its list's entries.
    extra_length: tl.tensor
    origin: tl.tensor  # A token sees the keys up to its own number plus this.
    faulty: tl.tensor  # The sequence claims more keys than it has room for.


class Piece(NamedTuple):
    """The fields from `source` on are the job's."""

    first_tile: tl.tensor
    steps: tl.tensor  # The number of tiles. If it is 0, the block must skip the piece.
    slot: tl.tensor  # Where the block's partial results go, or -1 if they are final.
    first_row: tl.tensor
    rows: tl.tensor  # At most `V.block_m`.
    last_key: tl.tensor  # The smallest `Rows.last_key`.
    source: tl.tensor
    first_key: tl.tensor
    length: tl.tensor
    extra_length: tl.tensor
    origin: tl.tensor
    faulty: tl.tensor


class Rows(NamedTuple):
    token: tl.tensor
    head: tl.tensor
    live: tl.tensor
    last_key: tl.tensor  # The last position that the row sees.
    offset: tl.tensor  # Its place among the block's rows.


@triton.jit
def job_starts(plan: Plan) -> tl.tensor:
    return plan.table + plan.teams * ENTRY


@triton.jit
def job_owners(plan: Plan) -> tl.tensor:
    return job_starts(plan) + plan.jobs + 1


@triton.jit
def tiles_for(keys: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return (keys + V.block_n - 1) // V.block_n


@triton.jit
def first_packed_job(call: Call, sequence: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return a packed sequence's first job. Each has room for a partial one, so some jobs have no rows."""
    start = read(call.batch.cu_seqlens_q + sequence, 0, call.batch.tokens)
    return start * call.q.heads // (call.plan.members * V.block_m) + sequence


@triton.jit
def find_owner(call: Call, number: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the sequence that a job belongs to. `number` may be a vector."""
    if V.packed:
        owner = number * 0
        for step in range(call.plan.search_steps):
            later = tl.minimum(owner + (1 << (call.plan.search_steps - 1 - step)), call.batch.size - 1)
            owner = tl.where(first_packed_job(call, later, V) <= number, later, owner)
    else:
        owner = number // call.plan.jobs_per_sequence
    return owner


@triton.jit
def list_length(lists: Lists, token: tl.tensor) -> tl.tensor:
    length = token * 0 + lists.size
    if lists.lengths is not None:
        length = read(lists.lengths + token // lists.tokens_per_length, 0, lists.size)
    return length


@triton.jit
def job_at(call: Call, number: tl.tensor, owner: tl.tensor, V: tl.constexpr) -> Job:
    """Return a job, given the sequence that owns it. Both may be vectors."""
    heads = call.q.heads
    capacity = call.plan.members * V.block_m
    if V.packed:
        skipped = (number - first_packed_job(call, owner, V)) * capacity
    else:
        skipped = (number - owner * call.plan.jobs_per_sequence) * capacity
    zero = number * 0
    extra_length = zero
    if V.listed:
        first_row = owner * heads + skipped
        rows = tl.minimum(heads - skipped, capacity)
        source = owner
        first_key = zero
        length = list_length(call.lists, owner)
        if V.has_extra:
            extra_length = list_length(call.extra_lists, owner)
        tiles = tiles_for(length, V) + tiles_for(extra_length, V)
        origin = zero
        faulty = zero != 0
    else:
        sequence = sequence_at(call.batch, owner, V)
        first_token = sequence.outer * call.batch.tokens + sequence.first_query
        first_row = first_token * heads + skipped
        # A packed batch may start late, which leaves jobs before its first sequence.
        rows = tl.where(skipped < 0, 0, tl.minimum(tl.maximum(sequence.queries * heads - skipped, 0), capacity))
        source = sequence.cache_row
        first_key = sequence.first_key
        length = sequence.length
        origin = sequence.origin + call.reach - first_token
        tiles = tiles_for(tl.minimum((first_row + rows - 1) // heads + origin + 1, length), V)
        faulty = sequence.origin > length
    return Job(
        first_row=first_row,
        rows=rows,
        tiles=tl.where(rows > 0, tl.maximum(tiles, 1), 0),
        source=source,
        first_key=first_key,
        length=length,
        extra_length=extra_length,
        origin=origin,
        faulty=faulty,
    )


@triton.jit
def jobs_of(call: Call, V: tl.constexpr) -> tl.tuple:
    """Return the arguments of the `range` of job numbers that this block works through."""
    team = tl.program_id(0) // call.plan.members
    if V.planned:
        entry = call.plan.table + team * ENTRY
        return tl.load(entry + FIRST_JOB), tl.load(entry + STOP_JOB), team * 0 + 1
    else:
        return team, call.plan.jobs, call.plan.teams


@triton.jit
def last_key_of(origin: tl.tensor, length: tl.tensor, token: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.listed:  # Every listed key has the position 0.
        return token * 0
    else:
        return tl.minimum(token + origin, length - 1)


@triton.jit
def piece_at(call: Call, number: tl.tensor, V: tl.constexpr) -> Piece:
    """Return this block's part of a job. A job without keys has one tile, all of whose keys are absent."""
    plan = call.plan
    team = tl.program_id(0) // plan.members
    member = tl.program_id(0) - team * plan.members
    if V.planned and V.packed:
        owner = tl.load(job_owners(plan) + number)
    else:
        owner = find_owner(call, number, V)
    job = job_at(call, number, owner, V)
    first_tile = number * 0
    steps = job.tiles
    slot = first_tile - 1
    if V.planned:
        share = tl.load(plan.table + team * ENTRY + SHARE)
        begin = team * share - tl.load(job_starts(plan) + number) - plan.overhead
        first_tile = tl.maximum(begin, 0)
        steps = tl.maximum(tl.minimum(begin + share, job.tiles) - first_tile, 0)
        slot = tl.where(steps == job.tiles, -1, slot_of(plan, team, first_tile == 0) + member)
    first_row = job.first_row + member * V.block_m
    rows = tl.minimum(job.rows - member * V.block_m, V.block_m)
    return Piece(
        first_tile=first_tile,
        steps=tl.where(rows > 0, steps, 0),
        slot=slot,
        first_row=first_row,
        rows=rows,
        last_key=last_key_of(job.origin, job.length, first_row // call.q.heads, V),
        source=job.source,
        first_key=job.first_key,
        length=job.length,
        extra_length=job.extra_length,
        origin=job.origin,
        faulty=job.faulty,
    )


@triton.jit
def slot_of(plan: Plan, team: tl.tensor, opens: tl.tensor) -> tl.tensor:
    """Return the slot of a team's first member, for a piece that `opens` its job, or for one that continues it."""
    return (2 * team + opens.to(tl.int32)) * plan.members


@triton.jit
def rows_of(call: Call, piece: Piece, offset: tl.tensor, V: tl.constexpr) -> Rows:
    """Return the block's rows at these offsets, which are below `V.block_m`."""
    row = piece.first_row + offset
    token = row // call.q.heads
    return Rows(
        token=token,
        head=row - token * call.q.heads,
        live=offset < piece.rows,
        last_key=last_key_of(piece.origin, piece.length, token, V),
        offset=offset,
    )


@triton.jit
def query_rows(call: Call, rows: Rows, V: tl.constexpr) -> tl.tuple:
    """Return where the latent and the rotary part of each live row's query start."""
    q = call.q
    token = rows.token.to(tl.int64)
    head = rows.head.to(tl.int64)
    latent = q.latent + token * q.token_stride + head * q.head_stride
    if q.rope is None:
        rope = latent + V.row.latent
    else:
        rope = q.rope + token * q.rope_token_stride + head * q.rope_head_stride
    return latent, rope
