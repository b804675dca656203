"""When the warp-specialised kernels are the faster ones, and what they are compiled for. The rules are from H100s.

A rule that names a sweep is timed against its alternatives by `python hydra/benchmarks/sweep.py NAME`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..._common.dims import Dim
from ..._common.eight_bit.formats import HEAD_DIMS
from ..._common.gpu import Gpu
from ..._common.integers import ceil_div
from ..problem import SECTION_BYTES, Layout, Problem

# A work item has this many queries or, in the backward pass, keys.
TILE = 128
# Each of the two consumers takes this many of them.
ROWS = 64
# A tile's rows have at least the 128 bytes that are swizzled together. A consumer has registers for so many sums.
MIN_WIDTH = 64
MAX_WIDTH = 256
# A block's tiles may take this much of its shared memory.
MAX_TILE_BYTES = 224 * 1024
# This share of the tiles' rows, over all waves of blocks, must be real to beat the portable kernels' split keys.
MIN_OCCUPANCY = 0.57
# Up to this many keys there is little for the portable kernels to split, so a lower share will do.
FEW_KEYS = 2 * TILE
MIN_OCCUPANCY_WITH_FEW_KEYS = 0.5
# Where packed chunks have caches, each must fill this many waves by itself, since its keys are not split.
MIN_CHUNK_WAVES = 3
# A key's *span* is the number of queries that see it. The backward pass needs a long one to pay, but less
# so when waves are few, because the portable kernels then lack blocks.
MIN_SPAN = 1024
MIN_SPAN_IN_FOUR_WAVES = 512
MIN_GROUPED_SPAN_IN_TWO_WAVES = 128
# At a head dim of 64, the sweeps only draw level with the portable kernels at this span.
MIN_NARROW_SPAN = 4096
# From this span on, one query head is enough work for an item of the backward pass.
LONG_SPAN = 1536
# Teams of a whole group must leave this many waves of items.
MIN_TEAM_WAVES = 3
# A tile of keys for the listed kernel has this many elements, or half as many for FP8 at the widest head dim.
LISTED_TILE_ELEMENTS = 2**14
# The kernel's tanh is off by up to 2e-7, which a larger cap would magnify too much.
MAX_SOFTCAP = 64


@dataclass(frozen=True)
class HopperConfig:
    qk: Dim
    v: Dim
    block_n: int  # A tile of the inner loop has this many tokens.
    group: int
    members: int  # One work item sums the gradients of this many query heads.
    tokens_first: bool
    indirect: bool
    has_sink_tokens: bool
    has_prescale: bool
    has_softcap: bool
    mask_aligned: bool  # An `attn_mask` can be read in pieces of 16 bytes.
    rearranges_mask: bool = False  # Its tiles pass through shared memory, on their way to the scores' layout.
    block_m: int = TILE  # A work item has this many queries or keys.
    item_parts: int = 1  # This many items of the forward pass share a tile of queries, each with a part of `v`.
    page_size: int = 0  # The device code that finds a sequence is shared with the portable kernels, and reads this.
    warps: int = 4  # These are the first consumer's. The kernel adds the others.
    stages: int = 2
    registers: int | None = None
    dependent_launch: bool = True


@dataclass(frozen=True)
class ListedConfig:
    """What the forward kernel that follows a work list is compiled for. Nothing in it depends on the batch."""

    qk: Dim
    v: Dim
    block_n: int
    edge_n: int  # The device code that finds a tile's keys reads this. It equals `block_n`.
    stages: int
    query_stages: int  # With 2, the next item's queries arrive during this one, which helps short prompts.
    group: int
    page_size: int
    fp8: bool
    eight_bit: bool  # Both products run on e4m3 codes.
    tokens_first: bool
    indirect: bool
    has_prescale: bool
    has_softcap: bool
    block_m: int = TILE
    native_fp8: bool = True
    has_sink_tokens: bool = False
    warps: int = 4
    dependent_launch: bool = True


def why_not_listed(problem: Problem, gpu: Gpu, mixed: bool) -> str | None:
    """Return the reason not to run the kernel that follows a work list. `mixed` says that the batch needs a list."""
    if reason := _why_neither(problem, gpu):
        return reason
    odd_codes = problem.fp8 and (problem.head_dim % 16 or problem.value_dim % 16)
    if min(problem.q_layout, problem.kv_layout) < Layout.ROWS_ALIGNED or odd_codes:
        return "a tensor's rows are not made of aligned pieces of 16 bytes"
    options = problem.options
    if options.sink_tokens or problem.attn_mask or problem.alibi or options.dropout_p or problem.block_d > MAX_WIDTH:
        return f"they take sink tokens, masks, ALiBi, dropout and head dims above {MAX_WIDTH} only through tensor maps"
    if not listed_pays(problem, mixed):
        return "the portable kernels divide this batch as well as a work list would"
    return None


def listed_pays(problem: Problem, mixed: bool) -> bool:
    """Return whether to gather the keys for a call that tensor maps do not serve. Sweep: `listed-family`."""
    needs_gathering = bool(problem.page_size or problem.fp8)
    return problem.block_d >= 64 and (mixed or (needs_gathering and problem.rows > ROWS))


def multiplies_codes(problem: Problem) -> bool:
    """Return whether to keep e4m3 queries and pages in 8 bits for both products, which also rounds the weights."""
    options = problem.options
    has_dims = problem.head_dim == problem.value_dim and problem.head_dim in HEAD_DIMS
    return problem.fp8_q and problem.page_size > 0 and has_dims and not (options.softcap or options.batch_invariant)


def listed_config(problem: Problem) -> ListedConfig:
    """Return the tiles. Long ones take fewer steps, and short ones keep more bytes in flight. Sweep: `listed-tiles`."""
    width = max(problem.block_d, MIN_WIDTH)  # The producer copies keys and values alike, so they share a width.
    keys = min(LISTED_TILE_ELEMENTS // width, TILE)
    if problem.fp8 and width == 256:  # The queries leave no room to stage larger tiles.
        keys //= 2
    eight_bit = multiplies_codes(problem)
    return ListedConfig(
        qk=Dim(problem.head_dim, width),
        v=Dim(problem.value_dim, width),
        block_n=keys,
        edge_n=keys,
        stages=4 if width == 64 or eight_bit else 2,  # Decoding needs as many bytes on their way at any head dim.
        query_stages=1 if problem.fp8 or width == 256 else 2,  # Those have no room for a second stage.
        group=problem.group,
        page_size=problem.page_size,
        fp8=problem.fp8,
        eight_bit=eight_bit,
        tokens_first=problem.options.tokens_first,
        indirect=problem.indirect,
        has_prescale=problem.has_prescale,
        has_softcap=bool(problem.options.softcap),
    )


def why_not_forward(problem: Problem, gpu: Gpu, keys: int, splits: int) -> str | None:
    """Return the reason not to run the forward kernel on tensor maps. The others would cut the keys into `splits`."""
    if reason := _why_impossible(problem, gpu, keys):
        return reason
    if not forward_pays(problem, gpu, keys, splits):
        return "the queries would fill too little of their tiles, or the head dim is below 64, or num_splits is set"
    return None


def why_not_backward(problem: Problem, gpu: Gpu, keys: int) -> str | None:
    """Return the reason to leave a backward pass to the portable kernels, if there is one."""
    options = problem.options
    if reason := _why_impossible(problem, gpu, keys):
        return reason
    first_window_start = keys - problem.queries - options.window_left
    if options.sink_tokens and first_window_start > options.sink_tokens:
        return "some keys between the sink tokens and the first window are seen by no query"
    if not backward_pays(problem, gpu, keys):
        return "the head dim is at most 32, or there are too few keys, or too few queries see each"
    return None


def fuses(problem: Problem) -> bool:
    """Return whether one kernel takes the whole backward pass. It computes each score once, where sweeps do so twice.

    But it adds up the queries' gradients in any order, and has no registers to spare. Sweep: `hopper-fusing`.
    """
    return problem.block_d == TILE and not (problem.changes_scores or problem.options.deterministic)


def forward_config(problem: Problem) -> HopperConfig:
    """Return the tiles, with as many keys as shared memory and the registers allow."""
    qk = in_parts(problem.head_dim)
    width = min(max(problem.v.tile, MIN_WIDTH), MAX_WIDTH)
    v = Dim(problem.value_dim, width, parts=ceil_div(problem.value_dim, width))  # Each part computes the scores anew.
    qk_width = qk.tile * qk.parts
    if qk_width > MAX_WIDTH:
        keys = ROWS // 2
    elif MAX_WIDTH in (qk_width, v.tile) or (problem.attn_mask and not _reads_mask_in_few_registers(problem)):
        keys = ROWS
    else:
        keys = TILE
    config = base_config(problem, qk, v, block_n=keys, members=0)
    tile_bytes = (TILE * qk_width + config.stages * keys * (qk_width + v.tile)) * problem.element_size
    has_room = tile_bytes + rearranging_bytes(problem, keys) <= MAX_TILE_BYTES
    return replace(config, item_parts=v.parts, rearranges_mask=problem.attn_mask is not None and has_room)


def _reads_mask_in_few_registers(problem: Problem) -> bool:
    return _is_mask_aligned(problem) and problem.attn_mask is not None and problem.attn_mask.element_size <= 2


def _is_mask_aligned(problem: Problem) -> bool:
    return problem.mask_aligned and not problem.indirect  # Tiles end at a row's length, which may be any number.


def rearranging_bytes(problem: Problem, keys: int) -> int:
    """Return the shared memory in which the consumers would rearrange their tiles of an `attn_mask`."""
    return TILE * keys * problem.attn_mask.element_size if problem.attn_mask else 0


def fused_config(problem: Problem, members: int) -> HopperConfig:
    return base_config(
        problem, Dim(problem.head_dim, TILE), Dim(problem.value_dim, TILE), block_n=ROWS, members=members
    )


def in_parts(size: int) -> Dim:
    """Return a dim in one tile, or in three if a quarter of that one would be padding."""
    whole = Dim.padded(size, MIN_WIDTH)
    quarter = whole.tile // 4
    return Dim(size, quarter, parts=3) if quarter >= MIN_WIDTH and size <= 3 * quarter else whole


def base_config(problem: Problem, qk: Dim, v: Dim, block_n: int, members: int) -> HopperConfig:
    options = problem.options
    return HopperConfig(
        qk=qk,
        v=v,
        block_n=block_n,
        group=problem.group,
        members=members,
        tokens_first=options.tokens_first,
        indirect=problem.indirect,
        has_sink_tokens=options.sink_tokens > 0,
        has_prescale=problem.has_prescale,
        has_softcap=bool(options.softcap),
        mask_aligned=_is_mask_aligned(problem),
    )


def forward_pays(problem: Problem, gpu: Gpu, keys: int, splits: int) -> bool:
    """Return whether the queries fill enough of the tiles for the faster inner loop to win.

    A tile has one head's queries and all their keys, where the portable kernel packs a group's queries and can split
    the keys. So calls with few queries stay there. Sweep: `forward-family`.
    """
    if problem.queries <= ROWS or problem.block_d < 64 or problem.options.num_splits:
        return False
    if problem.packed and problem.batch > 1 and splits > 1:  # The shortest chunk may have nearly all the keys.
        fewest_queries = problem.packed - (problem.batch - 1) * problem.queries
        if fewest_queries * problem.heads < MIN_CHUNK_WAVES * gpu.multiprocessors * TILE:
            return False
    real_rows = problem.all_rows
    items = count_items(problem, problem.tokens)
    if splits > 1 or items < gpu.multiprocessors:  # The idle multiprocessors of the last wave count as empty tiles.
        items = ceil_div(items, gpu.multiprocessors) * gpu.multiprocessors
    min_occupancy = MIN_OCCUPANCY_WITH_FEW_KEYS if keys <= FEW_KEYS else MIN_OCCUPANCY
    return real_rows >= min_occupancy * items * TILE


def backward_pays(problem: Problem, gpu: Gpu, keys: int) -> bool:
    """Return whether there is enough work to pay for each item's start and end. Sweep: `backward-family`."""
    waves = count_items(problem, keys) / gpu.multiprocessors
    if problem.options.deterministic:  # An item then has a whole group.
        waves /= problem.group
    if problem.block_d == MIN_WIDTH:
        min_span = MIN_NARROW_SPAN
    elif waves <= 2 and problem.group > 1:
        min_span = MIN_GROUPED_SPAN_IN_TWO_WAVES
    elif waves <= 4:
        min_span = MIN_SPAN_IN_FOUR_WAVES
    else:
        min_span = MIN_SPAN
    return problem.block_d >= MIN_WIDTH and waves >= MIN_OCCUPANCY and _span(problem, keys) >= min_span


