"""What `use_in_transformers` did to a model."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field


class Unfit(Exception):
    """A module must be left alone. The message says why."""


@dataclass
class Report:
    """Each mapping has a sentence for the name of a module."""

    replaced: dict[str, str] = field(default_factory=dict)  # These FP8 layers run on the kernel.
    left_alone: dict[str, str] = field(default_factory=dict)  # These FP8 layers do not.
    fused: dict[str, str] = field(default_factory=dict)
    not_fused: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = {
            "Replaced": self.replaced,
            "Left alone": self.left_alone,
            "Fused": self.fused,
            "Not fused": self.not_fused,
        }
        return "\n".join(f"{title}:\n{summary(part)}" for title, part in parts.items() if part)


def summary(sentences: Mapping[str, str]) -> str:
    """Return a line for each set of modules that have the same sentence, and the same name but for its indices."""
    counts = Counter((re.sub(r"\b\d+\b", "*", name), sentence) for name, sentence in sentences.items())
    return "\n".join(f"  {count} x {name or 'the model'}: {sentence}" for (name, sentence), count in counts.items())
