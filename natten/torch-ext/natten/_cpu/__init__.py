"""The CPU backend, in PyTorch."""

from .attention import prepare_backward, working_dtype
from .forward import prepare_forward
from .tangent import prepare_tangent

__all__ = ["prepare_backward", "prepare_forward", "prepare_tangent", "working_dtype"]
