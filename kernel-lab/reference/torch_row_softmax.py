from torch import Tensor

from .checks import check_matrix


def torch_row_softmax(x: Tensor) -> Tensor:
    """The softmax of each row of a matrix."""
    check_matrix(x)
    return x.softmax(dim=1)
