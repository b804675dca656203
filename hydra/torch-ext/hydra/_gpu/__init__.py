"""The GPU backend. Importing it imports Triton."""

from .._common.merge import merge
from .backward import prepare_backward
from .forward import prepare_forward
from .latent import prepare_latent, write_latent
from .sparse_gradients import sparse_backward
from .top_keys import prepare_top_keys
from .variants import sizes_to_compile

__all__ = [
    "merge",
    "prepare_backward",
    "prepare_forward",
    "prepare_latent",
    "prepare_top_keys",
    "sizes_to_compile",
    "sparse_backward",
    "write_latent",
]
