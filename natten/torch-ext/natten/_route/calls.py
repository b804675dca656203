"""Finding a checked call's prepared form by its signature. Only a new signature is planned."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import ModuleType

from torch import Tensor

from .. import _cpu
from .._call.arguments import PUBLIC_NAMES, Inputs, Outcome, Results, Spec
from .._call.tangents import Tangents
from .._common import prepared
from .._common.torch_state import refuse_freed


def forward(spec: Spec, inputs: Inputs, train: bool) -> Results:
    """Run a call for an operator, below autograd."""
    refuse_freed(zip(PUBLIC_NAMES, inputs))
    signature = "forward", spec, train, *placement(inputs)
    run = prepared.known.get(signature)
    if run is None:
        run = prepared.remember(signature, backend(inputs.q).prepare_forward(spec, inputs, True, train))
    return run(inputs)


def shortcut(spec: Spec, inputs: Inputs, want_lse: bool) -> Callable[[int, int, int], Results] | None:
    """Return inference as a function of the addresses of q, k and v, if the backend has one.

    It has none if a process's first launches are captured in a graph, where the direct route cannot be probed.
    """
    chosen = backend(inputs.q)
    signature = "shortcut", spec, want_lse, *placement(inputs)
    if signature in prepared.known or chosen is _cpu:
        return prepared.known.get(signature)
    return prepared.remember(signature, chosen.prepare_shortcut(spec, inputs, want_lse))


def backward(spec: Spec, inputs: Inputs, outcome: Outcome) -> list[Tensor]:
    """Return the gradients of the fields that `differentiated` names."""
    # The gradient from `out.sum()` is one value with strides of 0. Reading such a tensor is slower than copying it.
    if outcome.grad_out.stride(-1) != 1:
        outcome = outcome._replace(grad_out=outcome.grad_out.contiguous())
    signature = "backward", spec, *placement((*inputs, *outcome))
    run = prepared.known.get(signature)
    if run is None:
        run = prepared.remember(signature, backend(inputs.q).prepare_backward(spec, inputs))
    return run(inputs, outcome)


def tangent(spec: Spec, inputs: Inputs, out: Tensor, tangents: Tangents) -> tuple[Tensor, Tensor]:
    """Return the tangents of the output and the lse."""
    refuse_freed((f"the tangent of {name}", x) for name, x in zip(PUBLIC_NAMES, tangents))
    signature = "tangent", spec, *placement((*inputs, out, *tangents))
    run = prepared.known.get(signature)
    if run is None:
        run = prepared.remember(signature, backend(inputs.q).prepare_tangent(spec, inputs))
    return run(inputs, out, tangents)


def placement(tensors: Iterable[Tensor | None]) -> list[object]:
    """Return all that a prepared call may assume about these tensors."""
    return [x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15) for x in tensors]


def backend(tensor: Tensor) -> ModuleType:
    if not tensor.is_cuda:
        return _cpu
    from .. import _gpu  # This imports Triton, which CPU-only installations lack.

    return _gpu