def team_size(problem: Problem, gpu: Gpu, keys: int) -> int:
    """Return how many query heads one work item of the backward pass sums over.

    A team of a whole group needs no fp32 sums for the keys, but has fewer items, whose queries overflow the L2.
    Sweep: `hopper-teams`.
    """
    if problem.options.deterministic:  # Smaller teams add up their sums in any order.
        return problem.group
    enough_items = count_items(problem, keys) >= MIN_TEAM_WAVES * problem.group * gpu.multiprocessors
    return problem.group if enough_items and _span(problem, keys) < LONG_SPAN else 1


def count_items(problem: Problem, tokens: int, tile: int = TILE) -> int:
    """Count the tiles of these tokens over all query heads. In a packed batch, some of them are empty."""
    return problem.head_tiles(tokens, tile) * problem.heads


def forward_section(problem: Problem, keys: int) -> int:
    """Return how many query heads may run side by side while their keys and values stay in the L2."""
    return problem.section(2 * keys * problem.row_bytes)


def backward_section(problem: Problem, config: HopperConfig) -> int:
    """Return how many teams may run side by side while what they read and sum for the queries stays in the L2."""
    # A query has a row of q, one of the output's gradient, and fp32 sums that are as large as both.
    team_bytes = 4 * problem.tokens * problem.row_bytes * config.members
    return max(SECTION_BYTES // team_bytes, 1)


def _span(problem: Problem, keys: int) -> int:
    """Estimate how many queries see a key, on average."""
    queries = problem.packed // problem.batch if problem.packed else problem.queries
    length = keys // problem.batch if problem.packed else keys
    causal = problem.options.window_right == 0
    # A causal mask hides a triangle of the scores, which this spreads over the keys.
    hidden = min(queries, length) ** 2 // (2 * length + 1) if causal else 0
    return min(queries - hidden, problem.max_visible_keys)


def _why_neither(problem: Problem, gpu: Gpu) -> str | None:
    if not gpu.is_hopper:
        return "the GPU is not a Hopper"
    if problem.element_size != 2:
        return "they take only queries in bf16 and fp16"
    if problem.options.softcap > MAX_SOFTCAP:
        return f"their tanh is too coarse for a soft cap above {MAX_SOFTCAP}"
    return None


def _why_impossible(problem: Problem, gpu: Gpu, keys: int) -> str | None:
    """Return why the kernels on tensor maps cannot run a problem."""
    if reason := _why_neither(problem, gpu):
        return reason
    if problem.page_size or problem.fp8:
        return "their tensor maps take neither pages nor FP8"
    if problem.attn_mask and (problem.options.sink_tokens or not problem.attn_mask.contiguous):
        return "they take an attn_mask only with contiguous keys, and without sink tokens"
    if problem.options.batch_invariant:
        return "the choice of family would depend on the batch, and the call is batch-invariant"
    if problem.q_layout < Layout.MAPPABLE or problem.kv_layout < Layout.MAPPABLE or not keys:
        return "a tensor is empty, broadcast or not aligned to 16 bytes, so no tensor map describes it"
    return None
