"""Binding a portable kernel to tensors that lie in memory in one way: its plan, its grid and its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._common.launcher import Launcher
from ..._common.parameters import INT32_LIMIT, pointer
from ..._common.tensor_maps import TensorMap
from ..._device.backward import natten_key_gradients, natten_query_gradients
from ..._device.extents import Corners
from ..._device.forward import natten_forward
from ..._device.geometry import Grid
from ..._device.tangent import natten_tangent
from ..layouts import axis_sizes, check_blocks, corners_of, count_boxes, map_geometry, offset_bound, strided
from ..problem import Call, Role, problem_of
from ..tiling import spans_axis
from .plan import AttentionConfig, plan

KERNELS = {
    Role.FORWARD: natten_forward,
    Role.QUERIES: natten_query_gradients,
    Role.KEYS: natten_key_gradients,
    Role.EXTRA_KEYS: natten_key_gradients,
    Role.TANGENT: natten_tangent,
}
# These tensors lack so many of the last dims of `[batch, *grid, head, dim]`.
MISSING_DIMS = {"lse": 1, "grad_lse": 1, "tangent_lse": 1, "padding": 2, "extra_padding": 2}
# These have a few floats for each query, in place of a head dim.
RECORDS = ("stats", "summary")
# These have an entry for each key. All others have one for each query.
KEY_SIDE = ("k", "v", "grad_k", "grad_v", "padding", "extra_k", "extra_v", "extra_padding")


class Given(NamedTuple):
    """One of a kernel's tensors: the name under which each launch gives it, and a tensor that lies like it."""

    path: str
    like: Tensor | None


class Binding(NamedTuple):
    launcher: Launcher
    blocks: int


def bind(
    role: Role,
    call: Call,
    given: Mapping[str, Given],
    splits: int = 1,
    bins: Tensor | None = None,
    corners: Corners | None = None,
    **arguments: Any,
) -> Binding:
    """`given` has each of the kernel's strided tensors, by the name of its parameter.

    A launch also gives the `inputs`, for their offsets and sizes, and the bias as `table`. For the queries it gives
    `bins`. `corners` replaces those of the call. `arguments` describe parameters that only this kernel has.
    """
    tensors = {name: _with_all_dims(name, like) for name, (_, like) in given.items() if like is not None}
    tokens = {name: x for name, x in tensors.items() if name not in (*MISSING_DIMS, *RECORDS)}
    swept = {name: tensors[name] for name in (("q", "grad_out", "summary") if role.transposed else ("k", "v"))}
    rows, columns = (tensors["k"], tensors["q"]) if role.transposed else (tensors["q"], tensors["k"])
    # No plan depends on the offsets, so a cache of keys that grows needs no new one.
    axes = tuple(axis._replace(offset=0) for axis in call.spec.axes)
    problem = problem_of(call, tokens, swept)._replace(axes=axes, bias_gradient=bins is not None)
    config = _fit(plan(problem, role, call.gpu), call, rows, tensors, bins)

    for name, (path, like) in given.items():
        if like is None:
            arguments[name] = pointer(path, None)
        else:
            alignment = problem.alignment if name in tokens else tensors[name].shape[-1]
            arguments[name] = strided(path, tensors[name], alignment)
    dims = {"q": config.qk, "k": config.qk, "v": config.v, "grad_out": config.v, "summary": config.summary}
    for name, x in swept.items():
        block_shape = 1, *config.columns.sides, dims[name].tile
        tensor_map = TensorMap(x.dtype, *map_geometry(x), block_shape) if config.tma else None
        arguments[f"{name}_desc"] = tensor_map and tensor_map.argument(given[name].path)
    if not role.transposed:
        arguments["extras"] = tensors["extra_k"].shape[1] if "extra_k" in tensors else 0
    if role is Role.QUERIES:
        arguments["bins"] = pointer("bins", bins)

    grid = _grid(call, config, rows, columns, splits)._replace(
        corners=corners or corners_of(call.spec.axes, call.inputs)
    )
    launcher = Launcher(
        KERNELS[role],
        config,
        call.inputs.q.device,
        table=pointer("table", torch.float32 if problem.biased else None),
        grid=grid,
        scale=float(call.spec.scale),
        **arguments,
    )
    blocks = len(rows) * grid.heads * count_boxes(grid.axes) * config.parts * splits
    return Binding(launcher, check_blocks(blocks, tensors["q"]))


def _with_all_dims(name: str, x: Tensor) -> Tensor:
    return x[(..., *[None] * MISSING_DIMS[name])] if name in MISSING_DIMS else x


def _fit(
    config: AttentionConfig,
    call: Call,
    rows: Tensor,
    tensors: Mapping[str, Tensor],
    bins: Tensor | None,
) -> AttentionConfig:
    """Add the few choices that depend on the tensors' sizes."""
    if config.table and bins is not None:
        config = replace(config, table=replace(config.table, copies=bins.shape[1]))
    # The offsets of queries count from the start of the keys' grid.
    shifts = [axis.offset for axis in call.spec.axes]
    bounds = (
        offset_bound(x, () if name.removeprefix("tangent_") in KEY_SIDE else shifts) for name, x in tensors.items()
    )
    if max(bounds) >= INT32_LIMIT:
        config = replace(config, far=True)
    last_axis = call.spec.axes[-1], rows.shape[-3], config.rows.sides[-1], config.columns.sides[-1]
    # How many queries see a key depends on the axis's length, which with `grid_sizes` only the device knows.
    length_known = not (config.sized and config.transposed)
    if config.rank > 1 and length_known and spans_axis(*last_axis, config.transposed):
        config = replace(config, columns=replace(config.columns, spanning=True))
    return config


def _grid(call: Call, config: AttentionConfig, rows: Tensor, columns: Tensor, splits: int) -> Grid:
    cu_seqlens = call.inputs.cu_seqlens_q
    sequences = 0 if cu_seqlens is None else len(cu_seqlens) - 1
    dtype = None if cu_seqlens is None else torch.int32  # `begin_packed` has converted them.
    q_offsets = pointer("inputs.cu_seqlens_q", dtype)
    k_offsets = pointer("inputs.cu_seqlens_k", dtype)
    return Grid(
        axes=axis_sizes(call.spec.axes, rows.shape[1:-2], columns.shape[1:-2], config.rows.sides, sequences),
        heads=rows.shape[-2],
        splits=splits,
        sequences=sequences,
        row_offsets=k_offsets if config.transposed else q_offsets,
        column_offsets=q_offsets if config.transposed else k_offsets,
    )


def fields_of(keyword: str, record: Any, *names: str) -> dict[str, Given]:
    """Describe these fields of a record that each launch gives as `keyword`."""
    return {name: Given(f"{keyword}.{name}", getattr(record, name)) for name in names}
