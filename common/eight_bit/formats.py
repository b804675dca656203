"""How 8-bit attention rounds its operands.

Queries and keys become int8, which has finer steps than e4m3 once no channel stands out. So the keys lose their
*centre*, whose product with a query, its *shift*, is added to the scores in fp32. A Hadamard matrix then spreads each
channel of both over all others. Values and weights become e4m3.

A query has its own scale. The keys of a *tile* share one, and so do its values. Each row's weights are scaled anew in
every tile, and a tile's weighted values are added to the row's in fp32, so the error does not grow with the length.

A tile's keys, or its values, are *irregular* if sharing would harm some of them, or if one is hidden or not finite.
Each then has a scale of its own, and the tile takes longer. There, a key that is far smaller than the centre is not
centred, so no other key can spoil it that way.

The centre and the int8 products follow SageAttention (Zhang et al., 2024), the sums in two levels SageAttention2
(Zhang et al., 2024), and the rotation FlashAttention-3 (Shah et al., 2024).
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..gpu import Gpu
from ..torch_state import needs_gradients

FAMILY = "8-bit"
HEAD_DIMS = (64, 128)
# On a Triton that they were not tested with, the kernels' first results may be this far from those in 16 bits.
TOLERANCE = 0.06
# A tile has this many keys.
TILE = 128
# A consumer takes so many queries, and a work item has those of three.
ROWS = 64
CONSUMERS = 3
ITEM_ROWS = CONSUMERS * ROWS
MAX_INT8 = 127.0
MAX_E4M3 = 448.0
# A row's largest weight in a tile gets the code 2 ** WEIGHT_BITS.
WEIGHT_BITS = 8
# This floor lets zeros be divided by their scale.
MIN_SCALE = 1e-30
# The centre is the mean of so many evenly spaced keys, but for those far larger than the samples' lower quartile.
SAMPLES = 32
MAX_SAMPLE_OVER_QUARTILE = 4.0
# So many blocks write the Hadamard matrix, beside those that find the centres.
ROTATION_PARTS = 4
# A token's *size* is its largest magnitude. These bound the sizes in a regular tile, apart from those of 0.
MAX_CENTRE_OVER_KEY = 4.0
MAX_KEY_OVER_MEAN = 3.0
MAX_KEY_OVER_LEAST = 16.0
MAX_VALUE_OVER_LEAST = 256.0


def is_asked_for(precision: Any) -> bool:
    """Check the argument `precision`, and return whether it asks for 8 bits."""
    if precision is not None and not (isinstance(precision, str) and precision == "fp8"):
        raise ValueError(f'precision must be None or "fp8", got {precision!r}')
    return precision is not None


def check_operands(operands: dict[str, Tensor]) -> None:
    """Check the dtypes and head dims of the tensors that are to be rounded, which are given by their names."""
    for name, x in operands.items():
        if x.dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(f'{name} must be bfloat16 or float16 with precision="fp8", got {x.dtype}')
        if not any(x.shape[-1] == size for size in HEAD_DIMS):
            raise ValueError(f'{name} must have a head dim of 64 or 128 with precision="fp8", got {x.shape[-1]}')


def refuse_gradients(tensors: dict[str, Tensor]) -> None:
    for name, x in tensors.items():
        if needs_gradients([x]):
            raise NotImplementedError(
                f'{name} requires grad, but precision="fp8" has no backward pass: use torch.no_grad(), or detach {name}'
            )


def refuse_options(given: dict[str, bool]) -> None:
    """Refuse the first of these options that a call has."""
    for name, is_given in given.items():
        if is_given:
            raise NotImplementedError(f'{name} is not implemented with precision="fp8"')


def refuse_gpu(gpu: Gpu) -> None:
    if not gpu.is_hopper:
        major, minor = gpu.capability
        raise NotImplementedError(f'precision="fp8" needs a GPU of compute capability 9.0, got one of {major}.{minor}')
