"""The CPU backend, in PyTorch."""

from .attention import prepare_backward, prepare_forward, working_dtype

__all__ = ["prepare_backward", "prepare_forward", "working_dtype"]
