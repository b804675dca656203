"""What the tests of several kernels share."""

# `scripts/run sync` writes the kernel's name here.
PACKAGE = "{kernel}"
