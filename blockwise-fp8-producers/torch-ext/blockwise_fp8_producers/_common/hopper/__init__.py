# Generated from common/hopper/__init__.py by `scripts/run sync`. Edit that file, not this one.
"""The warp-specialised pipelines for Hopper, in Gluon. Each takes its geometry as an argument."""
