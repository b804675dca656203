"""Which calls must go through an operator, because a launch on the tensors' own memory would be wrong or unseen."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # torch is dropping `torch.jit.trace`.

# A view of freed storage lies at its offset from a null pointer. No storage has a terabyte, so none lies past this.
SURELY_MEMORY = 2**40


def recorded() -> bool:
    """Whether something is watching torch's operators, and would miss a kernel that is launched outside one."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or traced()


def traced() -> bool:
    """Whether a graph is being recorded. Other dispatch modes, such as a counter of FLOPs, only watch."""
    return (
        jit_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def has_memory(x: Any) -> bool:
    """Whether it is a dense tensor with memory of its own, unlike meta tensors, zero tensors and some subclasses."""
    return (
        isinstance(x, Tensor)
        and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
        and x.layout is torch.strided
        and torch._C._has_storage(x)
        and not (x.is_meta or x.is_nested or x._is_zerotensor())
    )


def freed(x: Tensor | None) -> bool:
    """A tensor keeps its shape when its storage is freed, as FSDP does to parameters."""
    return x is not None and not x.untyped_storage().nbytes() and x.numel() > 0


def refuse_freed(named: Iterable[tuple[str, Tensor]]) -> None:
    for name, x in named:
        if freed(x):
            raise ValueError(f"{name} has no values, since its storage was freed")


def needs_operator(*tensors: Any) -> bool:
    """Tensors that a call lacks are None."""
    return recorded() or not all(x is None or has_memory(x) for x in tensors)


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("hydra does not support torch.func transforms: use torch.autograd, and a batch dim")
