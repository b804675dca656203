"""The CPU backend, in PyTorch."""

from .attention import prepare_backward, prepare_forward, working_dtype
from .tangent import prepare_tangent

__all__ = ["prepare_backward", "prepare_forward", "prepare_tangent", "working_dtype"]
