# Generated from common/__init__.py by `scripts/run sync`. Edit that file, not this one.
"""What several kernels share. Importing this package does not import Triton."""

# `scripts/run sync` writes the kernel's name here. Messages and environment variables use it.
PACKAGE = "blockwise_fp8_producers"
