"""Decoding from a cache that is cut into spans, one for each rank of a process group."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._api.attention import hydra, merge_states
from .._call.arguments import output_shape
from .._call.checks import refuse_gradients
from .._call.scalars import count
from .._common.ranks import Ranks, Terms, tensor_terms
from . import span as _span
from .span import State

# These are the options of `hydra`, with their defaults.
DEFAULTS = {x.name: x.default for x in inspect.signature(hydra).parameters.values() if x.kind is x.KEYWORD_ONLY}
# Ranks compare these options as floats, so that 1 agrees with 1.0.
FLOATS = ("scale", "softcap", "k_scale", "v_scale")
# A span's call cannot tell where its keys lie among all, which the first four of these options depend on.
LACKING = ("attn_mask", "alibi_slopes", "attention_chunk", "dropout_p", "precision", "out")


def sharded_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: torch.distributed.ProcessGroup | None = None,
    spans: Sequence[int] | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`hydra` on keys whose spans lie on the ranks of `group`, in rank order. There are no gradients.

    The ranks first exchange 24 bytes each, to learn the spans. If their arguments disagree in a shape, dtype or
    setting, or are wrong on any rank, all of them raise. Then each attends to its span, and one all-gather of the
    outputs and lses gives all of them the same result.

    Args:
        q: `[B, H, Tq, D]`, the same on all ranks.
        k: This rank's span, `[B, Hkv, Tk, D]`. `Tk` may differ between ranks, and may be 0.
        v: Shaped like `k`, but for the head dim.
        group: A process group, by default that of all processes.
        spans: Every rank's `Tk`. It replaces the first exchange, so that the host never waits for a GPU. Nothing then
            compares the ranks' arguments: give it on all ranks or none, once a call without it has passed.
        options: Those of `hydra`, the same on all ranks. Positions and `kv_lengths` count through the spans laid end to
            end, so a row fills one span before the next. There is no `attn_mask`, ALiBi, chunk, dropout, `precision`
            or `out`.

    Returns:
        What `hydra` returns for all the keys.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(sharded_decode)(q, k, v, group=group, spans=spans, **options)
    ranks = Ranks(group)
    options = {**DEFAULTS, **options}

    def describe() -> tuple[Terms, int]:
        _check(ranks, q, k, v, options)
        return _terms(q, k, v, options), k.shape[2]

    if spans is None:
        spans = ranks.agree(describe, q)
    else:
        _check(ranks, q, k, v, options)
        spans = _check_spans(ranks, spans, k)

    own = _span.attend(q, k, v, first=sum(spans[: ranks.rank]), total=sum(spans), options=options)
    own = own or [_valueless(q, v, None)]
    states = _gather(ranks, _merge(own)) if q.numel() else own
    if options["sink_logits"] is not None:
        states.append(_valueless(q, v, options["sink_logits"]))
    out, lse = merge_states(*zip(*states))
    return (out, lse) if options["return_lse"] else out


def _valueless(q: Tensor, v: Tensor, logits: Tensor | None) -> State:
    """Return a state that adds these logits, or nothing, to the softmax's denominator."""
    zeros = q.new_zeros(output_shape(q, v))
    if logits is None:
        return zeros, q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    return zeros, logits.float()[:, None].expand(q.shape[:3])


def _merge(states: list[State]) -> State:
    return states[0] if len(states) == 1 else merge_states(*zip(*states))


def _gather(ranks: Ranks, state: State) -> list[State]:
    """Return every rank's state. Output and lse differ in dtype, so they travel together as bytes."""
    out, lse = state
    message = torch.cat([x.contiguous().view(-1).view(torch.uint8) for x in state])
    messages = ranks.gather(message.to(ranks.carrier("q", out))).to(out.device)
    outs = messages[:, : out.nbytes].view(out.dtype).unflatten(1, out.shape)
    lses = messages[:, out.nbytes :].view(lse.dtype).unflatten(1, lse.shape)
    return list(zip(outs, lses))


def _check(ranks: Ranks, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> None:
    if unknown := [name for name in options if name not in DEFAULTS]:
        raise TypeError(f"sharded_decode() got an unexpected keyword argument {unknown[0]!r}")
    for name in LACKING:
        if isinstance(options[name], Tensor) or options[name] != DEFAULTS[name]:
            raise NotImplementedError(f"{name} must be left at its default: sharded_decode does not have that option")
    given = {"q": q, "k": k, "v": v, **options}
    refuse_gradients([(name, x) for name, x in given.items() if isinstance(x, Tensor)], "sharded_decode")
    # Without queries, `hydra` checks its arguments and launches nothing.
    sliceable = isinstance(q, Tensor) and q.layout is torch.strided and not q.is_nested and q.ndim == 4
    hydra(q[:, :, :0] if sliceable else q, k, v, **options)
    ranks.carrier("q", q)  # This raises if the group cannot send from q's device.


def _check_spans(ranks: Ranks, spans: Sequence[int], k: Tensor) -> list[int]:
    if not isinstance(spans, Sequence):
        raise TypeError(f"spans must be a list or tuple of ints, got {type(spans).__name__}")
    sizes = [count("spans", size, 0) for size in spans]
    if len(sizes) != ranks.size or sizes[ranks.rank] != k.shape[2]:
        raise ValueError(
            f"spans must count the keys of all {ranks.size} ranks, with {k.shape[2]} for rank {ranks.rank}, got {sizes}"
        )
    return sizes


def _terms(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Terms:
    """Return all that the ranks must agree on."""
    terms = {"the function": "sharded_decode", "the device of q": q.device.type}
    terms |= tensor_terms("q", q) | tensor_terms("k", k, split=2) | tensor_terms("v", v, split=2)
    for name, x in options.items():
        if isinstance(x, Tensor):
            terms |= {name: "a tensor", **tensor_terms(name, x)}
        else:
            terms[name] = str(float(x) if name in FLOATS and x is not None else x)
    return terms
