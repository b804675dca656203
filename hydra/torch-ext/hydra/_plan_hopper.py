"""When the warp-specialised kernels are the faster ones, and what they are compiled for."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ._problem import Gpu, Layout, Problem, ceil_div

ROWS, KEYS = 64, 128  # of a consumer's queries, and of a block's keys in the backward pass
# What the heads that run side by side may read again and again. More would not stay in the L2.
SECTION_BYTES = 2**24


@dataclass(frozen=True)
class Variant:
    head_dim: int
    block_d: int
    group: int
    tokens_first: bool
    indirect: bool
    pinned: bool
    gain: bool
    softcap: bool
    block_n: int = ROWS  # tokens in a tile of the sweep
    consumers: int = 2
    stages: int = 2
    members: int = 1  # query heads whose gradients one work item sums
    pass_rows: int = 32  # for a block of the kernels before and after the backward one
    safe: bool = True
    overlap: bool = False
    consumer_registers: int = 232
    page_size: int = 0
    warps: int = 4
    registers: int | None = None
    dependent_launch: bool = True


def forward_pays(problem: Problem, gpu: Gpu, keys: int, splits: int) -> bool:
    """`splits` are the portable plan's."""
    return problem.queries >= 2 * ROWS and splits == 1 and problem.block_d >= 64


def backward_pays(problem: Problem, gpu: Gpu, keys: int) -> bool:
    return problem.block_d == 128 and problem.queries >= 2 * ROWS


def forward_variant(problem: Problem, gpu: Gpu, keys: int, splits: int) -> Variant | None:
    if not (forward_pays(problem, gpu, keys, splits) and _possible(problem, gpu, keys)):
        return None
    width = max(problem.block_d, 64)
    return replace(_variant(problem, width), block_n=64 if width == 256 else 128, consumers=3 if width == 64 else 2)


def backward_variant(problem: Problem, gpu: Gpu, keys: int) -> Variant | None:
    options = problem.options
    gap = options.pinned and keys - problem.queries - options.behind > options.pinned  # of keys that no query sees
    if gap or problem.block_d > 128 or not (backward_pays(problem, gpu, keys) and _possible(problem, gpu, keys)):
        return None
    return replace(_variant(problem, 128), members=team_size(problem, gpu, keys))


def team_size(problem: Problem, gpu: Gpu, keys: int) -> int:
    """A team of all a KV head's query heads spares fp32 sums for the keys, but makes fewer and longer work items."""
    return 1


def forward_items(problem: Problem, variant: Variant) -> int:
    return _tiles(problem, problem.packed or problem.queries, ROWS * variant.consumers) * problem.heads


def backward_items(problem: Problem, variant: Variant, keys: int) -> int:
    return _tiles(problem, keys, KEYS) * problem.heads // variant.members


def forward_section(problem: Problem, keys: int) -> int:
    return max(SECTION_BYTES // (2 * keys * problem.row_bytes), 1) * problem.group


def backward_section(problem: Problem, variant: Variant) -> int:
    return max(SECTION_BYTES // (4 * (problem.packed or problem.queries) * problem.row_bytes * variant.members), 1)


def _tiles(problem: Problem, tokens: int, tile: int) -> int:
    return tokens // tile + problem.batch if problem.packed else problem.batch * ceil_div(tokens, tile)


def _possible(problem: Problem, gpu: Gpu, keys: int) -> bool:
    plain = problem.element_size == 2 and not (problem.fp8 or problem.page_size or problem.options.invariant)
    mappable = problem.q_layout == problem.kv_layout == Layout.MAPPABLE
    return gpu.capability == (9, 0) and plain and mappable and keys > 0


def _variant(problem: Problem, width: int) -> Variant:
    options = problem.options
    return Variant(
        problem.head_dim, width, problem.group, options.tokens_first, problem.indirect,
        options.pinned > 0, problem.has_gain, bool(options.softcap),
    )  # fmt: skip
