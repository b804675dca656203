"""The attention kernel. A block takes one tile of rows over one split of the keys that they see."""

import triton
import triton.language as tl

from .geometry import key_at, key_bounds, locate, whole_tiles
from .memory import follow_previous_kernel, known_strides, load_keys, prefetch_keys
from .numerics import NEG_INF
from .softmax import absorb, empty_state, finish, score
from .splits import arrives_last, merge_splits, save_split

# Triton would compile again whenever one of these became 1 or a multiple of 16. `V` says what matters about them.
UNSPECIALISED = [
    *("lengths", "sinks", "counters", "lengths_stride", "sinks_stride"),
    *(f"{tensor}_{axis}" for tensor in "qkv" for axis in "bhtd"),
    *("keys", "splits", "sequences", "kv_heads", "queries", "behind", "ahead", "pinned", "pinned_ahead"),
]


@triton.jit(do_not_specialize=UNSPECIALISED)
def hydra_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    lengths: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    k_boxes: tl.tensor_descriptor,
    v_boxes: tl.tensor_descriptor,
    q_b: tl.int64, q_h: tl.int64, q_t: tl.int64, q_d: tl.int64,
    k_b: tl.int64, k_h: tl.int64, k_t: tl.int64, k_d: tl.int64,
    v_b: tl.int64, v_h: tl.int64, v_t: tl.int64, v_d: tl.int64,
    lengths_stride: tl.int64,
    sinks_stride: tl.int64,
    keys: tl.int32,
    splits: tl.int32,
    sequences: tl.int32,
    kv_heads: tl.int32,
    queries: tl.int32,
    behind: tl.int32,
    ahead: tl.int32,
    pinned: tl.int32,
    pinned_ahead: tl.int32,
    gain: tl.float32,
    unit: tl.float32,
    V: tl.constexpr,
) -> None:  # fmt: skip
    item, split, step = tl.program_id(0), 0, 1
    if V.split:
        item, split, step = item // splits, item % splits, splits
    rows = queries * V.group
    sequence, tile = item, 0
    if not V.one_tile:
        sequence, tile = locate(item, sequences, tl.cdiv(rows, V.block_m))
    batch, kv_head = sequence // kv_heads, sequence % kv_heads
    row = tile * V.block_m + tl.arange(0, V.block_m)
    query, member, live = row // V.group, row % V.group, row < rows
    column = tl.arange(0, V.block_d)

    q_b, q_h, q_t, q_d = known_strides(q_b, q_h, q_t, q_d, V.q_aligned)
    k_b, k_h, k_t, k_d = known_strides(k_b, k_h, k_t, k_d, V.kv_aligned)
    v_b, v_h, v_t, v_d = known_strides(v_b, v_h, v_t, v_d, V.kv_aligned)
    q_rows = q + batch.to(tl.int64) * q_b + (kv_head * V.group + member).to(tl.int64) * q_h + query.to(tl.int64) * q_t
    k_source = k + batch.to(tl.int64) * k_b + kv_head.to(tl.int64) * k_h, k_t, k_d
    v_source = v + batch.to(tl.int64) * v_b + kv_head.to(tl.int64) * v_h, v_t, v_d

    length = keys
    if V.lengths:
        follow_previous_kernel(V)
        length = tl.load(lengths + batch.to(tl.int64) * lengths_stride).to(tl.int64)
        length = tl.minimum(tl.maximum(length, 0), keys).to(tl.int32)

    # What each row sees, and from the tile's first and last rows, what any and all of them see.
    origin = length - queries
    last_row = tl.minimum(tile * V.block_m + V.block_m, rows) - 1
    start, stop = key_bounds(origin + query, length, behind, ahead, pinned_ahead)
    any_start, all_stop = key_bounds(origin + tile * V.block_m // V.group, length, behind, ahead, pinned_ahead)
    all_start, any_stop = key_bounds(origin + last_row // V.group, length, behind, ahead, pinned_ahead)
    gap = tl.maximum(any_start - pinned, 0)
    slots = any_stop - gap

    if V.prefetch:
        first_keys = key_at(split * V.edge_n + tl.arange(0, V.edge_n), gap, pinned, V)
        prefetch_keys(k_source, first_keys, any_stop, V)
        prefetch_keys(v_source, first_keys, any_stop, V)
    if not V.lengths:
        follow_previous_kernel(V)
    q_tile = tl.load(q_rows[:, None] + column.to(tl.int64) * q_d, live[:, None] & (column < V.head_dim), 0.0)
    state = empty_state(V.block_m, V.block_d)

    # Whole tiles, which every row sees in full. Splits take tiles in turn, so the GPU reads memory almost in order.
    before, skipped = 0, 0
    if V.skip_masks:
        before, whole = whole_tiles(all_start - gap, all_stop - gap, V)
        skipped = whole * (V.block_n // V.edge_n)
        for index in range(step - 1 - split, whole, step):
            first_key = gap + before * V.edge_n + index * V.block_n
            if V.tma:
                k_tile = k_boxes.load([batch, kv_head, first_key, 0]).reshape(V.block_n, V.block_d)
                scores = score(q_tile, k_tile, gain, V)
                v_tile = v_boxes.load([batch, kv_head, first_key, 0]).reshape(V.block_n, V.block_d)
            else:
                key, wanted = first_key + tl.arange(0, V.block_n), tl.full((V.block_n,), True, tl.int1)
                scores = score(q_tile, load_keys(k_source, key, wanted, V), gain, V)
                v_tile = load_keys(v_source, key, wanted, V)
            state = absorb(state, scores, v_tile, unit, V)

    # Edge tiles, on either side of those.
    for edge in tl.range(split, tl.cdiv(slots, V.edge_n) - skipped, step, num_stages=V.edge_stages):
        slot = tl.where(edge < before, edge, edge + skipped) * V.edge_n + tl.arange(0, V.edge_n)
        key, wanted = key_at(slot, gap, pinned, V), slot < slots
        scores = score(q_tile, load_keys(k_source, key, wanted, V), gain, V)
        visible = wanted[None, :]
        if not V.one_query:
            reached = key >= start[:, None]
            if V.pinned:
                reached |= key < pinned
            visible = reached & (key < stop[:, None])
        state = absorb(state, tl.where(visible, scores, NEG_INF), load_keys(v_source, key, wanted, V), unit, V)

    results = out, lse, sinks, sinks_stride, kv_heads * V.group, queries, unit
    out_row = (sequence.to(tl.int64) * V.group + member) * queries + query
    if not V.split or splits == 1:
        finish(state, results, out_row, live, V)
    else:
        scratch = partials, sequences * rows, splits
        save_split(state, scratch, split, out_row, live, V)
        if V.merge_in_place:
            if arrives_last(counters + sequence, splits):
                tl.store(counters + sequence, 0)  # as the next launch expects it
                merge_splits(scratch, results, sequence * rows, rows, V)
