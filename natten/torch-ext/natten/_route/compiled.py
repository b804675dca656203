"""How `torch.compile` gets past the functions in `transforms`, whose rules Dynamo cannot follow."""

from __future__ import annotations

from typing import Any

import torch

from .._call.arguments import Inputs, Results, Spec, flatten_axes, unflatten_axes
from . import operators, transforms  # noqa: F401  The operators must be registered before a trace reaches them.


def attend(spec: Spec, inputs: Inputs) -> Results:
    """Leave the call to the next stage of the compiler, which applies the transforms and records the operators."""
    return _attend(flatten_axes(spec.axes), spec.scale, spec.eight_bit, *inputs)


@torch.compiler.allow_in_graph
def _attend(axes: list[int], scale: float, eight_bit: bool, *tensors: Any) -> Results:
    return transforms.attend(Spec(unflatten_axes(axes), scale, eight_bit=eight_bit), Inputs._make(tensors))
