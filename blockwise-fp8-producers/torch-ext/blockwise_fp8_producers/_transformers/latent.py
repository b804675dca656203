"""Serving the projection that expands a latent cache, without giving it a `forward` of its own.

hydra reads that projection's weight in place of calling it, but only while it runs transformers' own `forward`. That
hands the layer's `block_size` to the function `fp8_linear`. So the layer gets a block size of a type of ours, and the
function gets a wrapper that knows the type.
"""

from __future__ import annotations

import inspect
from functools import cache, wraps
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.integrations import finegrained_fp8

from .._common.torch_state import autocast
from .._linear import linear
from .._linear_checks import HALVES

PARAMETERS = ["input", "weight", "weight_scale_inv", "block_size", "bias"]


class ServedBlocks(NamedTuple):
    rows: int = 128
    columns: int = 128

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that unpickles a switched model needs the wrapper too."""
        return _served_blocks, ()


def is_latent_attention(module: nn.Module) -> bool:
    return hasattr(module, "expand_kv")


def can_serve_in_place() -> bool:
    """Return whether transformers' layer still calls the function that `serve_in_place` wraps."""
    if "fp8_linear" not in finegrained_fp8.FP8Linear.forward.__code__.co_names:
        return False
    return list(inspect.signature(finegrained_fp8.fp8_linear).parameters)[: len(PARAMETERS)] == PARAMETERS


def serve_in_place(projection: Any) -> None:
    projection.block_size = _served_blocks()


def stop_serving(module: Any) -> None:
    if isinstance(module.__dict__.get("block_size"), ServedBlocks):
        module.block_size = tuple(module.block_size)


def _served_blocks() -> ServedBlocks:
    _wrap_fp8_linear()
    return ServedBlocks()


@cache
def _wrap_fp8_linear() -> None:
    original = finegrained_fp8.fp8_linear

    @wraps(original)
    def fp8_linear(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) >= len(PARAMETERS) and isinstance(args[3], ServedBlocks):
            input, weight, weight_scale_inv, _, bias = args[: len(PARAMETERS)]
            input = autocast(input)
            if input.dtype in HALVES:
                return linear(input, weight, weight_scale_inv, bias)
        return original(*args, **kwargs)

    finegrained_fp8.fp8_linear = fp8_linear
