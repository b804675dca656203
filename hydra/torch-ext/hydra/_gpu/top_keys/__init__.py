"""`top_keys` on the GPU."""

from .calls import prepare_top_keys

__all__ = ["prepare_top_keys"]
