"""Rollout engines and algorithms that UniRL's YAML names by `_target_`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollflow.unirl._algorithms import CPPO, DPPO, DRPO, GRPO, GSPO, FlowDPPO, FlowGRPO
    from rollflow.unirl._engines import (
        DiffusionConfig,
        DiffusionEngine,
        LanguageConfig,
        LanguageEngine,
    )

__all__ = ["DiffusionConfig", "DiffusionEngine", "LanguageConfig", "LanguageEngine"]
__all__ += ["CPPO", "DPPO", "DRPO", "GRPO", "GSPO", "FlowDPPO", "FlowGRPO"]


def __getattr__(name: str) -> Any:
    # Imported lazily: these subclass UniRL's classes, and the other modules work without UniRL.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "_engines" if name.endswith(("Config", "Engine")) else "_algorithms"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
