"""The engine classes and their configurations."""

from dataclasses import dataclass, field
from typing import Any

from unirl.distributed.group.dispatch import Dispatch, distributed
from unirl.rollout.engine.base import BaseEngineConfig
from unirl.sde.runtime import FlowMatchSchedulePolicy

from rollflow.errors import InvalidRequest
from rollflow.unirl import _diffusion, _family, _language, _sample
from rollflow.unirl._base import ServedEngine


@dataclass
class DiffusionConfig(BaseEngineConfig):  # type: ignore[misc]
    """`engine_kwargs` are keywords for `rollflow.Engine`. Only rollflow's algorithms need the
    means, which are an f32 latent for each SDE step."""

    engine_kwargs: dict[str, Any] = field(default_factory=dict)
    return_means: bool = True

    def make_engine(self, **deps: Any) -> "DiffusionEngine":
        return DiffusionEngine(config=self, **deps)


@dataclass
class LanguageConfig(BaseEngineConfig):  # type: ignore[misc]
    """`chat: false` continues plain text. The rest mean what they do for UniRL's SGLang engine."""

    pretrained_model_ckpt_path: str
    # Recipes set this. It has no effect, since a `Sample` always has a row for each sibling.
    samples_pre_expanded: bool = False
    chat: bool = True
    system_instruction: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    engine_kwargs: dict[str, Any] = field(default_factory=dict)

    def make_engine(self, **deps: Any) -> "LanguageEngine":
        return LanguageEngine(config=self, **deps)


class DiffusionEngine(ServedEngine):
    """Takes its checkpoint and schedule from `model_config`, and its step rule from `strategy`."""

    _component_name = "rollflow_diffusion"

    def __init__(
        self,
        config: DiffusionConfig | None = None,
        *,
        device: Any = None,
        strategy: Any = None,
        rank: int | None = None,
        model_config: Any = None,
    ) -> None:
        config = DiffusionConfig() if config is None else config
        check_config(config, DiffusionConfig)
        options = _family.server_options(model_config) | dict(config.engine_kwargs or {})
        super().__init__(options, device)
        self._return_means = config.return_means
        try:
            self._family = _family.Family.of(self.client.get("/model_info"), model_config)
            self.strategy = strategy
            self.schedule_policy = schedule_policy(model_config)
        except BaseException:
            self.shutdown()
            raise

    @distributed(dispatch_mode=Dispatch.DP_SCATTER)  # type: ignore[untyped-decorator]
    def generate(self, sample: Any) -> Any:
        self._buckets.check_finished()
        job = _sample.diffusion_job(sample, self.schedule_policy, self._return_means)
        output = _diffusion.generate(self.client, self._family, self.strategy, job)
        return self._stamp_output_version(_sample.with_diffusion_output(sample, output))


class LanguageEngine(ServedEngine):
    """A composed engine passes its diffusion model's `model_config`, which is of no use here."""

    _component_name = "rollflow_language"

    def __init__(
        self,
        config: LanguageConfig,
        *,
        device: Any = None,
        strategy: Any = None,
        rank: int | None = None,
        model_config: Any = None,
    ) -> None:
        check_config(config, LanguageConfig)
        if not (path := config.pretrained_model_ckpt_path):
            raise InvalidRequest("the engine's config needs a pretrained_model_ckpt_path")
        self._prompting = _language.Prompting(
            config.chat, config.system_instruction, dict(config.chat_template_kwargs or {})
        )
        super().__init__({"model": path} | dict(config.engine_kwargs or {}), device)
        if self.client.get("/model_info")["model_type"] == "diffusion":
            self.shutdown()
            raise InvalidRequest(f"{path} is a diffusion model, which needs DiffusionEngine")

    @distributed(dispatch_mode=Dispatch.DP_SCATTER)  # type: ignore[untyped-decorator]
    def generate(self, sample: Any) -> Any:
        self._buckets.check_finished()
        request = _language.request(self._prompting, _sample.language_job(sample))
        trajectory = self.client.rollout(**request).torch()
        return self._stamp_output_version(_sample.with_language_output(sample, trajectory))


def check_config(config: Any, wanted: type) -> None:
    if not isinstance(config, wanted):
        raise InvalidRequest(
            f"`config._target_` must be rollflow.unirl.{wanted.__name__}, "
            f"not {type(config).__name__}"
        )


def schedule_policy(model_config: Any) -> Any:
    """UniRL's policy, chosen as its SGLang engine chooses it."""
    if hasattr(model_config, "build_schedule_policy"):
        return model_config.build_schedule_policy()
    return FlowMatchSchedulePolicy.from_pretrained(
        model_config.pretrained_model_ckpt_path,
        shift=float(model_config.shift),
        require_dynamic=getattr(model_config, "use_dynamic_shifting", False),
        dynamic_overrides=getattr(model_config, "dynamic_shift_overrides", None),
    )
