"""The CPU backend: dense attention between a box of queries and the box of keys that they see, one box at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.arguments import Axis, Inputs, Outcome, Spec, differentiated
from .corners import corners

# Queries along each axis of a box, by the number of axes.
SIDES = {1: 128, 2: 12, 3: 5}


class Group(NamedTuple):
    """The queries and the keys of one dilation group or sequence along an axis, as indices into their tensors."""

    queries: range
    keys: range
    first: int = 0  # The first query's position among those keys.


class Stretch(NamedTuple):
    """A box along one axis: some queries of one dilation group or sequence, and the keys that any of them sees."""

    queries: slice
    keys: slice
    hidden: Tensor  # Queries by keys: True where the query does not see the key.
    first_slot: int  # The place in the bias table of the first query's pair with the first key.


class Box:
    """The scores and the weights between a box of queries and the keys that they see.

    Queries are `[B, Hkv, group, queries, D]` and keys `[B, Hkv, 1, keys, D]`. The additional keys come after the
    `grid_keys` others. `queries` and `keys` index the box in a tensor `[B, *grid, ...]`.
    """

    def __init__(self, inputs: Inputs, scale: float, stretches: tuple[Stretch, ...]) -> None:
        self.queries = (slice(None), *(stretch.queries for stretch in stretches))
        self.keys = (slice(None), *(stretch.keys for stretch in stretches))
        self.kv_heads = inputs.k.shape[-2]
        self.dtype = working_dtype(inputs.q)
        self.q = self.read(inputs.q[self.queries])
        self.k = self.read(inputs.k[self.keys])
        self.v = self.read(inputs.v[self.keys])
        self.grid_keys = self.k.shape[3]
        if inputs.padding is not None:  # A weight of 0 would not hide a NaN in the padding.
            padded = inputs.padding[self.keys].flatten(1)[:, None, None, :, None]
            self.k = self.k.masked_fill(padded, 0)
            self.v = self.v.masked_fill(padded, 0)
        if inputs.extra_k is not None and inputs.extra_v is not None:
            extra_k = self.read(inputs.extra_k)
            extra_v = self.read(inputs.extra_v)
            if inputs.extra_padding is not None:
                extra_padded = inputs.extra_padding[:, None, None, :, None]
                extra_k = extra_k.masked_fill(extra_padded, 0)
                extra_v = extra_v.masked_fill(extra_padded, 0)
            self.k = torch.cat([self.k, extra_k], 3)
            self.v = torch.cat([self.v, extra_v], 3)
        hidden = stretches[0].hidden
        for stretch in stretches[1:]:
            hidden = (hidden[:, None, :, None] | stretch.hidden[:, None, :]).flatten(2).flatten(0, 1)
        self.scores = self.q @ self.k.mT * scale
        grid_scores = self.scores[..., : self.grid_keys]
        if inputs.rpb is not None:
            self.slots = _slots(stretches, inputs.rpb.shape[1:])
            grid_scores += inputs.rpb.flatten(1)[:, self.slots].unflatten(0, (self.kv_heads, -1))
        grid_scores.masked_fill_(hidden if inputs.padding is None else hidden | padded.mT, -math.inf)
        if inputs.extra_padding is not None:
            self.scores[..., self.grid_keys :].masked_fill_(extra_padded.mT, -math.inf)
        sees_nothing = self.scores.amax(-1, keepdim=True) == -math.inf
        self.weights = self.scores.softmax(-1).masked_fill_(sees_nothing, 0)

    def read(self, x: Tensor) -> Tensor:
        """Return `[B, *grid, H, D]` as `[B, Hkv, group, tokens, D]`, in the working dtype."""
        return x.flatten(1, -3).unflatten(2, (self.kv_heads, -1)).movedim(1, 3).to(self.dtype)


def _slots(stretches: tuple[Stretch, ...], table: torch.Size) -> Tensor:
    """Return each pair's index into one head's flattened bias table, queries by keys. A hidden pair's is arbitrary."""
    slots = torch.zeros(1, 1, dtype=torch.int64, device="cpu")
    for stretch, size in zip(stretches, table):
        query, key = (torch.arange(count, device="cpu") for count in stretch.hidden.shape)
        along = (stretch.first_slot + key - query[:, None]).clamp(0, size - 1)
        slots = (slots[:, None, :, None] * size + along[:, None, :]).flatten(2).flatten(0, 1)
    return slots


