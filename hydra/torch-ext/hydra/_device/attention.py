"""The forward kernel."""

import triton.language as tl

from .blocks import Call, by_grid, by_shares
from .e4m3 import Scale
from .geometry import Mask
from .memory import view
from .sequences import Batch, Lost
from .softmax import Results
from .specialisation import specialised_on
from .sweep import Source


@specialised_on("q", "k", "v", "out", "lse", "partials", "k_boxes", "v_boxes")
def hydra_attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, lse: tl.tensor, stats: tl.tensor,
    partials: tl.tensor, counters: tl.tensor,
    k_boxes: tl.tensor_descriptor, v_boxes: tl.tensor_descriptor,
    lengths: tl.tensor, sinks: tl.tensor, k_scales: tl.tensor, v_scales: tl.tensor, table: tl.tensor,
    cache_rows: tl.tensor, leftpad: tl.tensor, q_starts: tl.tensor, k_starts: tl.tensor, lost: tl.tensor,
    q_b: tl.int64, q_h: tl.int64, q_t: tl.int64, q_d: tl.int64,
    k_b: tl.int64, k_h: tl.int64, k_t: tl.int64, k_d: tl.int64,
    v_b: tl.int64, v_h: tl.int64, v_t: tl.int64, v_d: tl.int64,
    behind: tl.int32, ahead: tl.int32, pinned: tl.int32, pinned_ahead: tl.int32,
    v_scale: tl.float32, gain: tl.float32, unit: tl.float32,
    splits: tl.int32, size: tl.int32, kv_heads: tl.int32, tokens: tl.int32, queries: tl.int32, appended: tl.int32,
    keys: tl.int32, cache_size: tl.int32, holders: tl.int32,
    lost_b: tl.int64, lost_t: tl.int64, lengths_stride: tl.int64, table_stride: tl.int64,
    k_scale_b: tl.int64, k_scale_h: tl.int64, v_scale_b: tl.int64, v_scale_h: tl.int64, sinks_stride: tl.int64,
    V: tl.constexpr,
) -> None:  # fmt: skip
    call = Call(
        view(q, q_b, q_h, q_t, q_d, V.q_aligned),
        Source(view(k, k_b, k_h, k_t, k_d, V.kv_aligned), k_boxes),
        Source(view(v, v_b, v_h, v_t, v_d, V.kv_aligned), v_boxes),
        Scale(gain, k_scales, k_scale_b, k_scale_h),
        Scale(v_scale, v_scales, v_scale_b, v_scale_h),
        Batch(
            lengths, table, cache_rows, leftpad, q_starts, k_starts, lengths_stride, table_stride,
            size, tokens, keys, cache_size, holders, appended,
        ),
        Mask(behind, ahead, pinned, pinned_ahead),
        Results(out, lse, stats, sinks, sinks_stride, (kv_heads * V.group, tokens), unit),
        Lost(lost, lost_b, lost_t),
        partials, counters, kv_heads, queries, splits,
    )  # fmt: skip
    if V.shares:
        by_shares(call, V)
    else:
        by_grid(call, V)
