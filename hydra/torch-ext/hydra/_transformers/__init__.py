"""hydra in transformers. This is imported only when transformers loads the kernel, or by `transformers_cache`."""

from .resident import make_cache

__all__ = ["make_cache"]
