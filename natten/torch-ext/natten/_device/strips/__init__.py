"""The kernels for small windows on two axes, in Gluon. A block walks down a strip of the grid: see `walk`."""
