"""The way from a public function to its C++ code, and what torch needs to trace that."""

from __future__ import annotations

from importlib import import_module
from numbers import Real
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack, _len_torch_function_stack
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack

from . import _layouts
from ._layouts import LAYOUT_FLAGS, POWER_OF_TWO, ROUND_INTERMEDIATE
from ._ops import add_op_namespace_prefix, ops

_namespace = add_op_namespace_prefix("").rstrip(":")
_library = torch.library.Library(_namespace, "IMPL")
_direct = import_module(f".{_namespace}", __package__)  # direct.cpp
_direct.enable(getattr(Tensor, "__dlpack_c_exchange_api__", None), Tensor, torch.nn.Parameter)
_try_into = _direct.try_into


def make_producer(name: str) -> Callable[..., Any]:
    """A function that takes a producer's leading arguments as a tuple, then its options, and picks the operator."""
    index, has_sum, parts = _direct.index_of(name), name.startswith("residual"), 2 if name.endswith("merged") else 1

    def complete(first: Tensor, flags: int, output: Any, scale: Any, residual_out: Any, padded: bool) -> Any:
        """The buffers in `into`'s order, with new ones for those that are None."""
        width = first.shape[-1] // parts if first.dim() else 0
        output = _layouts.new_codes(first, width) if output is None else output
        scale = _layouts.new_scales(first, width, flags, padded) if scale is None else scale
        if not has_sum:
            return output, scale
        return output, scale, first.new_empty(first.shape) if residual_out is None else residual_out

    def fake_results(first: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        output, scale, *total = complete(first, rest[-1], None, None, None, padded=False)
        return (*total, output, scale)

    fresh, into = _operator(name, fake_results), _operator(f"{name}_into", lambda *arguments: None)
    sum_into: Any = has_sum and _operator(f"{name}_sum_into", lambda *arguments: fake_results(*arguments[:-1])[1:])

    def by_operator(arguments: tuple[Any, ...], flags: int, output: Any, scale: Any, residual_out: Any) -> Any:
        try:
            if arguments[0] is None:  # torch would pass it on as an undefined tensor
                raise AttributeError
            if output is not None or scale is not None:
                output, scale, *total = complete(arguments[0], flags, output, scale, residual_out, padded=True)
                into(*arguments, flags, output, scale, *total)
                return (*total, output, scale)
            if residual_out is None:
                return fresh(*arguments, flags)
            return (residual_out, *sum_into(*arguments, flags, residual_out))
        except (RuntimeError, AttributeError) as error:
            _explain(into, (*arguments, flags, output, scale, residual_out), error)

    def produce(
        arguments: tuple[Any, ...],
        output: Tensor | None,
        scale: Tensor | None,
        scale_layout: str,
        power_of_two: bool,
        round_intermediate: bool,
        residual_out: Tensor | None = None,
    ) -> Any:
        flags = LAYOUT_FLAGS.get(scale_layout) if isinstance(scale_layout, str) else None
        if flags is None:
            raise ValueError(f"scale_layout must be one of {list(LAYOUT_FLAGS)}, got {scale_layout!r}")
        if power_of_two is not False or round_intermediate is not False:
            flags |= POWER_OF_TWO * _boolean("power_of_two", power_of_two)
            flags |= ROUND_INTERMEDIATE * _boolean("round_intermediate", round_intermediate)
        if has_sum and getattr(residual_out, "requires_grad", False) and torch.is_grad_enabled():
            raise ValueError("residual_out requires a gradient, which this op does not have: use torch.no_grad()")
        if is_dynamo_compiling():
            return by_operator(arguments, flags, output, scale, residual_out)

        # Tracers and modes must see an operator.
        complete_already = output is not None and scale is not None and has_sum == (residual_out is not None)
        if (
            complete_already
            and not (_len_torch_dispatch_stack() or _is_tracing() or (_len_torch_function_stack() and _function_mode()))
            and _try_into(index, arguments, flags, output, scale, residual_out)
        ):
            results = (residual_out, output, scale) if has_sum else (output, scale)
        else:
            results = by_operator(arguments, flags, output, scale, residual_out)
        if residual_out is not None:
            increment_version(residual_out)  # autograd may have saved what it held
        return results

    return produce


def _operator(name: str, results: Callable[..., Any]) -> Any:
    """Registers what the C++ side leaves out. `results` describes the operator's results without running it."""
    operator = getattr(ops, name).default

    def fake(*arguments: Any) -> Any:
        _check_devices(operator, arguments)
        return results(*arguments)

    torch.library.register_fake(add_op_namespace_prefix(name), fake, lib=_library)
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # results never require a gradient
    return operator


def _function_mode() -> bool:
    """A default device is such a mode too, but has no interest in this call."""
    return any(type(mode).__name__ != "DeviceContext" for mode in _get_current_function_mode_stack())


def _boolean(name: str, value: object) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)


def _check_devices(op: Any, values: tuple[Any, ...]) -> None:
    """One meta tensor sends a whole call to the fake, which must not pass for having run it."""
    first = op._schema.arguments[0].name
    for argument, value in zip(op._schema.arguments, values):
        if isinstance(value, Tensor) and value.device != values[0].device:
            raise ValueError(f"{argument.name} is on {value.device}, but {first} is on {values[0].device}")


def _explain(op: Any, values: tuple[Any, ...], error: Exception) -> NoReturn:
    """Raises `error`, or a clearer one. Only a failed call pays for these checks."""
    for argument, value in zip(op._schema.arguments, values):
        wanted, noun = (Tensor, "a tensor") if "Tensor" in str(argument.type) else (Real, "a number")
        optional = argument.alias_info is not None or "Optional" in str(argument.type)
        if not isinstance(value, wanted) and not (optional and value is None):
            raise TypeError(f"{argument.name} must be {noun}, got {type(value).__name__}") from None
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
            raise ValueError(f"{argument.name} must be a dense tensor") from None
    # The stable ABI has no exception types, so checks.cpp's and run.cpp's errors are known by their first words.
    if str(error).partition(" ")[0] in {argument.name for argument in op._schema.arguments}:
        raise ValueError(str(error)) from None
    if str(error).startswith("CUDA out of memory") and not isinstance(error, torch.OutOfMemoryError):
        raise torch.OutOfMemoryError(str(error)) from None
    raise error
