"""The Ray actor that owns a replica's engine, with the methods that verl calls on a server."""

import asyncio
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import ray
import torch
from verl.utils.config import omega_conf_to_dataclass
from verl_omni.pipelines.model_base import DiffusionModelBase
from verl_omni.pipelines.schedulers import FlowMatchSDEDiscreteScheduler
from verl_omni.workers.config import DiffusionModelConfig, DiffusionPipelineConfig
from verl_omni.workers.rollout.replica import DiffusionOutput
from verl_omni.workers.rollout.vllm_rollout.zmq_utils import make_update_zmq_handle

from rollflow import Engine
from rollflow.errors import InvalidRequest
from rollflow.verl_omni import _receiver
from rollflow.verl_omni._options import ALGORITHMS, DTYPES, QWEN_EDIT, engine_options, refusal
from rollflow.verl_omni._prompts import PromptEncoder, Tokens
from rollflow.verl_omni._samples import Sample

# As long as vLLM-Omni's server lets samples finish before it aborts them.
DRAIN_SECONDS = 120


class Server:
    def __init__(self, config: Any, model_config: Any, replica_rank: int, may_sleep: bool) -> None:
        self.config = config
        self.model = omega_conf_to_dataclass(model_config, dataclass_type=DiffusionModelConfig)
        self.replica_rank = replica_rank
        self.may_sleep = may_sleep
        self.global_steps: int | None = None
        self.pending_peft_config: Mapping[str, Any] | None = None
        self.running: set[asyncio.Task[Any]] = set()

    async def launch(self) -> None:
        """Not in `__init__`, from which Ray would report a refusal as the actor's death."""
        options = engine_options(self.config, self.model)
        architecture = self.model.architecture
        for settings in (self.config, self.config.val_kwargs):
            params = {**settings.pipeline, **settings.algo}
            self.sample({name: params[name] for name in params if not name.startswith("_")})
        self.scheduler = FlowMatchSDEDiscreteScheduler.from_pretrained(
            self.model.local_path, subfolder="scheduler"
        )
        algorithm = ALGORITHMS[architecture][0]
        self.adapter = DiffusionModelBase.get_class_by_name(architecture, algorithm)
        self.engine = Engine(**options)
        if "boundary_ratio" in self.engine.get("/model_info")["defaults"]:
            self.engine.close()
            raise refusal("model.path", self.model.path, "verl-omni trains only one expert of two")
        self.encoder = PromptEncoder(self.engine.aio, self.model)
        info = self.engine.get("/server_info")
        self.sync_seconds = info["weight_update_timeout"]
        # An agent loop sends a whole batch at once, which the engine's queue may not hold.
        self.slots = asyncio.Semaphore(min(self.config.max_num_seqs, info["max_running_requests"]))

    def sample(self, params: Mapping[str, Any]) -> Sample:
        dtype = DTYPES[self.config.dtype]
        return Sample.of(params, self.model.architecture, self.model.algorithm, dtype)

    async def generate(
        self,
        prompt_ids: Sequence[int],
        sampling_params: Mapping[str, Any],
        request_id: str,
        negative_prompt_ids: Sequence[int] | None = None,
        extra_prompt_ids: Mapping[str, Sequence[int]] | None = None,
        negative_extra_prompt_ids: Mapping[str, Sequence[int]] | None = None,
        priority: int = 0,
        **inputs: Any,
    ) -> Any:
        is_edit = self.model.architecture == QWEN_EDIT
        images = (inputs.pop("image_data", None) or []) if is_edit else [None]
        if len(images) != 1:
            raise InvalidRequest(f"an edit needs one image in image_data, not {len(images)}")
        for name, value in inputs.items():
            if value is not None:
                raise InvalidRequest(f"{self.model.architecture} takes no {name}")
        sample = self.sample(sampling_params)
        prompt = Tokens(prompt_ids, extra_prompt_ids, images[0])
        negative = Tokens(negative_prompt_ids, negative_extra_prompt_ids, images[0])
        # In vLLM, the lower priority goes first.
        work = self.roll_out(sample, prompt, negative, id=request_id, priority=-priority)
        task = asyncio.create_task(work)
        self.running.add(task)
        try:
            await asyncio.wait([task])
        finally:
            self.running.discard(task)
            task.cancel()
        if task.cancelled():
            nothing = torch.empty(0, dtype=torch.uint8)
            output = DiffusionOutput(diffusion_output=nothing, stop_reason="aborted")
        else:
            output = task.result()
        output.extra_fields["global_steps"] = self.global_steps
        return output

    async def roll_out(self, sample: Sample, prompt: Tokens, negative: Tokens, **more: Any) -> Any:
        request = sample.request(self.schedule(sample), prompt.ids or ())
        timesteps = self.scheduler.timesteps
        async with self.slots:
            request["conditions"] = await self.encoder.encode(prompt, sample)
            if sample.cfg_scale > 1:
                request["negative"] = await self.encoder.encode(negative, sample)
                request["negative"].pop("image_latent", None)
            trajectory = await self.engine.aio.rollout(**request, **more)
        return DiffusionOutput(
            diffusion_output=sample.response(trajectory),
            log_probs=sample.log_probs(trajectory),
            stop_reason="completed",
            extra_fields=sample.extra_fields(trajectory, timesteps),
        )

    def schedule(self, sample: Sample) -> Any:
        """From the trainer's own code, since it looks timesteps up by their exact values."""
        pipeline = DiffusionPipelineConfig(
            height=sample.height, width=sample.width, num_inference_steps=sample.num_inference_steps
        )
        self.adapter.set_timesteps(self.scheduler, SimpleNamespace(pipeline=pipeline), "cpu")
        return self.scheduler

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """verl's way to call a vLLM worker, which it uses for weights."""
        if method not in ("update_weights_from_ipc", "set_pending_lora_peft_config"):
            raise InvalidRequest(f"rollflow has no worker method {method!r}")
        await asyncio.wait_for(getattr(self, method)(*args, **(kwargs or {})), timeout)

    async def set_pending_lora_peft_config(self, peft_config: Mapping[str, Any] | None) -> None:
        """A checkpoint engine carries only tensors, so their configuration comes ahead of them."""
        self.pending_peft_config = peft_config

    async def update_weights_from_ipc(
        self,
        peft_config: Mapping[str, Any] | None = None,
        base_sync_done: bool = False,
        use_shm: bool = False,
        zmq_update_id: str | None = None,
    ) -> None:
        config = peft_config if base_sync_done else None
        config, self.pending_peft_config = config or self.pending_peft_config, None
        job = ray.get_runtime_context().get_job_id()
        # verl's sender binds these.
        addresses = [
            f"ipc:///tmp/rl-colocate-zmq-{job}-replica-{self.replica_rank}-rank-{rank}.sock"
            for rank in range(self.config.tensor_model_parallel_size)
        ]
        if zmq_update_id is not None:
            addresses = [make_update_zmq_handle(address, zmq_update_id) for address in addresses]
        await asyncio.to_thread(
            _receiver.sync, self.engine, addresses, use_shm, self.sync_seconds, config
        )

    async def set_global_steps(self, global_steps: int) -> None:
        self.global_steps = global_steps

    async def sleep(self) -> None:
        if self.may_sleep:
            await self.abort_all_requests()
            await self.engine.aio.sleep()

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Any tag wakes everything, since a diffusion engine holds only weights while idle."""
        await self.engine.aio.wake()

    async def abort_all_requests(self) -> None:
        """A sample cannot be resumed, so those that finish in time are spared."""
        if self.running:
            _, late = await asyncio.wait(self.running, timeout=DRAIN_SECONDS)
            for task in late:
                task.cancel()

    async def nothing_to_do(self, **_: Any) -> None:
        """There is no KV cache, an abort pauses nothing, and profiling is refused at the start."""

    clear_kv_cache = release_kv_cache = resume_kv_cache = nothing_to_do
    resume_generation = start_profile = stop_profile = nothing_to_do
