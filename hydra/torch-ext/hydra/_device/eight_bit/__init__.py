"""The kernels of `precision="fp8"`, on the shared ones in `_common.eight_bit`."""
