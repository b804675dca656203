"""The portable kernel family, in Triton. It takes every call on every supported GPU."""

from .backward import MaskGradients, prepare_backward
from .forward import can_divide, forward_config, prepare_forward
from .listed import prepare_listed

__all__ = ["MaskGradients", "can_divide", "forward_config", "prepare_backward", "prepare_forward", "prepare_listed"]
