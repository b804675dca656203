# Generated from common/tensor_maps.py by `scripts/run sync`. Edit that file, not this one.
"""Tensor maps, through which Hopper's copy engine (TMA) loads a block of a tensor. Triton calls them descriptors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from .parameters import PerCall, Type


class TensorMap:
    """A descriptor without its tensor. The caller must have checked the strides and the alignment."""

    def __init__(
        self,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int],
        block_shape: Sequence[int],
    ) -> None:
        self._kind, fields, self.type = self._template(dtype, tuple(block_shape))
        self._fields = {**fields, "shape": list(shape), "strides": list(strides)}

    def over(self, tensor: Tensor) -> Any:
        """Return the descriptor for this tensor. It skips the constructor, whose checks take longer than a launch."""
        descriptor: Any = object.__new__(self._kind)
        vars(descriptor).update(self._fields, base=tensor)
        return descriptor

    def argument(self, path: str) -> Any:
        """Describe a kernel's argument: this map over a tensor that each launch gives."""
        return PerCall(path, self.type, self.over)

    @staticmethod
    def sample(block: Tensor) -> Any:
        """Return a descriptor that covers one block, as Triton would make it."""
        return TensorDescriptor.from_tensor(block, list(block.shape))

    @classmethod
    @cache
    def _template(cls, dtype: torch.dtype, block_shape: tuple[int, ...]) -> tuple[Any, dict[str, Any], Type]:
        sample = cls.sample(torch.empty(block_shape, dtype=dtype, device="meta"))
        return type(sample), vars(sample), Type(mangle_type(sample))
