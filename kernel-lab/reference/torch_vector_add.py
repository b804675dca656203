from torch import Tensor

from .checks import check_pair


def torch_vector_add(x: Tensor, y: Tensor) -> Tensor:
    """`x + y`, for two tensors of one shape, dtype and device."""
    check_pair(x, y)
    return (x + y).contiguous()
