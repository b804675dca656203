"""The GPU backend. Importing it imports Triton."""

from .._common.merge import merge
from .backward import prepare_backward
from .forward import prepare_forward
from .variants import sizes_to_compile

__all__ = ["merge", "prepare_backward", "prepare_forward", "sizes_to_compile"]
