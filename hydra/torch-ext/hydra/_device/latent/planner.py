"""The kernel that divides the jobs' costs into shares. It is one block, and `schedule` describes what it writes."""

import triton
import triton.language as tl

from ..._common.device.ptx import follow_previous_kernel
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

# The jobs or teams that the block takes at a time.
LANES = tl.constexpr(256)
# A share may grow by one part in so many if it then holds whole jobs.
ROUNDING = tl.constexpr(16)


@triton.jit
def write_starts(call: Call, V: tl.constexpr) -> tl.tuple:
    """Write the cost before each job, and return the cost of all and that of the longest."""
    plan = call.plan
    total = 0
    longest = 1
    for first in range(0, plan.jobs, LANES):
        lane = first + tl.arange(0, LANES)
        live = lane < plan.jobs
        number = tl.minimum(lane, plan.jobs - 1)
        owner = find_owner(call, number, V)
        tiles = job_at(call, number, owner, V).tiles
        cost = tl.where(live & (tiles > 0), tiles + plan.overhead, 0)
        tl.store(job_starts(plan) + lane, total + tl.cumsum(cost, 0) - cost, live)
        if V.packed:
            tl.store(job_owners(plan) + lane, owner, live)
        total += tl.sum(cost)
        longest = tl.maximum(longest, tl.max(cost))
    tl.store(job_starts(plan) + plan.jobs, total)
    return total, longest


@triton.jit
def hydra_latent_plan(call: Call, min_share: tl.tensor, search_steps: tl.tensor, V: tl.constexpr) -> None:
    """`search_steps` is the number of bits in the number of jobs."""
    follow_previous_kernel(V)
    plan = call.plan
    total, longest = write_starts(call, V)
    share = tl.maximum(tl.cdiv(total, plan.teams), min_share)
    whole_jobs = tl.cdiv(share, longest) * longest
    share = tl.where(whole_jobs - share <= share // ROUNDING, whole_jobs, share)
    tl.debug_barrier()

    starts = job_starts(plan)
    for first in range(0, plan.teams, LANES):
        lane = first + tl.arange(0, LANES)
        team = tl.minimum(lane, plan.teams - 1)
        begin = tl.minimum(team * share, total)
        end = begin + tl.minimum(share, total - begin)
        # These count the jobs that end before the team begins, and those that start before it ends.
        first_job = team * 0
        stop_job = team * 0
        for step in range(search_steps):
            stride = 1 << (search_steps - 1 - step)
            later_first = tl.minimum(first_job + stride, plan.jobs)
            later_stop = tl.minimum(stop_job + stride, plan.jobs)
            first_job = tl.where(tl.load(starts + later_first) <= begin, later_first, first_job)
            stop_job = tl.where(tl.load(starts + later_stop - 1) < end, later_stop, stop_job)

        number = tl.minimum(first_job, plan.jobs - 1)
        first_team = (tl.load(starts + number) + plan.overhead) // share
        last_team = (tl.load(starts + number + 1) - 1) // share
        owner = tl.load(job_owners(plan) + number) if V.packed else find_owner(call, number, V)
        job = job_at(call, number, owner, V)
        entry = plan.table + team * ENTRY
        live = lane < plan.teams
        tl.store(entry + SHARE, share, live)
        tl.store(entry + FIRST_JOB, first_job, live)
        tl.store(entry + STOP_JOB, stop_job, live)
        tl.store(entry + SPLIT_FIRST_TEAM, first_team, live)
        tl.store(entry + SPLIT_TEAMS, last_team - first_team + 1, live)
        tl.store(entry + SPLIT_FIRST_ROW, job.first_row, live)
        tl.store(entry + SPLIT_ROWS, tl.where((first_job < plan.jobs) & (first_team < team), job.rows, 0), live)
