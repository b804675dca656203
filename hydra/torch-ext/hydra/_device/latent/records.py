"""The arguments of the latent kernels, which all families share. A tensor that a call lacks is None.

The functions of `planner`, `schedule`, `keys` and `results` serve Gluon kernels too. So they make no vector of their
own, and work in the layout of those that they are given. Their `V` is a `_gpu.latent.problem.LatentConfig`.
"""

from typing import NamedTuple

import triton.language as tl

from ..sequences import Batch


class Queries(NamedTuple):
    """`[tokens, heads, dim]`. Without `rope`, the rotary part follows the latent part."""

    latent: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    rope: tl.tensor
    rope_token_stride: tl.tensor
    rope_head_stride: tl.tensor
    heads: tl.tensor


class Cache(NamedTuple):
    """`[pages, rows, dim]`, or bytes in an FP8 format. Without `rope`, the rotary part lies in the latent part's row.

    A cache without a block table has one page for each sequence, or one for all.
    """

    latent: tl.tensor
    page_stride: tl.tensor
    row_stride: tl.tensor
    rope: tl.tensor
    rope_page_stride: tl.tensor
    rope_row_stride: tl.tensor
    size: tl.tensor  # How many pages a block table may name, or how many rows a list may.


class Lists(NamedTuple):
    """The rows of a cache that each token attends to."""

    indices: tl.tensor  # `[tokens, size]`
    stride: tl.tensor
    size: tl.tensor
    lengths: tl.tensor  # How many of a list's first entries count.
    tokens_per_length: tl.tensor


class Plan(NamedTuple):
    """How the work is divided: see `schedule`."""

    table: tl.tensor  # What the planner wrote, if `V.planned`.
    jobs: tl.tensor
    jobs_per_sequence: tl.tensor  # This is for queries that are not packed. With lists, a token is a sequence.
    search_steps: tl.tensor  # A binary search among packed sequences takes so many.
    teams: tl.tensor
    members: tl.tensor  # The thread blocks of a team.
    overhead: tl.tensor  # The cost of starting and ending a job, counted in tiles.
    min_share: tl.tensor  # The least cost that a team is given.


class Results(NamedTuple):
    out: tl.tensor  # Dense `[tokens, heads, value dim]`.
    lse: tl.tensor  # `[tokens / lse_span, heads, lse_span]`
    max_logits: tl.tensor  # Like the lse.
    lse_span: tl.tensor
    keys_only: tl.tensor  # Unless this is 0, the lse is FlashMLA's: it leaves out the sink, and is +inf without keys.
    sink_logits: tl.tensor
    partials: tl.tensor  # If `V.planned`, fp32 memory for the pieces of split jobs: see `results`.


class Call(NamedTuple):
    """A call has either `batch`, whose sequences attend to all their keys, or `lists`."""

    q: Queries
    cache: Cache
    batch: Batch
    reach: tl.tensor  # In a `batch`, a query sees so many keys past its own position.
    lists: Lists
    extra_cache: Cache
    extra_lists: Lists
    scale: tl.tensor  # A logit is a product times this, which is positive.
    plan: Plan
    results: Results
