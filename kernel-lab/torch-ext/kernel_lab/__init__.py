"""Three memory-bound ops in CUDA C++, with a CPU backend.

All take fp32, bf16 or fp16 tensors with any strides, and return a new contiguous tensor. They have gradients, and work
under `torch.compile`.
"""

from . import layers
from ._functions import row_softmax, transpose, vector_add
from ._ops import ops  # noqa: F401  the operators, without the functions' checks

__all__ = ["layers", "row_softmax", "transpose", "vector_add"]
