"""What autograd learns of a call. A sum has its gradient, and a backward pass that reaches any other result raises."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta, _set_creation_meta
from torch.autograd import forward_ad

from ._common.torch_state import count_dispatch_modes, is_transforming
from ._ops import add_op_namespace_prefix

# The arguments whose sum `residual_add_rms_norm` returns.
ADDENDS = ("residual", "input")


def refuse_tangents(name: str, arguments: Sequence[Any]) -> None:
    for x in arguments:
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(f"{name} has no forward-mode derivatives")


def check_recordable(name: str, buffers: Mapping[str, Tensor]) -> None:
    """Raises before anything is written if `record` could not follow the call."""
    if is_transforming():
        raise NotImplementedError(f"{name} has no derivatives under torch.func: detach its inputs")
    for key, buffer in buffers.items():
        base = buffer if buffer._base is None else buffer._base
        if base.is_leaf and base.requires_grad:
            raise ValueError(f"{key} requires a gradient and is a leaf, or a view of one: use torch.no_grad()")


def record(name: str, inputs: Mapping[str, Tensor], buffers: Mapping[str, Tensor], new: Sequence[Tensor]) -> None:
    """Gives their history to the buffers that a call wrote and the new tensors that it returned."""
    results = [(x, key == "residual_out", True) for key, x in buffers.items()]
    results += [(x, len(new) == 3 and place == 0, False) for place, x in enumerate(new)]
    refusal = f"the derivative of {name} is not implemented: detach its results to go without it"
    for result, is_sum, overwritten in results:
        if overwritten:
            _prepare_buffer(result, forget=not is_sum)
        sources = [inputs[key] for key in ADDENDS] if is_sum else inputs.values()
        tracked = [x for x in sources if x.requires_grad]
        if result.is_floating_point() and (tracked or result.requires_grad):
            _History.apply(result if overwritten else None, [result], None if is_sum else refusal, *tracked)


def refusing(result: Tensor, refusal: str, sources: Sequence[Tensor]) -> Tensor:
    """Returns a new tensor with a history, so that a backward pass from it to these sources raises this message."""
    return _History.apply(None, [result], refusal, *sources)


def _prepare_buffer(buffer: Tensor, forget: bool) -> None:
    if buffer._base is not None:
        # torch gives no new history to a view from `chunk` or from `no_grad`, which is how buffers are often cut.
        if _get_creation_meta(buffer) in (CreationMeta.MULTI_OUTPUT_NODE, CreationMeta.NO_GRAD_MODE):
            _set_creation_meta(buffer, CreationMeta.DEFAULT)
    elif forget and buffer.requires_grad and type(buffer) is Tensor and not count_dispatch_modes():
        buffer.detach_()  # A buffer that is used again and again would keep the graph of every call alive.


class _History(torch.autograd.Function):
    """Makes one finished result depend on its sources. A function that writes to a view may have only one result."""

    @staticmethod
    def forward(ctx: Any, buffer: Tensor | None, boxed: list[Tensor], refusal: str | None, *sources: Tensor) -> Tensor:
        """A new result comes in a list, since autograd would take a tensor for an input and return a view of it."""
        if buffer is not None:
            ctx.mark_dirty(buffer)
        ctx.refusal = refusal
        ctx.sources = [(x.shape, x.dtype) for x in sources]
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        overwritten = torch.zeros_like(grad) if ctx.needs_input_grad[0] else None
        if ctx.refusal is None:
            return overwritten, None, None, *[grad.reshape(shape) for shape, _ in ctx.sources]
        edges = ctx.next_functions[len(ctx.next_functions) - len(ctx.sources) :]
        refusals = [_refuse(grad, ctx.refusal, edge, *source) for edge, source in zip(edges, ctx.sources)]
        return overwritten, None, None, *refusals


def _refuse(
    grad: Tensor, message: str, edge: tuple[Any, int], shape: Sequence[int], dtype: torch.dtype
) -> Tensor | None:
    """Only a trace gets past the error. It needs one for each source, and Inductor cannot add up two in FP8."""
    node, output = edge
    backward_pass = torch._C._current_graph_task_id()
    if node.metadata.get((_no_gradient, output)) == backward_pass:
        return None
    refusal = _no_gradient(grad, message, shape, dtype)
    node.metadata[_no_gradient, output] = backward_pass
    return refusal


# `torch.compile` traces the backward pass along with the forward pass, so the error must wait until this runs.
@torch.library.custom_op(add_op_namespace_prefix("no_gradient"), mutates_args=())
def _no_gradient(grad: Tensor, message: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    raise NotImplementedError(message)


@_no_gradient.register_fake
def _(grad: Tensor, message: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)
