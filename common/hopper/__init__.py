"""The warp-specialised pipelines for Hopper, in Gluon. Each takes its geometry as an argument."""
