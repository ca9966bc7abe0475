"""Rollout engines that UniRL's YAML names by `_target_`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollflow.unirl._engines import (
        DiffusionConfig,
        DiffusionEngine,
        LanguageConfig,
        LanguageEngine,
    )

__all__ = ["DiffusionConfig", "DiffusionEngine", "LanguageConfig", "LanguageEngine"]


def __getattr__(name: str) -> Any:
    # Imported lazily: these subclass UniRL's classes, and the other modules work without UniRL.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("rollflow.unirl._engines"), name)
