# Generated from common/splits/__init__.py by `scripts/run sync`. Edit that file, not this one.
"""What kernels need whose thread blocks split a sum."""