def _laps(spec: Spec, grid: torch.Size) -> Iterator[tuple[int, Tensor]]:
    """Yield each circular axis's dim, and its tokens in order, with those that windows wrap to at both ends."""
    for dim, (axis, length) in enumerate(zip(spec.axes, grid), 1):
        if axis.circular:
            tokens = torch.arange(length + (axis.window - axis.stride) * axis.dilation, device="cpu")
            yield dim, (tokens - axis.lag * axis.dilation) % length


def unroll(spec: Spec, inputs: Inputs) -> Inputs:
    """Return the inputs with keys repeated at both ends of each circular axis, so that no window has to wrap."""
    for dim, tokens in _laps(spec, inputs.k.shape[1:-2]):
        padding = None if inputs.padding is None else inputs.padding.index_select(dim, tokens)
        k = inputs.k.index_select(dim, tokens)
        v = inputs.v.index_select(dim, tokens)
        inputs = inputs._replace(k=k, v=v, padding=padding)
    return inputs


def _roll_up(spec: Spec, grid: torch.Size, grad: Tensor) -> Tensor:
    """Return the gradient of the keys or values, given that of their unrolled copy."""
    for dim, tokens in _laps(spec, grid):
        grad = grad.new_zeros(*grad.shape[:dim], grid[dim - 1], *grad.shape[dim + 1 :]).index_add_(dim, tokens, grad)
    return grad


def add(target: Tensor, x: Tensor) -> None:
    """Add `x`, which has the layout that `Box.read` returns, to a `target` in the inputs' layout."""
    target += x.movedim(3, 1).reshape(target.shape)


