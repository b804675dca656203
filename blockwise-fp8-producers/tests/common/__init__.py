# Generated from common/tests/__init__.py by `scripts/run sync`. Edit that file, not this one.
"""What the tests of several kernels share."""

# `scripts/run sync` writes the kernel's name here.
PACKAGE = "blockwise_fp8_producers"
