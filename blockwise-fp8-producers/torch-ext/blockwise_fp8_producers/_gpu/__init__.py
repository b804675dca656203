"""The linear layers on a GPU."""

from .choose import prepare
from .dequantise import dequantise

__all__ = ["dequantise", "prepare"]
