"""What the signatures of FlashAttention 3 and of vLLM share: descales, an FP8 q, and the meaning of `num_splits`."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from .._call.arguments import Extras, Options
from .._call.checks import FP8, Names, check_dense, check_same_device, check_scale, check_tensors
from .._call.dropout import probability
from .._call.scalars import bound, count, flag
from .._route import dispatch, latent_calls
from .._route.calls import Parser
from .._route.copies import check_apart
from .flash_arguments import Window, window_sides
from .flash_options import shared_options
from .latent_qv import attend_with_qv, qv_parser

DESCALE_NAMES = {"k_scales": "k_descale", "v_scales": "v_descale"}


class Scalars(NamedTuple):
    """The scalar arguments of an adapter, before their checks."""

    softmax_scale: Any
    causal: Any
    window_left: Any
    window_right: Any
    softcap: Any
    batch_invariant: Any
    return_lse: Any
    max_seqlen_q: Any
    num_splits: Any
    deterministic: Any
    rotary_interleaved: Any
    attention_chunk: Any
    dropout_p: Any
    k_scale: None = None  # The adapters' scales are always tensors.
    v_scale: None = None


class Dialect(NamedTuple):
    """What one function calls its tensors, and the parsers that use those names."""

    names: Names
    parse: Parser
    parse_with_qv: latent_calls.Parser


def dialect(names: Names, lse_name: str) -> Dialect:
    names = DESCALE_NAMES | names

    def parse(q: Tensor, k: Tensor, v: Tensor, extras: Extras, *fields: Any) -> tuple[Options, Names]:
        check_tensors(q, k, v, extras, tokens_first=True, names=names, takes_fp8_q=True)
        scalars = Scalars(*fields)
        options = shared_options(q, k, scalars, lse_name)._replace(
            max_seqlen_q=bound("max_seqlen_q", scalars.max_seqlen_q),
            deterministic=flag("deterministic", scalars.deterministic),
            rotary_interleaved=flag("rotary_interleaved", scalars.rotary_interleaved),
            attention_chunk=count("attention_chunk", scalars.attention_chunk, 0),
            dropout_p=probability(scalars.dropout_p),
        )
        # Servers pass 1 to get the same bits in any batch. Other numbers bound memory that hydra does not need.
        if count("num_splits", scalars.num_splits, 0) == 1:
            options = options._replace(batch_invariant=True, num_splits=1)
        return options, names

    return Dialect(names, parse, qv_parser(names, lse_name, Scalars))


def attend(
    spoken: Dialect,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    descales: tuple[Tensor | None, Tensor | None, Tensor | None],
    *,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    return_lse: bool,
    max_seqlen_q: int | Tensor | None = None,
    num_splits: int = 0,
    deterministic: bool = False,
    rotary_interleaved: bool = False,
    batch_invariant: bool = False,
    attention_chunk: int | None = None,
    dropout_p: float = 0.0,
    qv: Tensor | None = None,
    only_qv: bool = False,
) -> Any:
    """Return the output, or the output and the lse. A descale counts only if its tensor is in FP8."""
    with_qv = qv is not None or only_qv
    if getattr(k, "dtype", None) == FP8 and not with_qv:
        q_descale, k_descale, v_descale = descales
        if q_descale is not None and getattr(q, "dtype", None) == FP8:
            k_descale = _fold_scales(q, k, v, extras, q_descale, k_descale, spoken.names)
        extras = extras._replace(k_scales=k_descale, v_scales=v_descale)
    if max_seqlen_q is None or isinstance(max_seqlen_q, Tensor) or with_qv:
        max_seqlen_q = 0
    # These are the fields of `Scalars`, which a plain tuple holds at less cost.
    scalars = (
        softmax_scale,
        causal,
        *window_sides(window_size),
        softcap,
        batch_invariant,
        return_lse,
        max_seqlen_q,
        num_splits,
        deterministic,
        rotary_interleaved,
        0 if attention_chunk is None else attention_chunk,
        dropout_p,
    )
    if with_qv:
        out, lse = attend_with_qv(spoken.parse_with_qv, q, k, v, qv, only_qv, extras, scalars)
    else:
        out, lse, _ = dispatch.attend(spoken.parse, q, k, v, extras, scalars)
    return (out, lse) if return_lse else out


def _fold_scales(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, q_descale: Any, k_descale: Any, names: Names
) -> Tensor:
    """Return the keys' scale with that of an FP8 q folded into it."""
    scales = [("q_descale", q_descale), ("k_descale", k_descale)]
    check_apart(extras.out, scales)
    try:
        batch = q.shape[0] if extras.cu_seqlens_q is None else extras.cu_seqlens_q.numel() - 1
        for name, scale in scales:
            if scale is not None:
                _check_descale(name, scale, q, batch, k.shape[-2])
    except (AttributeError, IndexError, ValueError):
        # Another argument may be to blame.
        check_tensors(q, k, v, extras, tokens_first=True, names=names, takes_fp8_q=True)
        raise
    return q_descale if k_descale is None else q_descale.float() * k_descale


def _check_descale(name: str, scale: Tensor, q: Tensor, batch: int, kv_heads: int) -> None:
    check_dense(name, scale)
    check_same_device([("q", q), (name, scale)])
    check_scale(name, scale, batch, kv_heads)


def refuse(**lacking: Any) -> None:
    """Raise for the first of these arguments that is not None."""
    for name, value in lacking.items():
        if value is not None:
            raise NotImplementedError(f"{name} must be left at its default: hydra does not have that option")
