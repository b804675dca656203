"""What torch must know: the operators' results, and that a call counts even if nothing uses its result."""

from __future__ import annotations

from torch import Tensor
from torch.fx.node import has_side_effect
from torch.library import Library, fallthrough_kernel, register_fake

from ._ops import add_op_namespace_prefix, ops
from ._parts import Part

has_side_effect(ops.guard_loop.default)
has_side_effect(ops.empty_call.default)

# As with `torch.empty_like`, no result depends on the input's values, so none requires a gradient.
_library = Library(add_op_namespace_prefix("").rstrip(":"), "IMPL")
_library.impl("guard_loop", fallthrough_kernel, "Autograd")
_library.impl("empty_call", fallthrough_kernel, "Autograd")


@register_fake(add_op_namespace_prefix("guard_loop"))
def _(tensor: Tensor, inner_loops: int) -> None:
    return None


@register_fake(add_op_namespace_prefix("empty_call"))
def _(tensor: Tensor, parts: int) -> Tensor | None:
    return tensor.new_empty(tensor.shape) if parts & Part.ALLOCATE else None
