"""Finding the prepared form of a call on a latent cache by its signature. Only a new one is checked and planned."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.checks import Names, check_out
from .._call.latent import LatentOptions, LatentResults, LatentTensors, output_shape
from .._call.latent_checks import named_tensors, refuse_slices
from .._call.overlap import extent, refuse_overlap, refuse_self_overlap
from .._common import prepared
from .._common.torch_state import SURELY_MEMORY, in_forward_mode, refuse_freed, tf32_allowed
from . import calls

# Takes the tensors and a public function's scalars. It checks them all, and returns `LatentOptions` and `Names`.
Parser = Callable[..., tuple[LatentOptions, Names]]
Run = Callable[[LatentTensors, Any], LatentResults]

FORWARD_ONLY = "attention on a latent cache"
# A cache that grows has a new signature in each step, so only so many are kept for each shape of q.
MAX_SIGNATURES = 32


class Prepared(NamedTuple):
    run: Run  # It takes the tensors, and the caller's buffer or None.
    options: LatentOptions
    names: Names


def prepared_forward(parse: Parser, tensors: LatentTensors, scalars: tuple[Any, ...], out: Tensor | None) -> Prepared:
    """Return the prepared call. Those of the tensors that are not None must have memory."""
    q = tensors.q
    try:
        request = parse, scalars, tuple(map(type, scalars)), q.shape, q.dtype is torch.float32 and tf32_allowed()
        signatures = prepared.known.get(request) or {}
    except (AttributeError, TypeError):
        parse(tensors, *scalars)  # This names the argument, if one is to blame.
        raise
    everything = *tensors, out
    signature = tuple(
        x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.is_neg()) for x in everything
    )
    call: Prepared | None = signatures.get(signature)
    if call is None or in_forward_mode():  # No signature tells whether a tensor has a tangent.
        options, names = parse(tensors, *scalars)
        inputs = named_tensors(tensors, names)
        refuse_freed([*inputs, ("out", out)])
        run = _prepare(tensors, options)
        if out is not None:
            check_out(out, q.dtype, output_shape(tensors, options), q.device, inputs)
            run = _writing(run, out, [name for name, _ in inputs])
        call = Prepared(run, options, names)
        kept = signatures if len(signatures) < MAX_SIGNATURES else {}
        prepared.remember(request, {**kept, signature: call})
    elif any(x is not None and x.data_ptr() <= SURELY_MEMORY for x in everything):
        refuse_freed([*named_tensors(tensors, call.names), ("out", out)])
    return call


def _writing(run: Run, like: Tensor, names: list[str]) -> Run:
    """Wrap a run that writes the caller's buffer, whose address each call must check."""
    refuse_self_overlap(like)
    size = extent(like)

    def checked_run(tensors: LatentTensors, out: Tensor) -> LatentResults:
        refuse_overlap(out, size, names, (x for x in tensors if x is not None))
        results = run(tensors, out)
        torch.autograd.graph.increment_version(out)  # A backward pass that saved it must now raise.
        return results

    return checked_run


def _prepare(tensors: LatentTensors, options: LatentOptions) -> Run:
    if not any(x is not None and x.is_neg() for x in tensors):
        run: Run = calls.backend(tensors.q).prepare_latent(tensors, options)
        return run
    run = _prepare(_resolved(tensors), options)
    return lambda negated, out: run(_resolved(negated), out)


def _resolved(tensors: LatentTensors) -> LatentTensors:
    return LatentTensors._make(x if x is None else x.resolve_neg() for x in tensors)


def forward(tensors: LatentTensors, options: LatentOptions) -> LatentResults:
    """Run a checked call for an operator, below autograd."""
    return prepared_forward(_as_given, tensors, (options,), None).run(tensors, None)


def _as_given(tensors: LatentTensors, options: LatentOptions) -> tuple[LatentOptions, Names]:
    refuse_slices(tensors, options, {})  # An exported program takes any strides.
    return options, {}


def write(cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    """Run a checked `write_latent_cache`."""
    refuse_freed((("cache", cache), ("rows", rows), ("slots", slots)))
    if cache.is_neg():
        raise ValueError("cache must not be a negated view, since it is written")
    if cache.numel() and slots.numel():
        if rows.untyped_storage().data_ptr() == cache.untyped_storage().data_ptr():
            rows = rows.clone()  # One block could overwrite a row that another has yet to read.
        calls.backend(cache).write_latent(cache, rows.resolve_neg(), slots.resolve_neg())
    torch.autograd.graph.increment_version(cache)  # A backward pass that saved it must now raise.