def working_dtype(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


def boxes(inputs: Inputs, spec: Spec) -> Iterator[Box]:
    """Yield boxes that hold each query with keys once. The inputs must be unrolled."""
    if not inputs.q.numel():
        return
    q_grid = inputs.q.shape[1:-2]
    k_grid = inputs.k.shape[1:-2]
    side = SIDES[len(spec.axes)]
    if inputs.cu_seqlens_q is not None and inputs.cu_seqlens_k is not None:
        q_sequences = _sequences("cumulative_seqlen_Q", inputs.cu_seqlens_q, q_grid[0])
        k_sequences = _sequences("cumulative_seqlen_KV", inputs.cu_seqlens_k, k_grid[0])
        groups = [list(map(Group, q_sequences, k_sequences))]
    else:
        groups = list(map(_dilation_groups, spec.axes, q_grid, k_grid))
    outer, *inner = (_stretches(axis, along, side) for axis, along in zip(spec.axes, groups))
    rest = list(product(*inner))
    for stretch in outer:  # These come one at a time, since all masks of full attention would be quadratic.
        for others in rest:
            yield Box(inputs, spec.scale, (stretch, *others))


def _dilation_groups(axis: Axis, queries: int, keys: int) -> list[Group]:
    groups = []
    for query in range(min(axis.dilation, queries)):
        position, key = divmod(axis.offset + query, axis.dilation)
        groups.append(Group(range(query, queries, axis.dilation), range(key, keys, axis.dilation), position))
    return groups


def _sequences(name: str, offsets: Tensor, tokens: int) -> list[range]:
    """Return each packed sequence's tokens. They end where the offsets fall: a later rise could repeat a token."""
    steps = offsets.clamp(min=0).diff()
    if ((steps > 0) & ((steps < 0).cumsum(0) > 0)).any():
        raise ValueError(f"{name} must not rise after it has fallen")
    bounds = offsets.clamp(0, tokens).tolist()
    return [range(start, stop) for start, stop in zip(bounds, bounds[1:])]


def _stretches(axis: Axis, groups: list[Group], side: int) -> Iterator[Stretch]:
    """Cut each of the `groups` into stretches of up to `side` queries."""
    unrolled = axis.lag if axis.circular else 0
    for queries, keys, position in groups:
        for done in range(0, len(queries) if keys else 0, side):
            own = queries[done : done + side]
            first = position + done
            seen = [axis.keys(first + place, len(keys)) for place in range(len(own))]
            start, stop = torch.tensor([(each.start, each.stop) for each in seen], device="cpu").T[:, :, None]
            joint = keys[seen[0].start + unrolled : seen[-1].stop + unrolled]
            place = torch.arange(seen[0].start, seen[-1].stop, device="cpu")
            own_slice, joint_slice = (slice(each.start, each.stop, each.step) for each in (own, joint))
            first_slot = seen[0].start - first + axis.window - 1
            yield Stretch(
                queries=own_slice, keys=joint_slice, hidden=(place < start) | (place >= stop), first_slot=first_slot
            )


def forward(spec: Spec, inputs: Inputs) -> tuple[Tensor, Tensor]:
    q = inputs.q
    out = q.new_zeros(*q.shape[:-1], inputs.v.shape[-1])
    lse = q.new_full(q.shape[:-1], -math.inf, dtype=working_dtype(q))
    if inputs.grid_sizes is not None:
        for corner in corners(spec, inputs, inputs.grid_sizes):
            out[corner.queries], lse[corner.queries] = forward(corner.spec, corner.inputs)
        return out, lse
    for box in boxes(unroll(spec, inputs), spec):
        add(out[box.queries], box.weights @ box.v)
        add(lse[box.queries].zero_(), box.scores.logsumexp(-1, keepdim=True))
    return out, lse


def backward(spec: Spec, inputs: Inputs, outcome: Outcome) -> list[Tensor]:
    if inputs.grid_sizes is None:
        grads = _gradients(spec, inputs, outcome)
    else:
        grads = _zero_gradients(spec, inputs)
        for corner in corners(spec, inputs, inputs.grid_sizes):
            own = Outcome._make(None if x is None else x[corner.queries] for x in outcome)
            for name, grad in _gradients(corner.spec, corner.inputs, own).items():
                grads[name][corner.index_of(name)] += grad
    return [grads[name].to(x.dtype) for name, x in differentiated(spec, inputs).items()]


def _zero_gradients(spec: Spec, inputs: Inputs) -> dict[str, Tensor]:
    dtype = working_dtype(inputs.q)
    return {name: x.new_zeros(x.shape, dtype=dtype) for name, x in differentiated(spec, inputs).items()}


def _gradients(spec: Spec, inputs: Inputs, outcome: Outcome) -> dict[str, Tensor]:
    """Return the gradients of a call without `grid_sizes`, in the working dtype."""
    grid = inputs.k.shape[1:-2]
    inputs = unroll(spec, inputs)
    grads = _zero_gradients(spec, inputs)
    for box in boxes(inputs, spec):
        weights = box.weights
        grad_out = box.read(outcome.grad_out[box.queries])
        grad_weights = grad_out @ box.v.mT
        delta = (grad_out * box.read(outcome.out[box.queries])).sum(-1, keepdim=True)
        if outcome.grad_lse is not None:
            delta -= box.read(outcome.grad_lse[box.queries][..., None])
        grad_scores = weights * (grad_weights - delta)
        if spec.rpb_gradient:
            by_head = grad_scores[..., : box.grid_keys].sum(0).flatten(0, 1)
            grads["rpb"].flatten(1).index_add_(1, box.slots.flatten(), by_head.flatten(1))
        grad_scores *= spec.scale
        add(grads["q"][box.queries], grad_scores @ box.k)
        for name, by_query_head in (("k", grad_scores.mT @ box.q), ("v", weights.mT @ grad_out)):
            total = by_query_head.sum(2, keepdim=True)
            add(grads[name][box.keys], total[:, :, :, : box.grid_keys])
            if inputs.extra_k is not None:
                add(grads[f"extra_{name}"], total[:, :, :, box.grid_keys :])
    for name in ("k", "v"):
        grads[name] = _roll_up(spec, grid, grads[name])
    return grads


def prepare_backward(spec: Spec, inputs: Inputs) -> Callable[..., list[Tensor]]:
    return partial(without_autocast, backward, spec)


def without_autocast(function: Callable[..., Any], *arguments: object) -> Any:
    with torch.autocast("cpu", enabled=False):
        return function(*arguments)
