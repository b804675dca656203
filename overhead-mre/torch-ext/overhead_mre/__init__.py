"""Operators that compute nothing, for timing what a call costs on the host.

The functions check their arguments, which takes time too. To leave that out, time the operators in `ops`.
"""

from __future__ import annotations

from torch import Tensor

from . import _library  # noqa: F401  prepares the operators for torch.compile
from ._ops import ops
from ._parts import Part

__all__ = ["Part", "empty_call", "guard_loop", "ops"]


def guard_loop(tensor: Tensor, inner_loops: int) -> None:
    """Enters and leaves a device guard for the tensor's device `inner_loops` times, and launches nothing."""
    _check(tensor, "inner_loops", inner_loops)
    ops.guard_loop.default(tensor, inner_loops)


def empty_call(tensor: Tensor, parts: int) -> Tensor | None:
    """Does only the chosen parts of a call. With `ALLOCATE`, it returns an uninitialised tensor like its input.

    `STREAM` needs a CUDA tensor. `LAUNCH` starts an empty kernel, and needs `GUARD` and `STREAM`.
    """
    _check(tensor, "parts", parts)
    try:
        return ops.empty_call.default(tensor, int(parts))
    except RuntimeError as error:  # The stable ABI has no way to raise a ValueError.
        if str(error).startswith(("tensor ", "parts ")):
            raise ValueError(str(error)) from None
        raise


def _check(tensor: Tensor, name: str, number: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a tensor, got {type(tensor).__name__}")
    if not isinstance(number, int) or isinstance(number, bool):
        raise TypeError(f"{name} must be an int, got {type(number).__name__}")
    if not 0 <= number < 2**63:
        raise ValueError(f"{name} must not be negative, and must fit in 64 bits, got {number}")
