"""The backward pass of `sparse_attention` on the GPU. `_device.sparse_gradients` describes its kernels."""

from .backward import sparse_backward

__all__ = ["sparse_backward"]
