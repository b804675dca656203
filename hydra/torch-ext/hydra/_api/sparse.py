"""hydra's own functions on a latent cache: trainable attention over listed keys, and writing rows."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._call.checks import Names
from .._call.latent import LatentOptions, LatentTensors
from .._call.latent_checks import check_dims, check_lists, check_placement, check_rows, named_tensors, refuse_bytes
from .._call.scalars import count, flag, positive
from .._route import latent

_NAMES = {"cache": "kv"}


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    value_dim: int = 512,
    scale: float | None = None,
    sink_logits: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attend from each query to the rows of `kv` that it lists. `q`, `kv` and `sink_logits` get gradients.

    Args:
        q: `[T, H, D]`, in bf16, fp16 or fp32.
        kv: `[S, D]`. A row is a key for all heads, and its first `value_dim` columns are its value.
        indices: `[T, K]` integers. One that is negative or at least `S` is skipped, and a repeated one counts twice.
        value_dim: At most 512, and at most 128 less than `D`.
        scale: What the products are multiplied by. It must be positive, and is `D ** -0.5` by default.
        sink_logits: `[H]`, one extra logit per head in the softmax's denominator, which is not scaled.
        return_lse: Return `(output, lse)`. The lse is fp32 `[T, H]`, and includes the sink.

    Returns:
        `[T, H, value_dim]`. A query without keys gets zeros, and an lse of `-inf` or its sink logit.
    """
    flag("return_lse", return_lse)
    tensors = LatentTensors(q=q, cache=kv, indices=indices, sink_logits=sink_logits)
    out, lse, _ = latent.attend(_parse, tensors, (value_dim, scale))
    return (out, lse) if return_lse else out


def _parse(tensors: LatentTensors, value_dim: Any, scale: Any) -> tuple[LatentOptions, Names]:
    check_placement([*named_tensors(tensors, _NAMES), ("indices", tensors.indices)])
    q = tensors.q
    check_dims("q", q, "tokens", "heads", "dim")
    check_dims("kv", tensors.cache, "keys", "dim")
    refuse_bytes("kv", tensors.cache, q)
    check_lists(tensors, q.shape[:1], _NAMES)
    value_dim = count("value_dim", value_dim, 1)
    check_rows(tensors, value_dim, _NAMES)
    scale = positive("scale", scale, q.shape[-1] ** -0.5)
    return LatentOptions(scale, value_dim, return_lse=True, trainable=True), _NAMES


def write_latent_cache(cache: Tensor, rows: Tensor, slots: Tensor, *, whole_pages: bool = False) -> None:
    """Write rows into a paged latent cache, and quantise them if it is in an FP8 format.

    Args:
        cache: `[pages, page_size, 1, width]` or `[pages, page_size, width]`. If its elements are bytes, a width of 656
            is DeepSeek V3.2's format and 584 is V4's. Otherwise it has the dtype and the width of `rows`.
        rows: `[T, D]` or `[T, 1, D]`, in bf16, fp16 or fp32. `D` is 576 for V3.2 and 512 for V4.
        slots: `[T]` integers, each `page * page_size + offset`. One that is negative or past the cache is skipped.
            If rows share a slot, the last one is written.
        whole_pages: In V4's format, accept one page or pages far apart, which look like a slice `cache[:, :n]`.
    """
    latent.write(cache, rows, slots, whole_pages)
