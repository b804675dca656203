"""A batch with `grid_sizes`, as one call for each sample."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from .._call.arguments import Axis, Inputs, Spec

Index = tuple[slice, ...]


class Corner(NamedTuple):
    """The call on one sample alone, and where its queries and keys are in the batch's tensors."""

    spec: Spec
    inputs: Inputs
    queries: Index
    keys: Index

    def index_of(self, name: str) -> Index:
        """Return the sample's part of the batch's tensor for this field of `Inputs`."""
        if name == "q":
            return self.queries
        if name in ("k", "v", "padding"):
            return self.keys
        return () if name == "rpb" else self.keys[:1]


def corners(spec: Spec, inputs: Inputs, grid_sizes: Tensor) -> Iterator[Corner]:
    """Yield the samples that have queries. Raise, before the first, if any size is not valid."""
    samples = grid_sizes.tolist()
    for sample, sizes in enumerate(samples):
        for index, (axis, size) in enumerate(zip(spec.axes, sizes)):
            _check_size(f"grid_sizes[{sample}, {index}]", size, axis, inputs.k.shape[1 + index])
    for sample, sizes in enumerate(samples):
        if any(size <= axis.offset for axis, size in zip(spec.axes, sizes)):
            continue
        row = slice(sample, sample + 1)
        # Without wrapping around, a window that does not fit takes each key of its dilation group once.
        axes = [axis._replace(circular=axis.circular and axis.reach <= size) for axis, size in zip(spec.axes, sizes)]
        corner = Corner(
            spec=spec._replace(axes=tuple(axes)),
            inputs=inputs._replace(grid_sizes=None),
            queries=(row, *(slice(size - axis.offset) for axis, size in zip(axes, sizes))),
            keys=(row, *map(slice, sizes)),
        )
        parts = {name: x[corner.index_of(name)] for name, x in corner.inputs._asdict().items() if x is not None}
        yield corner._replace(inputs=Inputs(**parts))


def _check_size(name: str, size: int, axis: Axis, length: int) -> None:
    if not 0 <= size <= length:
        raise ValueError(f"{name} must be from 0 to {length}, the length of that axis; got {size}")
    if size >= axis.reach and size % axis.period:
        raise ValueError(
            f"a circular axis with a stride must be a multiple of stride x dilation long, but {name} is {size}, "
            f"with stride {axis.stride} and dilation {axis.dilation}"
        )
