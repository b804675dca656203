"""Builds, checks, tests and benchmarks the kernels of this repository."""
