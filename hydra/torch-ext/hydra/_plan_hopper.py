"""When the warp-specialised kernels are the faster ones, and what they are compiled for. The rules are from H100s."""

from __future__ import annotations

from dataclasses import dataclass

from ._problem import Gpu, Layout, Problem, ceil_div

# A work item's queries or, in the backward pass, keys, and each consumer's share of them.
TILE, ROWS = 128, 64
# The share of the tiles' rows, over all waves of blocks, that must be real to beat the portable kernels' split keys.
MIN_OCCUPANCY = 0.57
# See `_span`. From here on, one query head is enough work for an item of the backward pass.
LONG_SPAN = 1536
# What the heads that run side by side may read again and again. More would not stay in the L2.
SECTION_BYTES = 2**24
# See `_hopper.queries.capped`.
MAX_SOFTCAP = 64


@dataclass(frozen=True)
class Variant:
    head_dim: int
    block_d: int
    block_n: int  # tokens in a tile of the sweep
    group: int
    members: int  # query heads whose gradients one work item sums
    tokens_first: bool
    indirect: bool
    pinned: bool
    gain: bool
    softcap: bool
    pass_rows: int = 32  # for a block of the kernels before and after the backward one
    page_size: int = 0  # for `sequence_at`
    warps: int = 4  # of the first consumer; the kernel adds the others
    stages: int = 2
    registers: int | None = None
    dependent_launch: bool = True


def forward_variant(problem: Problem, gpu: Gpu, keys: int, splits: int) -> Variant | None:
    """`splits` are the portable plan's."""
    pays = forward_pays(problem, gpu, keys, splits)
    return variant_of(problem) if pays and _possible(problem, gpu, keys) else None


def backward_variant(problem: Problem, gpu: Gpu, keys: int) -> Variant | None:
    options = problem.options
    gap = options.pinned and keys - problem.queries - options.behind > options.pinned  # of keys that no query sees
    spills = problem.block_d > 128 or options.softcap  # The cap's slopes need more registers than there are.
    if gap or spills or not (backward_pays(problem, gpu, keys) and _possible(problem, gpu, keys)):
        return None
    return variant_of(problem, team_size(problem, gpu, keys))


def variant_of(problem: Problem, members: int = 0) -> Variant:
    """For the backward pass if it has `members`."""
    options, width = problem.options, max(problem.block_d, 128 if members else 64)
    return Variant(
        problem.head_dim, width, ROWS if members or width == 256 else TILE, problem.group, members,
        options.tokens_first, problem.indirect, options.pinned > 0, problem.has_gain, bool(options.softcap),
    )  # fmt: skip


def forward_pays(problem: Problem, gpu: Gpu, keys: int, splits: int) -> bool:
    """A tile has one head's queries, where the portable kernel packs a group's, so few queries stay there."""
    if problem.queries <= ROWS or problem.block_d < 64 or problem.options.splits:
        return False
    if problem.packed and problem.batch > 1 and keys > 2 * problem.packed:  # Some sequences are probably decoding.
        return False
    tokens = problem.packed or problem.queries
    rows, items = (problem.packed or problem.batch * tokens) * problem.heads, count_items(problem, tokens)
    if splits > 1 or items < gpu.multiprocessors:
        items = ceil_div(items, gpu.multiprocessors) * gpu.multiprocessors
    return rows >= (0.5 if keys <= 2 * TILE else MIN_OCCUPANCY) * items * TILE


def backward_pays(problem: Problem, gpu: Gpu, keys: int) -> bool:
    """Its fp32 sums need a long span to pay, unless waves are so few that the portable kernels lack blocks."""
    waves = count_items(problem, keys) / gpu.multiprocessors
    least = 128 if waves <= 2 and problem.group > 1 else 512 if waves <= 4 else 1024
    return problem.block_d == 128 and waves >= MIN_OCCUPANCY and _span(problem, keys) >= least


def team_size(problem: Problem, gpu: Gpu, keys: int) -> int:
    """A team of a whole group needs no fp32 sums for the keys, but has fewer items, whose queries overflow the L2."""
    enough = count_items(problem, keys) >= 3 * problem.group * gpu.multiprocessors
    return problem.group if enough and _span(problem, keys) < LONG_SPAN else 1


def count_items(problem: Problem, tokens: int) -> int:
    """Tiles of these tokens, for all query heads. For a packed batch, it counts some that are empty."""
    tiles = tokens // TILE + problem.batch if problem.packed else problem.batch * ceil_div(tokens, TILE)
    return tiles * problem.heads


def forward_section(problem: Problem, keys: int) -> int:
    return max(SECTION_BYTES // (2 * keys * problem.row_bytes), 1) * problem.group


def backward_section(problem: Problem, variant: Variant) -> int:
    return max(SECTION_BYTES // (4 * (problem.packed or problem.queries) * problem.row_bytes * variant.members), 1)


def _span(problem: Problem, keys: int) -> int:
    """Queries for each key, on average."""
    queries, length = (
        (problem.packed // problem.batch, keys // problem.batch) if problem.packed else (problem.queries, keys)
    )
    hidden = min(queries, length) ** 2 // (2 * length + 1) if problem.options.ahead == 0 else 0
    return min(queries - hidden, problem.reach)


def _possible(problem: Problem, gpu: Gpu, keys: int) -> bool:
    plain = problem.element_size == 2 and not (problem.fp8 or problem.page_size or problem.options.invariant)
    mappable = problem.q_layout == problem.kv_layout == Layout.MAPPABLE and keys > 0
    return gpu.capability == (9, 0) and plain and mappable and problem.options.softcap <= MAX_SOFTCAP
