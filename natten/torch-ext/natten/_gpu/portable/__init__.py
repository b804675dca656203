"""The portable kernel family, in Triton. It takes every call on every supported GPU."""

from .backward import prepare_backward
from .forward import forward_by_address, prepare_forward
from .tangent import prepare_tangent

__all__ = ["forward_by_address", "prepare_backward", "prepare_forward", "prepare_tangent"]
