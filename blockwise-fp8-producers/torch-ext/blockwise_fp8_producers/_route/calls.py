"""Finding a product's prepared form by its signature. Only a new signature is checked and planned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor

from .. import _cpu
from .._common import prepared
from .._operands import Multiply


@dataclass(frozen=True, eq=False)
class Function:
    """A public function. Each field takes its tensors, of which only the last may be None, and then its options."""

    check: Callable[..., None]
    prepare: Callable[..., Multiply]  # What it returns takes the tensors alone.
    operator: Callable[..., Tensor]


def prepared_call(function: Function, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Multiply:
    """Return the call for checked tensors like these."""
    signature = function, options, *[x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in tensors]
    return prepared.known.get(signature) or prepared.remember(signature, function.prepare(*tensors, *options))


def backend(tensor: Tensor) -> ModuleType:
    if not tensor.is_cuda:
        return _cpu
    from .. import _gpu  # This imports Triton, which CPU-only installations lack.

    return _gpu
