"""The adapter to transformers. Loading the kernel imports only this file, which does not import transformers."""

from __future__ import annotations

from typing import Any


def use_in_transformers(model: Any) -> Any:
    """Run the FP8 linear layers and experts of a loaded transformers model on this kernel, and return the model.

    Norms and SiLU are fused into the quantising wherever nothing but FP8 layers reads their results. The model keeps
    its modules and its parameters. `model.fp8_report` says what was replaced, and what was left alone and why.
    """
    from .switching import switch  # This imports transformers.

    switch(model)
    return model
