"""Neighborhood attention on a grid that is cut into slabs, one for each rank of a process group."""

from __future__ import annotations

import inspect
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._call.arguments import PUBLIC_NAMES, Axis, Inputs, flatten_axes
from .._call.checks import check_fit, check_patch, check_slab, check_window
from .._common.eight_bit import formats
from .._common.ranks import Ranks, Terms, tensor_terms
from .._common.torch_state import refuse_tangents, refuse_transforms
from .._route.dispatch import attend, autocast_inputs
from ..functional import Sizes, neighborhood_attention_generic
from .halo import Exchange, connect, routes_of

DEFAULTS = {name: each.default for name, each in inspect.signature(neighborhood_attention_generic).parameters.items()}
# The window's arguments are in the order of the fields of `Axis`.
WINDOW = ("kernel_size", "stride", "dilation", "is_causal", "circular")
# Each rank has a slab of these tensors, and the whole of the replicated ones.
EXCHANGED = ("key", "value", "key_padding_mask")
SPLIT = ("query", *EXCHANGED)
REPLICATED = ("additional_keys", "additional_values", "rpb", "additional_padding_mask")


def sharded_na(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    *,
    group: torch.distributed.ProcessGroup | None = None,
    axis: int = 0,
    **options: Any,
) -> Any:
    """`na1d`, `na2d` or `na3d` on a grid whose slabs lie on the ranks of `group`, in rank order.

    Each rank fetches the keys and values that its windows reach in other slabs, and sends their gradients back. So all
    ranks must make the call, and run its backward pass, even one whose slab is empty. If their arguments disagree, or
    are wrong on any rank, all of them raise.

    Args:
        query: This rank's slab, `[B, *grid, H, D]`. It may have any length along `axis`, including 0.
        key: The same slab of the keys.
        value: The same slab of the values.
        kernel_size: As for the whole grid. It may be larger than a slab.
        group: A process group, by default that of all processes.
        axis: The grid axis that is cut: 0 is the tensors' dim 1.
        options: Those of `na2d`, but for `grid_sizes` and `precision`. `key_padding_mask` is this rank's slab. `rpb`
            and the `additional_` tensors are the same on all ranks, and get the gradient from this rank's queries, as
            any other weight would: the sum over the ranks is that of one device.

    Returns:
        This rank's slab of the output, or of `(output, lse)`.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(sharded_na)(query, key, value, kernel_size, group=group, axis=axis, **options)
    ranks = Ranks(group)
    call = {**DEFAULTS, **options, "query": query, "key": key, "value": value, "kernel_size": kernel_size}
    lengths = ranks.agree(lambda: _describe(ranks, call, axis), query)

    # From here on, an error follows from what the ranks have in common, so they all raise it.
    axes = check_window(query.ndim - 3, *(call[name] for name in WINDOW))
    dim = 1 + int(axis)
    check_fit(axes, [*query.shape[1:dim], sum(lengths), *query.shape[dim + 1 : -2]])
    routes = routes_of(axes[axis], lengths, ranks.rank, query.device)
    tensors = {name: call[name] for name in EXCHANGED if call[name] is not None}
    connect(ranks, key)
    if not routes.idle:
        tensors = dict(zip(tensors, Exchange.apply(ranks, routes, dim, *tensors.values())))
    # A patch already holds the rows that windows wrap to, so it is not circular along the sharded axis.
    placed = list(axes)
    placed[axis] = axes[axis]._replace(circular=False, offset=routes.slab.start)
    inputs = Inputs._make(map({**call, **tensors}.get, PUBLIC_NAMES))
    out, lse, _ = attend(check_patch, inputs, (flatten_axes(tuple(placed)), call["scale"]), call["return_lse"])
    return (out, lse) if call["return_lse"] else out


def _describe(ranks: Ranks, call: dict[str, Any], axis: int) -> tuple[Terms, int]:
    """Return what this rank must have in common with the others, and the length of its slab."""
    axes = _check(call, axis)
    query = call["query"]
    scale = call["scale"]
    ranks.carrier("query", query)  # This raises if the group cannot send it.

    device = query.device.type
    terms = {"the function": "sharded_na", "axis": str(axis), "the device of query": device}
    for name in (*SPLIT, *REPLICATED):
        terms |= tensor_terms(name, call[name], 1 + axis if name in SPLIT else None)
    terms |= {name: str(values) for name, values in zip(WINDOW, zip(*axes))}
    terms |= {"scale": str(float(scale) if scale else None), "return_lse": str(bool(call["return_lse"]))}
    terms["autocast"] = str(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None)
    for name in ("key", "value"):
        terms[f"whether {name} needs a gradient"] = str(torch.is_grad_enabled() and call[name].requires_grad)
    return terms, query.shape[1 + axis]


def _check(call: dict[str, Any], axis: int) -> tuple[Axis, ...]:
    """Check all that one rank can check alone, before it sends anything, and return the axes."""
    if unknown := [name for name in call if name not in DEFAULTS]:
        raise TypeError(f"sharded_na() got an unexpected keyword argument {unknown[0]!r}")
    if call["grid_sizes"] is not None:
        raise NotImplementedError("sharded_na takes no grid_sizes, since a sample's border would change the halos")
    formats.refuse_options({"sharded_na": formats.is_asked_for(call["precision"])})
    for name in (*SPLIT, *REPLICATED):
        kind = type(call[name])
        if issubclass(kind, Tensor) and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"{name} must be a plain tensor, such as a DTensor's to_local(); got a {kind.__name__}")
    inputs = Inputs._make(map(call.get, PUBLIC_NAMES))
    refuse_tangents(zip(PUBLIC_NAMES, inputs), "sharded_na")
    refuse_transforms("sharded_na")
    axes = check_slab(autocast_inputs(inputs), call["scale"], **{name: call[name] for name in WINDOW}).axes
    if isinstance(axis, bool) or not isinstance(axis, Integral) or not 0 <= axis < len(axes):
        raise ValueError(f"axis must be one of the grid's axes, from 0 to {len(axes) - 1}, got {axis!r}")
    return axes
