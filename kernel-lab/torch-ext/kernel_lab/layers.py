"""Stateless layers for `kernels.kernelize`, which lends their `forward` to modules of the model."""

from torch import Tensor, nn

from ._functions import row_softmax, transpose, vector_add


class VectorAdd(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return vector_add(x, y)


class RowSoftmax(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return row_softmax(x)


class Transpose(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return transpose(x)
