"""Keeping Triton from compiling a kernel again whenever an argument becomes 1 or a multiple of 16."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import triton


def specialised_on(*pointers: str, jit: Any = triton.jit) -> Callable[[Callable[..., None]], Any]:
    """`jit`, for a kernel that depends only on these pointers' alignment, and on its constant `V`."""

    def decorate(kernel: Callable[..., None]) -> Any:
        others = [name for name in signature(kernel).parameters if name not in (*pointers, "V")]
        return jit(kernel, do_not_specialize=others)

    return decorate
