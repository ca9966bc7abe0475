"""UniRL's segments, with a row for each sample of what `Policy` needs from the engine."""

from dataclasses import dataclass

import torch
from unirl.distributed.tensor.batch import concat_field
from unirl.types.segments.latent import LatentSegment
from unirl.types.segments.text import TextSegment


@dataclass
class DiffusionSegment(LatentSegment):  # type: ignore[misc]
    """Algorithms overwrite `sde_logp` and `sde_means`, so the engine's have fields of their own."""

    engine_log_probs: torch.Tensor | None = concat_field(default=None)
    engine_means: torch.Tensor | None = concat_field(default=None)
    engine_records: list[str] | None = concat_field(default=None)


@dataclass
class LanguageSegment(TextSegment):  # type: ignore[misc]
    engine_records: list[str] | None = concat_field(default=None)
