"""The way from a public function to its C++ code: straight there, or through one of its operators."""

from __future__ import annotations

from numbers import Real
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor

from . import _layouts
from ._direct import past_default_device, shortcut
from ._layouts import LAYOUT_FLAGS, NEW_OUTPUT, NEW_SCALE, POWER_OF_TWO, ROUND_INTERMEDIATE
from ._library import plain_overload, register

# The stable ABI has no exception types, so the C++ code starts a message with the name of one: see call.h.
MARKED_ERRORS = {"ValueError": ValueError, "OutOfMemoryError": torch.OutOfMemoryError}


def make_producer(name: str) -> dict[bool, Callable[..., Any]]:
    """Two functions with the arguments of `by_operator`, by whether Dynamo is tracing, since it cannot follow C code.

    The caller picks one, as another Python function in between would add 2% to a small call.
    """
    has_sum = name.startswith("residual")
    counted = name.endswith("_counted")
    parts = 2 if "merged" in name else 1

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

    title = name.removesuffix("_counted") + "_fp8_block128_bf16"
    fresh = register(name, fake_results, title)
    into = register(f"{name}_into", lambda *arguments: None, title)
    sum_into: Any = has_sum and register(f"{name}_sum_into", lambda *given: fake_results(*given[:-1])[1:], title)

    def by_operator(
        arguments: tuple[Any, ...],
        output: Any,
        scale: Any,
        scale_layout: str,
        power_of_two: bool,
        round_intermediate: bool,
        residual_out: Any = None,
    ) -> Any:
        flags = LAYOUT_FLAGS.get(scale_layout) if isinstance(scale_layout, str) else None
        if flags is None:
            raise ValueError(f"scale_layout must be one of {list(LAYOUT_FLAGS)}, got {scale_layout!r}")
        if power_of_two is not False or round_intermediate is not False:
            flags |= POWER_OF_TWO * _boolean("power_of_two", power_of_two)
            flags |= ROUND_INTERMEDIATE * _boolean("round_intermediate", round_intermediate)
        if past_default_device((*arguments, output, scale, residual_out)):
            request = arguments, output, scale, scale_layout, power_of_two, round_intermediate, residual_out
            with torch._C.DisableTorchFunction():
                return directly(*request[: None if has_sum else -1])
        try:
            if arguments[0] is None:  # torch would pass it on as an undefined tensor
                raise AttributeError
            if output is not None or scale is not None:
                if counted:
                    _refuse_to_cut_gradients(arguments, output, scale)
                    flags |= NEW_OUTPUT * (output is None) | NEW_SCALE * (scale is None)
                output, scale, *total = complete(arguments[0], flags, output, scale, residual_out, padded=True)
                into(*arguments, flags, output, scale, *total)
                return (*total, output, scale)
            if residual_out is None:
                return fresh(*arguments, flags)
            return (residual_out, *sum_into(*arguments, flags, residual_out))
        except (RuntimeError, AttributeError) as error:
            _explain(into, (*arguments, flags, output, scale, residual_out), error)

    directly = shortcut(name, by_operator, plain_overload(name), has_sum and plain_overload(f"{name}_sum_into"))
    return {False: directly, True: by_operator}


def _boolean(name: str, value: object) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)


def _refuse_to_cut_gradients(inputs: tuple[Any, ...], output: Any, scale: Any) -> None:
    """Autograd takes a buffer to be overwritten as a whole, and would give the rows that do not count no gradient.

    If an input requires a gradient too, the backward pass raises anyway.
    """
    if not torch.is_grad_enabled() or any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        return
    for name, buffer in ("output", output), ("scale", scale):
        if isinstance(buffer, Tensor) and buffer.requires_grad:
            raise ValueError(f"{name} requires a gradient, which a call with counts cannot keep: detach it")


def _explain(op: Any, values: tuple[Any, ...], error: Exception) -> NoReturn:
    """Raises `error`, or a clearer one. Only a failed call pays for these checks."""
    for argument, value in zip(op._schema.arguments, values):
        wanted, noun = (Tensor, "a tensor") if "Tensor" in str(argument.type) else (Real, "a number")
        optional = argument.alias_info is not None or "Optional" in str(argument.type)
        if not isinstance(value, wanted) and not (optional and value is None):
            raise TypeError(f"{argument.name} must be {noun}, got {type(value).__name__}") from None
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
            raise ValueError(f"{argument.name} must be a dense tensor") from None
    marker, _, message = str(error).partition(": ")
    if marker in MARKED_ERRORS:
        raise MARKED_ERRORS[marker](message) from None
    raise error
