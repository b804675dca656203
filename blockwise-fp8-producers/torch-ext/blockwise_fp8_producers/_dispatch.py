"""The way from a public function to its C++ operator, and what torch needs to trace that."""

from __future__ import annotations

from numbers import Real
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _layouts
from ._layouts import LAYOUT_FLAGS, POWER_OF_TWO, ROUND_INTERMEDIATE
from ._ops import add_op_namespace_prefix, ops

_library = torch.library.Library(add_op_namespace_prefix("").rstrip(":"), "IMPL")


def make_producer(name: str) -> Callable[..., Any]:
    """Registers what the C++ side leaves out for `name` and `name_into`, and returns a function that calls them."""
    fresh, into = getattr(ops, name).default, getattr(ops, f"{name}_into").default
    # `_op` is what calling an operator calls. It saves a Python frame, but Dynamo cannot trace it.
    eager_fresh, eager_into = getattr(fresh, "_op", fresh), getattr(into, "_op", into)
    has_residual, parts = name.startswith("residual"), 2 if name.endswith("merged") else 1

    def complete(first: Tensor, flags: int, output: Any = None, scale: Any = None, residual_out: Any = None) -> Any:
        """The buffers in `into`'s order, with new ones for those that are None."""
        width = first.shape[-1] // parts if first.dim() else 0
        output = _layouts.new_codes(first, width, flags) if output is None else output
        scale = _layouts.new_scales(first, width, flags) if scale is None else scale
        if not has_residual:
            return output, scale
        return output, scale, first.new_empty(first.shape) if residual_out is None else residual_out

    def fake_into(*arguments: Any) -> None:
        _check_devices(into, arguments)

    def fake_fresh(*arguments: Any) -> tuple[Tensor, ...]:
        _check_devices(fresh, arguments)
        output, scale, *residual_out = complete(arguments[0], arguments[-1])
        return (*residual_out, output, scale)

    for op_name, fake in ((name, fake_fresh), (f"{name}_into", fake_into)):
        torch.library.register_fake(add_op_namespace_prefix(op_name), fake, lib=_library)
        _library.impl(op_name, torch.library.fallthrough_kernel, "Autograd")  # results never require a gradient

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
        if arguments[0] is None:  # torch would pass it on as an undefined tensor
            _explain(into, arguments, TypeError())
        traced = is_dynamo_compiling()
        try:
            if output is None and scale is None and residual_out is None:
                return (fresh if traced else eager_fresh)(*arguments, flags)
            if output is not None and scale is not None and not has_residual:
                (into if traced else eager_into)(*arguments, flags, output, scale)
                return output, scale
            output, scale, *total = complete(arguments[0], flags, output, scale, residual_out)
            (into if traced else eager_into)(*arguments, flags, output, scale, *total)
            if residual_out is not None and not traced:
                torch.autograd.graph.increment_version(residual_out)  # autograd may have saved what it held
            return (*total, output, scale)
        except (RuntimeError, AttributeError) as error:
            _explain(into, (*arguments, flags, output, scale, residual_out), error)

    return produce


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
    """Raises `error`, or a clearer one if an argument has the wrong type. Only a failed call pays for these checks."""
    for argument, value in zip(op._schema.arguments, values):
        wanted, noun = (Tensor, "a tensor") if "Tensor" in str(argument.type) else (Real, "a number")
        optional = argument.alias_info is not None or "Optional" in str(argument.type)
        if not isinstance(value, wanted) and not (optional and value is None):
            raise TypeError(f"{argument.name} must be {noun}, got {type(value).__name__}") from None
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
            raise ValueError(f"{argument.name} must be a dense tensor") from None
    raise error
