"""When the warp-specialised kernels are the faster ones, and what they are compiled for. The rules are from H100s."""

from __future__ import annotations

from dataclasses import dataclass

from ..._common.dims import Dim
from ..._common.gpu import Gpu
from ..._common.integers import ceil_div
from ..problem import Layout, Problem

# A work item's queries or, in the backward pass, keys, and each consumer's share of them.
TILE, ROWS = 128, 64
# The share of the tiles' rows, over all waves of blocks, that must be real to beat the portable kernels' split keys.
MIN_OCCUPANCY = 0.57
# See `_span`. From here on, one query head is enough work for an item of the backward pass.
LONG_SPAN = 1536
# What the heads that run side by side may read again and again. More would not stay in the L2.
SECTION_BYTES = 2**24
# See `_device.hopper.queries.capped`.
MAX_SOFTCAP = 64


@dataclass(frozen=True)
class HopperConfig:
    qk: Dim
    v: Dim
    block_n: int  # tokens in a tile of the sweep
    group: int
    members: int  # query heads whose gradients one work item sums
    tokens_first: bool
    indirect: bool
    has_sink_tokens: bool
    has_prescale: bool
    has_softcap: bool
    pass_rows: int = 32  # for a block of the kernels before and after the backward one
    page_size: int = 0  # for `sequence_at`
    warps: int = 4  # of the first consumer; the kernel adds the others
    stages: int = 2
    registers: int | None = None
    dependent_launch: bool = True


def why_not_forward(problem: Problem, gpu: Gpu, keys: int, splits: int) -> str | None:
    """Return the reason to leave a forward pass to the portable kernels, which would cut the keys into `splits`."""
    if reason := _why_impossible(problem, gpu, keys):
        return reason
    if not forward_pays(problem, gpu, keys, splits):
        return "the queries would fill too little of their tiles, or the head dim is below 64, or num_splits is set"
    return None


def why_not_backward(problem: Problem, gpu: Gpu, keys: int) -> str | None:
    options = problem.options
    if reason := _why_impossible(problem, gpu, keys):
        return reason
    if options.deterministic:
        return "they add up gradients in any order, and these must repeat bit for bit"
    if options.sink_tokens and keys - problem.queries - options.window_left > options.sink_tokens:
        return "some keys between the sink tokens and the first window are seen by no query"
    if problem.block_d > 128 or options.softcap:
        return "a head dim above 128, or a soft cap's slopes, need more registers than there are"
    if not backward_pays(problem, gpu, keys):
        return "the head dim is at most 64, or there are too few keys, or too few queries see each"
    return None


def config_of(problem: Problem, members: int = 0) -> HopperConfig:
    """Return the config of the forward pass, or of the backward pass if a work item has `members`."""
    options = problem.options
    least = 128 if members else 64
    return HopperConfig(
        qk=Dim.padded(problem.qk.size, least),
        v=Dim.padded(problem.v.size, least),
        block_n=ROWS if members or problem.block_d == 256 else TILE,
        group=problem.group,
        members=members,
        tokens_first=options.tokens_first,
        indirect=problem.indirect,
        has_sink_tokens=options.sink_tokens > 0,
        has_prescale=problem.has_prescale,
        has_softcap=bool(options.softcap),
    )


def forward_pays(problem: Problem, gpu: Gpu, keys: int, splits: int) -> bool:
    """A tile has one head's queries, where the portable kernel packs a group's, so few queries stay there."""
    if problem.queries <= ROWS or problem.block_d < 64 or problem.options.num_splits:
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


def backward_section(problem: Problem, config: HopperConfig) -> int:
    return max(SECTION_BYTES // (4 * (problem.packed or problem.queries) * problem.row_bytes * config.members), 1)


def _span(problem: Problem, keys: int) -> int:
    """Queries for each key, on average."""
    queries, length = (
        (problem.packed // problem.batch, keys // problem.batch) if problem.packed else (problem.queries, keys)
    )
    hidden = min(queries, length) ** 2 // (2 * length + 1) if problem.options.window_right == 0 else 0
    return min(queries - hidden, problem.reach)


def _why_impossible(problem: Problem, gpu: Gpu, keys: int) -> str | None:
    if not gpu.is_hopper:
        return "the GPU is not a Hopper"
    if problem.element_size != 2 or problem.fp8:
        return "they take only bf16 and fp16"
    if problem.page_size:
        return "they take no pages"
    if problem.options.batch_invariant:
        return "the choice of family would depend on the batch, and the call is batch-invariant"
    if problem.q_layout < Layout.MAPPABLE or problem.kv_layout < Layout.MAPPABLE or not keys:
        return "a tensor is empty, broadcast or not aligned to 16 bytes, so no tensor map describes it"
    if problem.options.softcap > MAX_SOFTCAP:
        return f"their tanh is too coarse for a soft cap above {MAX_SOFTCAP}"
    return None
