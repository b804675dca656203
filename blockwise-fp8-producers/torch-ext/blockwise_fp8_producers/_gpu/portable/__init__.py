"""The family that runs on every GPU, in Triton."""

from .launch import prepare

__all__ = ["prepare"]
