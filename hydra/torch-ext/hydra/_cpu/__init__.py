"""The CPU backend, in PyTorch."""

from .attention import prepare_backward, prepare_forward, sizes_to_compile
from .merge import merge

__all__ = ["merge", "prepare_backward", "prepare_forward", "sizes_to_compile"]
