"""The public functions."""

from torch import Tensor

from . import _library  # noqa: F401  registers the fakes and the gradients
from ._checks import check_matrix, check_pair
from ._ops import ops


def vector_add(x: Tensor, y: Tensor) -> Tensor:
    """`x + y`, for two tensors of one shape, dtype and device."""
    check_pair(x, y)
    return ops.vector_add.default(x, y)


def row_softmax(x: Tensor) -> Tensor:
    """The softmax of each row of a matrix, computed in fp32. As in torch, a row of nothing but `-inf` gives NaN."""
    check_matrix(x)
    return ops.row_softmax.default(x)


def transpose(x: Tensor) -> Tensor:
    """A copy of a matrix with its rows as columns."""
    check_matrix(x)
    return ops.transpose.default(x)
