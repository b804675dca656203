"""What torch is doing around a call, and whether a tensor's memory can be handed to a kernel.

torch has no public way to ask most of this. The private calls stand here, so a new release needs changes in one place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from . import PACKAGE

# A view of freed storage lies at its offset from a null pointer. No storage has a terabyte, so none lies past this.
SURELY_MEMORY = 2**40

count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_autocasting = torch._C._is_any_autocast_enabled
is_transforming = torch._C._are_functorch_transforms_active
is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # torch is dropping `torch.jit.trace`.
_TensorGuards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)


def in_forward_mode() -> bool:
    """Return whether a tensor may carry a tangent."""
    return forward_ad._current_level >= 0


def records_tangents() -> bool:
    """Return whether results are due tangents. In the forward pass of an `autograd.Function`, they are not."""
    return in_forward_mode() and torch._C._is_fwd_grad_enabled()


def is_traced() -> bool:
    """Return whether a graph is being recorded. Other dispatch modes, such as a counter of FLOPs, only watch."""
    return (
        is_jit_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def is_recorded() -> bool:
    """Return whether something watches torch's operators, and would miss a kernel that is launched outside one."""
    return torch.compiler.is_compiling() or count_dispatch_modes() > 0 or is_traced()


def needs_gradients(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def operator_trains(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether an operator must keep what a backward pass needs.

    `torch.jit.trace` runs a function again without gradients, and checks that it gets the same graph.
    """
    return needs_gradients(tensors) or (not torch.compiler.is_compiling() and is_jit_tracing())


def is_zero_tensor(x: Tensor) -> bool:
    """Return whether this is autograd's stand-in for zeros, which has no memory."""
    return x._is_zerotensor()


def has_memory(x: Any) -> bool:
    """Return whether `x` is a dense tensor with memory of its own, unlike meta tensors and some subclasses."""
    return (
        isinstance(x, Tensor)
        and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
        and x.layout is torch.strided
        and torch._C._has_storage(x)
        and not (x.is_meta or x.is_nested or is_zero_tensor(x))
    )


def is_plain(x: Any) -> bool:
    """Return whether the memory of `x` holds its values. That of a lazily negated view holds their opposites."""
    return has_memory(x) and not x.is_neg()


def needs_operator(tensors: Iterable[Any], usable: Callable[[Any], bool] = is_plain) -> bool:
    """Return whether a launch on these tensors' memory would be wrong or go unseen. An absent tensor is None."""
    return is_recorded() or not all(x is None or usable(x) for x in tensors)


def is_freed(x: Tensor | None) -> bool:
    """Return whether a tensor has lost its storage but kept its shape, as FSDP's parameters do."""
    return x is not None and not x.untyped_storage().nbytes() and x.numel() > 0


def make_guard(
    tensors: Sequence[Tensor],
    sizes: Sequence[Sequence[int | None]] | None = None,
    strides: Sequence[Sequence[int | None]] | None = None,
) -> Callable[..., bool] | None:
    """Return a function that tells, in one C call, whether other tensors are like these, or None if there can be none.

    It compares their metadata and the thread's dispatch state, but overlooks dispatch modes. In `sizes` and `strides`,
    None matches any value. It never matches a tensor that is passed twice.
    """
    if _TensorGuards is None or len(set(map(id, tensors))) < len(tensors):
        return None
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def autocast(x: Any) -> Any:
    """Cast an argument as autocast casts those of torch's own attention."""
    if isinstance(x, Tensor) and x.is_floating_point() and x.dtype is not torch.float64 and (x.is_cuda or x.is_cpu):
        device = x.device.type
        if torch.is_autocast_enabled(device):
            return x.to(torch.get_autocast_dtype(device))
    return x


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def example_size(size: Any) -> int:
    """Return a size, or the value that a symbolic one was traced with, and add no guard. It is 0 if there is none."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def register_flops(formulas: Mapping[str, Callable[..., int]]) -> None:
    """Give torch's counters of FLOPs a formula for each of these operators, which gets its arguments and `out_val`.

    A counter copies the formulas when it is made, which may be before the operators exist. So those that are counting
    now get them too, unless they have their own.
    """
    from torch.utils.flop_counter import flop_registry  # This imports Triton.

    counters = [getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()]
    for registry in (flop_registry, *(getattr(counter, "flop_registry", {}) for counter in counters)):
        for name, formula in formulas.items():
            registry.setdefault(attrgetter(name.replace("::", "."))(torch.ops), formula)


def refuse_freed(named: Iterable[tuple[str, Tensor | None]]) -> None:
    for name, x in named:
        if is_freed(x):
            raise ValueError(f"{name} has no values, since its storage was freed")


def refuse_tangents(named: Iterable[tuple[str, Any]], subject: str = PACKAGE) -> None:
    if not in_forward_mode():
        return
    for name, x in named:
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, but {subject} has no forward-mode derivatives")


def refuse_transforms(subject: str = PACKAGE) -> None:
    if is_transforming():
        raise NotImplementedError(
            f"{subject} does not support torch.func transforms: use torch.autograd, and a batch dim"
        )


def refuse_second_order(*_: Any) -> NoReturn:
    raise NotImplementedError(f"{PACKAGE} has no second-order derivatives")
