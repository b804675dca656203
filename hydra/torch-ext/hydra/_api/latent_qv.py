"""FlashAttention 3's form of latent attention: a score is `q . k + qv . v`, with one KV head."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._call.arguments import Extras
from .._call.checks import Names, check_dense, name_of
from .._call.dropout import probability
from .._call.latent import LatentOptions, LatentTensors
from .._call.latent_checks import check_placement, check_rows, check_sequences, named_tensors, refuse_bytes
from .._call.latent_formats import MAX_VALUE_DIM
from .._call.scalars import count, flag, number, positive
from .._route import latent
from .._route.latent_calls import Parser

_LACKING = {"new_k": "k", "new_v": "v", "rotary_cos": "rotary_cos", "rotary_sin": "rotary_sin"}


def qv_parser(names: Names, lse_name: str, record: Callable[..., Any]) -> Parser:
    """Return the parser of a function that has these names for its tensors, and whose scalars fill `record`."""
    qv_name = name_of("qv", names)
    v_name = name_of("v", names)
    names = names | {"q": qv_name, "cache": v_name, "q_rope": "q", "cache_rope": name_of("k", names)}

    def parse(tensors: LatentTensors, only_qv: Any, *scalars: Any) -> tuple[LatentOptions, Names]:
        named = named_tensors(tensors, names)
        if not flag("only_qv", only_qv):
            named += [("q", tensors.q_rope), (names["cache_rope"], tensors.cache_rope)]
        check_placement(named)
        dims = 4 if tensors.cu_seqlens_q is None else 3
        if tensors.q.ndim != dims:
            raise ValueError(f"{qv_name} must have {dims} dims, like q, got shape {list(tensors.q.shape)}")
        check_sequences(tensors, names)
        refuse_bytes(v_name, tensors.cache, tensors.q)
        value_dim = tensors.cache.shape[-1]
        if not 0 < value_dim <= MAX_VALUE_DIM:
            raise ValueError(f"{v_name} must have a head dim from 1 to {MAX_VALUE_DIM}, got {value_dim}")
        check_rows(tensors, value_dim, names)
        width = value_dim if tensors.q_rope is None else value_dim + tensors.q_rope.shape[-1]
        return _options(record(*scalars), width, value_dim, qv_name, lse_name), names

    return parse


def _options(scalars: Any, width: int, value_dim: int, qv_name: str, lse_name: str) -> LatentOptions:
    left = count("window_size", scalars.window_left, -1)
    right = count("window_size", scalars.window_right, -1)
    causal = flag("causal", scalars.causal) or right == 0
    for name, wanted in (
        ("window_size", left >= 0 or (right > 0 and not causal)),
        ("softcap", scalars.softcap is not None and number("softcap", scalars.softcap) != 0),
        ("attention_chunk", count("attention_chunk", scalars.attention_chunk, 0) > 0),
        ("dropout_p", probability(scalars.dropout_p) > 0),
    ):
        if wanted:
            raise _lacks(name, qv_name)
    unsplit = count("num_splits", scalars.num_splits, 0) == 1
    return LatentOptions(
        softmax_scale=positive("softmax_scale", scalars.softmax_scale, width**-0.5),
        value_dim=value_dim,
        causal=causal,
        return_lse=flag(lse_name, scalars.return_lse),
        batch_invariant=flag("batch_invariant", scalars.batch_invariant) or unsplit,
    )


def attend_with_qv(
    parse: Parser, q: Tensor, k: Tensor, v: Tensor, qv: Any, only_qv: bool, extras: Extras, scalars: tuple[Any, ...]
) -> tuple[Tensor, Tensor | None]:
    """Return the output and the lse. `scalars` are an adapter's. With `only_qv`, q and k are not looked at."""
    if qv is None:
        check_dense("qv", qv)
    for field, name in _LACKING.items():
        if getattr(extras, field) is not None:
            raise _lacks(name, "qv")
    if extras.alibi_slopes is not None:
        raise _lacks("alibi_slopes", "q_v")
    tensors = LatentTensors(
        q=qv,
        cache=v,
        q_rope=None if only_qv else q,
        cache_rope=None if only_qv else k,
        kv_lengths=extras.kv_lengths,
        block_table=extras.block_table,
        cache_batch_idx=extras.cache_batch_idx,
        cache_leftpad=extras.cache_leftpad,
        cu_seqlens_q=extras.cu_seqlens_q,
        cu_seqlens_k=extras.cu_seqlens_k,
        sink_logits=extras.sink_logits,
    )
    out, lse, _ = latent.attend(parse, tensors, (only_qv, *scalars), extras.out)
    return out, lse


def _lacks(name: str, qv_name: str) -> NotImplementedError:
    return NotImplementedError(f"{name} must be left at its default in a call with {qv_name}")
