"""Attention on a latent cache on the GPU."""

from .forward import prepare_latent
from .write import write_latent

__all__ = ["prepare_latent", "write_latent"]
