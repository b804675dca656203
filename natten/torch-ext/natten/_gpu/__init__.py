"""The GPU backend. Importing it imports Triton."""

from .._common.merge import merge
from .backward import prepare_backward
from .forward import prepare_forward, prepare_shortcut
from .tangent import prepare_tangent

__all__ = ["merge", "prepare_backward", "prepare_forward", "prepare_shortcut", "prepare_tangent"]
