"""The indexer of sparse attention, with its choice of keys."""

from __future__ import annotations

from torch import Tensor

from .._call import scalars
from .._call.arguments import UNBOUNDED
from .._call.top_keys import MAX_RANGE, Indexer
from .._route.top_keys import choose_keys


def top_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    count: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    k_scales: Tensor | None = None,
    block_table: Tensor | None = None,
    max_keys: int | None = None,
    whole_pages: bool = False,
) -> Tensor:
    """List the `count` keys with the highest scores for each query, as DeepSeek's sparse attention does.

    The score of key `s` for query `t` is `k_scales[s] * sum_j weights[t, j] * relu(q[t, j] . k[s])`. NaN counts as the
    highest score, and -0.0 as 0.0. Of equal scores, the later key wins.

    Args:
        q: `[T, J, D]` in bf16, fp16, fp32 or e4m3, with any `J` and a `D` up to 128. With `block_table`, it is
            `[B, Tq, J, D]` or `[B, J, D]`. The scales of an e4m3 `q` belong in `weights`.
        k: `[S, D]` in `q`'s dtype or in e4m3. With `block_table`, it is `[pages, P, D]` or `[pages, P, 1, D]`.
            Pages of uint8 with a last dim of `D + 4` each hold `P * D` e4m3 codes and then `P` fp32 scales.
        weights: One float for each head of each query, of either sign.
        count: The length of each query's list.
        starts: One integer for each query: the first key that it may choose. 0 by default.
        ends: The same for the key after its last one. Both are clamped to the keys that exist.
        k_scales: fp32 `[S]` or `[pages, P]`, for an e4m3 `k`. 1 by default.
        block_table: `[B, pages]` integers. `starts` and `ends` then count a sequence's tokens. The keys of an entry
            that is not a page of `k` are never chosen.
        max_keys: A bound on `ends - starts`, which saves scratch memory and launches if it is far below the number
            of keys. A longer range keeps only its last `max_keys` keys.
        whole_pages: In uint8, accept one page or pages far apart, which look like a slice `k[:, :n]`.

    Returns:
        int32 `[T, count]`, `[B, Tq, count]` or `[B, count]`: the chosen keys in the order of their positions, and then
        -1 in the spare places. A key is its row in `k`, or `page * P + offset` on pages.
    """
    count = scalars.count("count", count, 0)
    if count > MAX_RANGE:
        raise ValueError(f"count must be at most {MAX_RANGE}, got {count}")
    max_keys = UNBOUNDED if max_keys is None else scalars.bound("max_keys", max_keys)
    indexer = Indexer(q=q, k=k, weights=weights, starts=starts, ends=ends, k_scales=k_scales, block_table=block_table)
    return choose_keys(indexer, count, max_keys, scalars.flag("whole_pages", whole_pages))
