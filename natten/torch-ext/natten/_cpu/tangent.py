"""Forward-mode derivatives on the CPU, over the same boxes as the other passes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._call.arguments import Inputs, Spec
from .._call.tangents import Tangents
from .attention import add, boxes, unroll, without_autocast, working_dtype
from .corners import corners


def prepare_tangent(spec: Spec, inputs: Inputs) -> Callable[[Inputs, Tensor, Tangents], tuple[Tensor, Tensor]]:
    return partial(without_autocast, tangent, spec)


def tangent(spec: Spec, inputs: Inputs, out: Tensor, tangents: Tangents) -> tuple[Tensor, Tensor]:
    """Return the tangents of the output and the lse."""
    tangent_out = out.new_zeros(out.shape)
    tangent_lse = out.new_zeros(out.shape[:-1], dtype=working_dtype(out))
    if inputs.grid_sizes is not None:
        for corner in corners(spec, inputs, inputs.grid_sizes):
            own = Tangents._make(x if x is None else x[corner.index_of(name)] for name, x in tangents._asdict().items())
            results = tangent(corner.spec, corner.inputs, out[corner.queries], own)
            tangent_out[corner.queries], tangent_lse[corner.queries] = results
        return tangent_out, tangent_lse
    # Boxes of the tangents read them just as the inputs are read: unrolled, and with zeros for padding.
    pairs = zip(Tangents._fields, tangents, inputs)
    directions = inputs._replace(**{name: _or_zeros(x, primal) for name, x, primal in pairs})
    for box, moved in zip(boxes(unroll(spec, inputs), spec), boxes(unroll(spec, directions), spec)):
        tangent_scores = (moved.q @ box.k.mT + box.q @ moved.k.mT) * spec.scale
        if tangents.rpb is not None:
            bias = tangents.rpb.flatten(1)[:, box.slots].unflatten(0, (box.kv_heads, -1))
            tangent_scores[..., : box.grid_keys] += bias
        tangent_scores.masked_fill_(box.scores == -torch.inf, 0)  # A weight of 0 would not hide a NaN.
        row_tangent = (box.weights * tangent_scores).sum(-1, keepdim=True)
        tangent_weights = box.weights * (tangent_scores - row_tangent)
        add(tangent_out[box.queries], box.weights @ moved.v + tangent_weights @ box.v)
        add(tangent_lse[box.queries], row_tangent)
    return tangent_out, tangent_lse


def _or_zeros(x: Tensor | None, primal: Tensor | None) -> Any:
    return primal.new_zeros(()).expand_as(primal) if x is None and primal is not None else x
