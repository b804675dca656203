import torch
from torch import Tensor

from .checks import check_matrix


def torch_transpose(x: Tensor) -> Tensor:
    """A copy of a matrix with its rows as columns."""
    check_matrix(x)
    return x.t().clone(memory_format=torch.contiguous_format)  # `contiguous()` would return a view of a single row
