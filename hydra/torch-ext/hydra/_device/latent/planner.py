"""Dividing the jobs' costs into shares. `schedule` describes the table that this writes.

Every block of an attention kernel plans for itself, which takes less time than waiting for a kernel that plans for all.
Where blocks write the same place, they write the same number, and a block reads only places that it has written.
"""

import triton
import triton.language as tl

from .records import Call
from .schedule import (
    ENTRY,
    FIRST_JOB,
    SHARE,
    SPLIT_FIRST_ROW,
    SPLIT_FIRST_TEAM,
    SPLIT_ROWS,
    SPLIT_TEAMS,
    STOP_JOB,
    find_owner,
    job_at,
    job_owners,
    job_starts,
)

# The jobs that a block takes at a time.
LANES = tl.constexpr(256)
# A share may grow by one part in so many if it then holds whole jobs.
ROUNDING = tl.constexpr(16)


@triton.jit
def write_starts(call: Call, lanes: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Write the cost before each job, and return the cost of all and that of the longest."""
    plan = call.plan
    total = 0
    longest = 1
    for first in range(0, plan.jobs, LANES):
        lane = first + lanes
        live = lane < plan.jobs
        number = tl.minimum(lane, plan.jobs - 1)
        owner = find_owner(call, number, V)
        tiles = job_at(call, number, owner, V).tiles
        cost = tl.where(live & (tiles > 0), tiles + plan.overhead, 0)
        tl.store(job_starts(plan) + lane, total + tl.cumsum(cost, 0) - cost, live)
        if V.packed:
            tl.store(job_owners(plan) + lane, owner, live)
        total += tl.sum(cost, 0)
        longest = tl.maximum(longest, tl.max(cost, 0))
    tl.store(job_starts(plan) + plan.jobs, total)
    return total, longest


@triton.jit
def plan_share(call: Call, lanes: tl.tensor, V: tl.constexpr) -> None:
    """Write the jobs' starts, and the entry of this block's team. `lanes` is a range of `LANES` numbers."""
    plan = call.plan
    total, longest = write_starts(call, lanes, V)
    share = tl.maximum(tl.cdiv(total, plan.teams), plan.min_share)
    whole_jobs = tl.cdiv(share, longest) * longest
    share = tl.where(whole_jobs - share <= share // ROUNDING, whole_jobs, share)
    team = tl.program_id(0) // plan.members
    begin = tl.minimum(team * share, total)
    end = begin + tl.minimum(share, total - begin)
    tl.debug_barrier()

    # These count the jobs that end before the team begins, and those that start before it ends.
    starts = job_starts(plan)
    first_job = 0
    stop_job = 0
    for first in range(0, plan.jobs, LANES):
        lane = first + lanes
        live = lane < plan.jobs
        job_start = tl.load(starts + lane, live, end)
        job_end = tl.load(starts + lane + 1, live, begin + 1)
        first_job += tl.sum((job_end <= begin).to(tl.int32), 0)
        stop_job += tl.sum((job_start < end).to(tl.int32), 0)

    number = tl.minimum(first_job, plan.jobs - 1)
    first_team = (tl.load(starts + number) + plan.overhead) // share
    last_team = (tl.load(starts + number + 1) - 1) // share
    owner = tl.load(job_owners(plan) + number) if V.packed else find_owner(call, number, V)
    job = job_at(call, number, owner, V)
    entry = plan.table + team * ENTRY
    tl.store(entry + SHARE, share)
    tl.store(entry + FIRST_JOB, first_job)
    tl.store(entry + STOP_JOB, stop_job)
    tl.store(entry + SPLIT_FIRST_TEAM, first_team)
    tl.store(entry + SPLIT_TEAMS, last_team - first_team + 1)
    tl.store(entry + SPLIT_FIRST_ROW, job.first_row)
    tl.store(entry + SPLIT_ROWS, tl.where((first_job < plan.jobs) & (first_team < team), job.rows, 0))
    tl.debug_barrier()
