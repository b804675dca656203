"""The host's part in dividing a call's work among thread blocks. `_device.latent.schedule` has the rest."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._common.integers import ceil_div
from .problem import LatentProblem

MAX_MEMBERS = 16
# The time that a block is taken to lose by reading its keys from memory alone, as a part of its time in a large team.
LONE_LOSS = 0.1
# Starting and ending a job is taken to cost as much as so many keys.
OVERHEAD_KEYS = 64
# A team gets at least so many keys, since its partial results cost as much to write and merge as a few tiles.
MIN_SHARE_KEYS = 128
# With so many lists for each team, dealing them out whole leaves little imbalance. Neighbouring tokens, which list
# similar keys, then run at the same time.
MANY_JOBS = 16
# Costs are int32 on the device.
MAX_COST = 2**30


class Division(NamedTuple):
    block_m: int
    block_n: int
    planned: bool
    jobs: int
    jobs_per_sequence: int
    teams: int
    members: int
    overhead: int
    min_share: int

    @property
    def blocks(self) -> int:
        return self.teams * self.members


def divide(problem: LatentProblem, block_m: int, block_n: int, blocks: int) -> Division:
    """Divide a call for a kernel with these tiles, of which the GPU runs so many `blocks` at once."""
    rows = problem.tokens // problem.sequences * problem.heads
    if problem.tokens % problem.sequences:  # The sequences differ, and a large team would idle on the short ones.
        rows = problem.heads
    members = _team_size(ceil_div(rows, block_m), blocks)
    capacity = members * block_m
    jobs_per_sequence = ceil_div(rows, capacity)
    if problem.packed:
        jobs = problem.tokens * problem.heads // capacity + problem.sequences
    else:
        jobs = problem.sequences * jobs_per_sequence
    teams = blocks // members
    overhead = ceil_div(OVERHEAD_KEYS, block_n)
    min_share = overhead + ceil_div(MIN_SHARE_KEYS, block_n)
    most_cost = jobs * (ceil_div(problem.keys, block_n) + 1 + overhead)  # Each of two lists may end in a partial tile.
    many = problem.listed and jobs >= MANY_JOBS * teams
    planned = not (many or problem.options.batch_invariant or most_cost > MAX_COST)
    return Division(
        block_m=block_m,
        block_n=block_n,
        planned=planned,
        jobs=jobs,
        jobs_per_sequence=jobs_per_sequence,
        teams=min(teams, ceil_div(most_cost, min_share) if planned else jobs),
        members=members,
        overhead=overhead,
        min_share=min_share,
    )


def _team_size(row_tiles: int, blocks: int) -> int:
    """Return the size that leaves the fewest blocks idle, and of similar ones the largest."""

    def merit(members: int) -> float:
        busy = row_tiles / ceil_div(row_tiles, members) * (blocks // members)
        return busy * (1 - LONE_LOSS / members)

    return max(range(1, min(row_tiles, blocks, MAX_MEMBERS) + 1), key=merit)


def shared_fields(problem: LatentProblem, division: Division) -> dict[str, Any]:
    """Return the fields of `LatentConfig`, as keywords for a family's config."""
    return {
        "row": problem.row,
        "block_m": division.block_m,
        "block_n": division.block_n,
        "listed": problem.listed,
        "has_extra": problem.has_extra,
        "packed": problem.packed,
        "page_size": problem.page_size,
        "extra_page_size": problem.extra_page_size,
        "planned": division.planned,
        "dependent_launch": problem.gpu.uses_dependent_launch,
        "indirect": True,
        "tokens_first": True,
    }
