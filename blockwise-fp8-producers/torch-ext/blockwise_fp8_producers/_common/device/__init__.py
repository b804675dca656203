# Generated from common/device/__init__.py by `scripts/run sync`. Edit that file, not this one.
"""Triton code that the portable kernels share."""
