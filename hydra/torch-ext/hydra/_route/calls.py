"""Finding a call's prepared form by its signature. Only a new signature is checked and planned.

A signature leaves out the one dim of k and v that grows as a cache does. It must hold all else that the checks read.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _cpu
from .._call.arguments import MAX_TOKENS, Extras, Gradients, Options, Outcome, Results, growing_dim
from .._call.checks import Names, check_tensors, lacks_backward, named_tensors
from .._call.overlap import extent, refuse_overlap, refuse_self_overlap
from .._call.precision import check_eight_bit
from .._common import prepared
from .._common.torch_state import refuse_freed, tf32_allowed

# Takes q, k, v, the extras and a public function's scalars. It checks them all, and returns `Options` and `Names`.
Parser = Callable[..., tuple[Options, Names]]

# The kernels take no strides for these.
DENSE_EXTRAS = ("cache_batch_idx", "cache_leftpad", "cu_seqlens_q", "cu_seqlens_k", "rotary_cos", "rotary_sin")


class Prepared(NamedTuple):
    run: Callable[..., Results]  # It takes q, k, v, the extras, and the size of the growing dim.
    options: Options
    growing_dim: int
    limit: int  # The largest size of that dim for which the checks hold.


def checked(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> tuple[Options, Names]:
    """The parser for calls that have their `Options` already."""
    check_tensors(q, k, v, extras, options.tokens_first, names={}, takes_fp8_q=True)
    if options.eight_bit:
        check_eight_bit(q, k, v, extras, options, names={})
    return options, {}


def prepared_forward(
    parse: Parser,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    scalars: tuple[Any, ...],
    train: bool,
) -> Prepared:
    """Return the prepared call. The tensors must have memory, and the extras must have passed through `dense`."""
    try:
        family = _family(parse, q, k, v, extras, scalars, train)
        dim = prepared.known.get(family, 0)
    except (AttributeError, TypeError):
        parse(q, k, v, extras, *scalars)  # This names the argument, if one is to blame.
        raise
    shape = k.shape
    found = prepared.known.get((family, shape[:dim], shape[dim + 1 :]))
    if found and v.shape[:-1] == shape[:-1] and shape[dim] <= found.limit:
        return found

    options, names = parse(q, k, v, extras, *scalars)
    if train and not lacks_backward(k, extras):
        options = options.for_training(extras)
    dim = prepared.remember(family, growing_dim(k, extras, options))
    limit = MAX_TOKENS
    if extras.rotary_cos is not None and extras.block_table is None:
        limit = min(len(extras.rotary_cos), limit)
    run = backend(q).prepare_forward(q, k, v, extras, options)
    if extras.out is not None:
        inputs = extras._replace(out=None)
        run = _writing(run, extras.out, inputs, [name for name, _ in named_tensors(q, k, v, inputs, names)])
    return prepared.remember((family, shape[:dim], shape[dim + 1 :]), Prepared(run, options, dim, limit))


def _writing(run: Callable[..., Results], like: Tensor, inputs: Extras, names: list[str]) -> Callable[..., Results]:
    """Wrap a run that writes the caller's buffer. Each call checks its addresses, and other calls pay nothing."""
    refuse_self_overlap(like)
    size = extent(like)
    given = [x is not None for x in inputs]

    def checked_run(q: Tensor, k: Tensor, v: Tensor, extras: Any, *rest: Any) -> Results:
        refuse_overlap(extras.out, size, names, (q, k, v, *compress(extras, given)))
        results = run(q, k, v, extras, *rest)
        torch.autograd.graph.increment_version(extras.out)  # A backward pass that saved it must now raise.
        return results

    return checked_run


def _family(
    parse: Parser,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    scalars: tuple[Any, ...],
    train: bool,
) -> tuple[Any, ...]:
    """Return the signature without k's shape, which is enough to know the growing dim."""
    return (
        parse,
        scalars,
        tuple(map(type, scalars)),
        q.shape,
        k.ndim,
        v.shape[-1:],
        *[(x.dtype, x.device) for x in (q, k, v)],
        *[x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in extras],
        # A mask must fit the growing dim too, and the kernels are compiled for its alignment.
        extras.attn_mask is not None and (k.shape, extras.attn_mask.data_ptr() & 15),
        train and tuple(x is not None and x.requires_grad for x in (q, k, v, *extras)),
    )


def forward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> Results:
    """Run a call for an operator, below autograd."""
    refuse_freed(named_tensors(q, k, v, extras, {}))
    extras = dense(extras)
    call = prepared_forward(checked, q, k, v, extras, (options,), train=False)
    return call.run(q, k, v, extras, k.shape[call.growing_dim])


def backward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> Gradients:
    q, k, v = (x.resolve_neg() for x in (q, k, v))
    extras = dense(extras)
    outcome = Outcome(
        out=outcome.out.resolve_neg().contiguous(),
        stats=outcome.stats.resolve_neg().contiguous(),
        grad_out=outcome.grad_out.resolve_neg(),
        grad_lse=None if outcome.grad_lse is None else outcome.grad_lse.resolve_neg().contiguous(),
    )
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    signature = (
        options,
        q.device,
        q.dtype is torch.float32 and tf32_allowed(),
        *[x if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() & 15) for x in (q, k, v, *extras, *outcome)],
    )
    run = prepared.known.get(signature)
    if run is None:
        run = prepared.remember(signature, backend(q).prepare_backward(q, k, v, extras, options, outcome))
    return run(q, k, v, extras, outcome)


def merge(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return backend(outputs[0]).merge([x.resolve_neg() for x in outputs], [x.resolve_neg() for x in lses])


def dense(extras: Extras) -> Extras:
    """Return `extras` itself, or a copy whose index tensors lie as the kernels need."""
    loose = {name: x for name in DENSE_EXTRAS if (x := getattr(extras, name)) is not None and not x.is_contiguous()}
    table = extras.block_table
    if table is not None and table.ndim and not table[:1].is_contiguous():  # The kernels take a stride for its rows.
        loose["block_table"] = table
    return extras._replace(**{name: x.contiguous() for name, x in loose.items()}) if loose else extras


def backend(tensor: Tensor) -> ModuleType:
    if not tensor.is_cuda:
        return _cpu
    from .. import _gpu  # This imports Triton, which CPU-only installations lack.

    return _gpu
