"""Prepared calls, by signature: everything about the arguments but the tensors' addresses and contents."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch import Tensor

from . import _cpu
from ._problem import Inputs, Outcome, Spec

MAX_SIGNATURES = 4096

known: dict[object, Any] = {}


def forward(spec: Spec, inputs: Inputs) -> tuple[Tensor, Tensor]:
    signature = "forward", spec, *placement(inputs)
    run = known.get(signature) or remember(signature, backend(inputs.q).prepare_forward(spec, inputs, True))
    return run(inputs)


def backward(spec: Spec, inputs: Inputs, outcome: Outcome) -> list[Tensor]:
    """The gradients of q, k and v, and of the additional keys and values if there are any."""
    if outcome.grad_out.stride(-1) != 1:  # as from `out.sum()`; reading it in place would be slower than a copy
        outcome = outcome._replace(grad_out=outcome.grad_out.contiguous())
    signature = "backward", spec, *placement(inputs + outcome)
    run = known.get(signature) or remember(signature, backend(inputs.q).prepare_backward(spec, inputs))
    return run(inputs, outcome)


def placement(tensors: tuple[Tensor | None, ...]) -> list[object]:
    return [x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15) for x in tensors]


def remember(signature: object, call: Any) -> Any:
    if len(known) >= MAX_SIGNATURES:
        known.clear()
    known[signature] = call
    return call


def backend(tensor: Tensor) -> ModuleType:
    if not tensor.is_cuda:
        return _cpu
    from . import _launch  # imports Triton, which CPU-only installations lack

    return _launch
