"""What several kernels share. Importing this package does not import Triton."""

# `scripts/run sync` writes the kernel's name here. Messages and environment variables use it.
PACKAGE = "{kernel}"
