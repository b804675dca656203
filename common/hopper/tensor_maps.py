"""Tensor maps for Gluon kernels, which also state how a block lies in shared memory."""

from typing import Any

from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..tensor_maps import TensorMap


class SwizzledMap(TensorMap):
    """A tensor map whose blocks arrive in the layout that the tensor cores read."""

    @staticmethod
    def sample(block: Tensor) -> Any:
        size = block.element_size()
        layout = NVMMASharedLayout(min(block.shape[-1] * size, 128), element_bitwidth=8 * size, rank=block.ndim)
        return TensorDescriptor.from_tensor(block, list(block.shape), layout)
