"""The functions that vLLM's FlashAttention backend calls, on hydra's kernels."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._call.arguments import Extras
from .._call.checks import check_dense
from .adapter import attend, dialect, refuse
from .flash3 import get_scheduler_metadata
from .flash_arguments import Window, require_key_lengths
from .flash_options import VARLEN_NAMES

__all__ = ["flash_attn_varlen_func", "get_scheduler_metadata"]

_VLLM = dialect(VARLEN_NAMES | {"qv": "q_v"}, "return_softmax_lse")


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int | Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int | Tensor,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 3,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
) -> Any:
    """Attend for a batch that mixes decoding with chunks of prompts, as hydra's `flash_attn_varlen_func` does.

    `max_seqlen_k`, `scheduler_metadata`, `fa_version` and `return_attn_probs` have no effect. `output_scale` and all
    that follows `s_aux` raise `NotImplementedError` unless left at the default.

    Args:
        q: `[tokens, H, D]`. It may be e4m3 if `k` and `v` are. The output is then bf16.
        k: `[pages, page_size, Hkv, D]` with `block_table` and `seqused_k`, or `[tokens, Hkv, D]` with `cu_seqlens_k`.
        v: Shaped like `k`, but for the head dim.
        q_v: Queries for `v`, whose products join the scores. This is latent attention, with one KV head.
        return_softmax_lse: Return `(output, lse)`, with lse `[H, tokens]`.
        q_descale: What an e4m3 `q` is multiplied by: one value, `[Hkv]` or `[B, Hkv]`. Other dtypes ignore it.
        k_descale: The same for `k`.
        v_descale: The same for `v`.
        num_splits: 1, which vLLM passes in its batch-invariant mode, asks for `batch_invariant` results without
            splits. Other values have no effect.
    """
    refuse(
        output_scale=output_scale,
        cp_world_size=None if cp_world_size == 1 else cp_world_size,
        cp_rank=cp_rank or None,
        cp_tot_seqused_k=cp_tot_seqused_k,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        aux_tensors=aux_tensors,
        aux_tensor_leading_dims=aux_tensor_leading_dims,
        dynamic_causal=dynamic_causal,
        gather_kv_indices=gather_kv_indices,
        gather_kv_valid_length=gather_kv_valid_length,
    )
    if cu_seqlens_q is None:
        check_dense("cu_seqlens_q", cu_seqlens_q)
    require_key_lengths(cu_seqlens_k, seqused_k, k)
    extras = Extras(
        kv_lengths=seqused_k,
        sink_logits=s_aux,
        block_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        alibi_slopes=alibi_slopes,
        out=out,
    )
    return attend(
        _VLLM,
        q,
        k,
        v,
        extras,
        (q_descale, k_descale, v_descale),
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        return_lse=return_softmax_lse,
        max_seqlen_q=max_seqlen_q,
        num_splits=num_splits,
        deterministic=deterministic,
        dropout_p=dropout_p,
        qv=q_v,
    )
