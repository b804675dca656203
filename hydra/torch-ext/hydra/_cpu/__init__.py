"""The CPU backend, in PyTorch."""

from .attention import prepare_backward, prepare_forward, sizes_to_compile
from .latent import prepare_latent
from .latent_rows import write_latent
from .merge import merge
from .sparse_gradients import sparse_backward
from .top_keys import prepare_top_keys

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
