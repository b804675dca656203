"""What every operator does above its backend: fakes, version counters, autograd and lazily negated views."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch._C import DispatchKeySet, _after_ADInplaceOrView_keyset, _AutoDispatchBelowADInplaceOrView

from . import _autograd
from ._common.torch_state import in_forward_mode
from ._ops import add_op_namespace_prefix, ops

NAMESPACE = add_op_namespace_prefix("").rstrip(":")

_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def define(
    name: str,
    signature: str,
    run: Callable[..., Any],
    results: Callable[..., Any],
    title: str | None = None,
    record: Callable[..., None] = _autograd.record,
) -> Any:
    """An operator that is written in Python, and is opaque to tracers. `register` describes the other arguments."""

    def backend(*arguments: Any) -> Any:
        for argument, x in zip(operator._schema.arguments, arguments):
            if isinstance(x, Tensor) and x.numel() and not x.untyped_storage().nbytes():
                raise ValueError(f"{argument.name} has no storage")
        return run(*arguments)

    _library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
    _library.impl(name, backend, "CompositeExplicitAutograd")
    operator = register(name, results, title or name, record)
    return operator


def register(name: str, results: Callable[..., Any], title: str, record: Callable[..., None] = _autograd.record) -> Any:
    """Completes an operator that has its backends.

    `results` describes its results without running it, `title` names it in errors, and `record` gives the results of
    a call their history.
    """
    operator = _Operator(getattr(ops, name).default, results, title, record)
    torch.library.register_fake(add_op_namespace_prefix(name), operator.fake, lib=_library)
    _library.impl(name, operator.differentiable, "Autograd", with_keyset=True)
    if operator.written:
        _library.impl(name, operator.versioned, "ADInplaceOrView", with_keyset=True)  # for `inference_mode`
        _library.impl(name, operator.resolved, "Negative")
        _library.impl(name, operator.resolved, "Conjugate")
    return operator.overload


def plain_overload(name: str) -> Any:
    """The same backends with no Python above them, which saves microseconds. It is only for direct.cpp."""
    _library.impl(f"{name}.plain", torch.library.fallthrough_kernel, "Autograd")
    return getattr(ops, name).plain


class _Operator:
    """Its methods are the operator's kernels for the dispatcher's keys."""

    def __init__(self, overload: Any, results: Callable[..., Any], title: str, record: Callable[..., None]) -> None:
        arguments = overload._schema.arguments
        self.overload = overload
        self.results = results
        self.title = title
        self.record = record
        self.names = [argument.name for argument in arguments]
        self.written = [place for place, argument in enumerate(arguments) if argument.alias_info is not None]

    def fake(self, *arguments: Any) -> Any:
        """One meta tensor sends a whole call here, which must not pass for having run it."""
        for name, x in zip(self.names, arguments):
            if isinstance(x, Tensor) and x.device != arguments[0].device:
                raise ValueError(f"{name} is on {x.device}, but {self.names[0]} is on {arguments[0].device}")
        return self.results(*arguments)

    def differentiable(self, keys: DispatchKeySet, *arguments: Any) -> Any:
        if in_forward_mode():
            _autograd.refuse_tangents(self.title, arguments)
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return self.versioned(keys, *arguments)
        inputs = {name: x for name, x in zip(self.names, arguments) if isinstance(x, Tensor)}
        buffers = {self.names[place]: inputs.pop(self.names[place]) for place in self.written}
        _autograd.check_recordable(self.title, buffers)
        with torch.no_grad():
            results = self.versioned(keys, *arguments)
        self.record(self.title, inputs, buffers, [results] if isinstance(results, Tensor) else results or [])
        return results

    def versioned(self, keys: DispatchKeySet, *arguments: Any) -> Any:
        with _AutoDispatchBelowADInplaceOrView():
            results = self.overload.redispatch(keys & _after_ADInplaceOrView_keyset, *arguments)
        if self.written:
            torch._C._increment_version([arguments[place] for place in self.written])
        return results

    def resolved(self, *arguments: Any) -> Any:
        """torch's own kernel for such views expects an operator to write to one tensor, and to return it."""
        for place in self.written:
            if arguments[place].is_neg() or arguments[place].is_conj():
                raise ValueError(f"{self.names[place]} must not be a negated or conjugated view")
        return self.overload(*[x.resolve_neg().resolve_conj() if isinstance(x, Tensor) else x for x in arguments])
