"""The backward pass of `sparse_attention` on the GPU. `_device.sparse_gradients` describes its kernels."""
