"""Triton code that the portable kernels share."""
