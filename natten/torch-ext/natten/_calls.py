"""Prepared calls, by signature: everything about the arguments but the tensors' addresses and contents."""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import _cpu
from ._problem import Inputs, Outcome, Results, Spec

MAX_SIGNATURES = 4096

known: dict[object, Any] = {}

jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # torch is dropping `torch.jit.trace`.

# A view of freed storage lies at its offset from a null pointer. No storage has a terabyte, so none lies past this.
SURELY_MEMORY = 2**40


def forward(spec: Spec, inputs: Inputs, train: bool) -> Results:
    signature = "forward", spec, train, *placement(inputs)
    run = known.get(signature) or remember(signature, backend(inputs.q).prepare_forward(spec, inputs, True, train))
    return run(inputs)


def backward(spec: Spec, inputs: Inputs, outcome: Outcome) -> list[Tensor]:
    """The gradients of the fields that `differentiated` names."""
    if outcome.grad_out.stride(-1) != 1:  # as from `out.sum()`; reading it in place would be slower than a copy
        outcome = outcome._replace(grad_out=outcome.grad_out.contiguous())
    signature = "backward", spec, *placement(inputs + outcome)
    run = known.get(signature) or remember(signature, backend(inputs.q).prepare_backward(spec, inputs))
    return run(inputs, outcome)


def recorded() -> bool:
    """Whether something is watching torch's operators, and would miss a kernel that is launched outside one."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or jit_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def plain(x: Any) -> bool:
    """Whether it is a dense tensor whose own memory holds its values, unlike a meta tensor or some subclasses."""
    return (
        isinstance(x, Tensor)
        and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
        and x.layout is torch.strided
        and torch._C._has_storage(x)
        and not (x.is_meta or x.is_nested or x.is_neg() or x._is_zerotensor())
    )


def refuse_freed(names: Iterable[str], tensors: Iterable[Tensor | None]) -> None:
    """A tensor keeps its shape when its storage is freed, as FSDP does to parameters."""
    for name, x in zip(names, tensors):
        if x is not None and not x.untyped_storage().nbytes() and x.numel():
            raise ValueError(f"{name} has no values, since its storage was freed")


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
