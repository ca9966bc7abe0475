"""verl-omni's own workers, agent loop and managers, with rollflow as their rollout.

VERL_OMNI_CHECKOUT names its checkout, and VERL_CHECKOUT that of the verl that it pins. Importing
it patches diffusers and stubs vLLM for the whole process, so run this file alone. Its FSDP2 engine
finds no adapter tensors with PEFT 0.22, and does with 0.19.
"""

import asyncio
import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

if not (CHECKOUT := os.environ.get("VERL_OMNI_CHECKOUT")):
    pytest.skip("VERL_OMNI_CHECKOUT names no checkout of verl-omni", allow_module_level=True)

from bench.cluster import local_cluster

# isort: split
import ray
import torch

import rollflow
from rollflow.errors import InvalidRequest, Timeout, WrongState
from rollflow.verl_omni._prompts import QWEN_SYSTEM_PROMPT
from rollflow.verl_omni._samples import Sample
from tools.records import pipelines, twins

DRIFT = 2e-6
USER_TEXT = "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% endif %}{% endfor %}"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)
# The second has a capital, which CLIP drops, and a character that T5 does not know.
PROMPTS = ["a red circle", "a Blue square 猫 on the moon"]
SIZES = {"height": 64, "width": 64, "max_sequence_length": 8, "num_inference_steps": 3}
COMMON = {
    "model.attn_backend": "native",
    "model.enable_gradient_checkpointing": False,
    "actor.strategy": "fsdp2",
    "actor.fsdp_config.mixed_precision": {"param_dtype": "fp32"},
    "actor.ppo_micro_batch_size_per_gpu": 4,
    "rollout.name": "rollflow",
    "rollout.dtype": "float32",
    "rollout.tensor_model_parallel_size": 1,
    "rollout.calculate_log_probs": True,
    "rollout.checkpoint_engine.update_weights_bucket_megabytes": 1,
    "rollout.pipeline.height": 64,
    "rollout.pipeline.width": 96,
    "rollout.pipeline.num_inference_steps": 6,
    "rollout.pipeline.max_sequence_length": 48,
    "rollout.algo.noise_level": 0.8,
    "rollout.val_kwargs.pipeline.num_inference_steps": 5,
}
LORA = {
    "model.lora_rank": 4,
    "model.lora_alpha": 8,
    "model.target_modules": ["to_q", "to_v", "to_out.0"],
    "rollout.load_format": "safetensors",
}
WINDOW = {"rollout.algo.sde_window_size": 2, "rollout.algo.sde_window_range": [0, 5]}
RECIPES = {
    "sd3.5-medium": LORA
    | WINDOW
    | {
        "model.custom_chat_template": USER_TEXT,
        "model.extra_tokenizers": {
            "clip": {"path": "tokenizer", "max_length": 77},
            "t5": {"path": "tokenizer_3", "max_length": 48},
        },
        "rollout.layered_summon": True,
        "rollout.max_prompt_embed_length": 77 + 48,
        "rollout.pipeline.guidance_scale": 4.5,
        "rollout.algo.sde_type": "cps",
    },
    "qwen-image": {"model.custom_chat_template": CHATML, "rollout.pipeline.true_cfg_scale": 4.0},
    "wan2.2-ti2v-5b": LORA
    | WINDOW
    | {
        "model.algorithm": "dance_grpo",
        "model.custom_chat_template": USER_TEXT + "</s>",
        "model.fsdp_layer_prefixes": ["blocks."],
        "rollout.layered_summon": True,
        "rollout.pipeline.num_frames": 4,
        "rollout.pipeline.max_sequence_length": 520,
        "rollout.pipeline.true_cfg_scale": 5.0,
        "rollout.algo.sde_type": "dance_sde",
    },
}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    paths = [CHECKOUT, os.environ.get("VERL_CHECKOUT"), str(Path(__file__).parent)]
    paths = list(filter(None, paths))
    variables = {
        "PYTHONPATH": os.pathsep.join([*paths, os.environ["PYTHONPATH"]]),
        "VERL_USE_EXTERNAL_MODULES": "verl_omni_support,rollflow.verl_omni.plugin",
        "VERL_ENGINE_DEVICE": "cuda",
        "TORCHDYNAMO_DISABLE": "1",
        "RANK": "0",
        "WORLD_SIZE": "1",
        "RAY_LOCAL_WORLD_SIZE": "3",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", paths + sys.path)
        for name, value in variables.items():
            patch.setenv(name, value)

        def load(name):
            return vars(importlib.import_module(name))

        load("verl")
        names = load("verl_omni.trainer.diffusion.ray_diffusion_trainer")
        names = names | load("verl_omni.workers.engine_workers") | load("verl_omni.agent_loop")
        store = f"file://{tmp_path_factory.mktemp('gloo')}/store"
        torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
        with local_cluster(cpus=8):
            yield SimpleNamespace(**names)
        torch.distributed.destroy_process_group()


def configure(folder, changes):
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    with initialize_config_dir(f"{CHECKOUT}/verl_omni/trainer/config", version_base=None):
        config = compose("diffusion_trainer")
    for name, value in (COMMON | {"model.path": str(folder)} | changes).items():
        OmegaConf.update(config, f"actor_rollout_ref.{name}", value, force_add=True)
    OmegaConf.resolve(config)
    return config


@ray.remote(num_cpus=0)
class Rank:
    """Stands where a trainer's worker would, so that the replica finds its node."""


class Run:
    """What verl-omni's trainer sets up, with its one worker in this process."""

    def __init__(self, theirs, config):
        self.theirs, self.config = theirs, config
        self.worker = theirs.ActorRolloutRefWorker(config.actor_rollout_ref, "actor_rollout")
        self.worker.init_model()
        self.module = self.worker.actor.engine.module
        self.servers = theirs.LLMServerManager.create(config=config, worker_group=ranks(1))
        self.loop = theirs.DiffusionAgentLoopWorker(config, self.servers.get_client())
        self.checkpoints = theirs.CheckpointEngineManager(
            self.loop.rollout_config.checkpoint_engine, self, self.servers.get_replicas()
        )

    def update_weights(self, **keywords):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, self.worker.update_weights(**keywords)).result()
        return []

    def generate(self, prompts=PROMPTS, system=QWEN_SYSTEM_PROMPT, **meta):
        def chats(texts):
            column = np.empty(len(texts), dtype=object)
            first = {"role": "system", "content": system}
            column[:] = [[first, {"role": "user", "content": text}] for text in texts]
            return column

        columns = {"raw_prompt": chats(prompts), "raw_negative_prompt": chats(["ugly"] * 2)}
        meta = {"global_steps": 1, "rollout_seed": 7} | meta
        batch = self.theirs.DataProto(non_tensor_batch=columns, meta_info=meta).repeat(2)
        return asyncio.run(self.loop.generate_sequences(batch))

    def drift(self, batch):
        trainer = SimpleNamespace(config=self.config, actor_rollout_wg=self.worker)
        scores, _ = self.theirs.PolicyGradientRayTrainer._compute_old_log_prob(trainer, batch)
        assert scores.batch["old_log_probs"].shape == batch.batch["rollout_log_probs"].shape
        return (scores.batch["old_log_probs"] - batch.batch["rollout_log_probs"]).abs().max().item()

    def train(self):
        """Moves the weights to values that bf16 holds, in which verl-omni sends full weights."""
        for parameter in self.module.parameters():
            if parameter.requires_grad:
                values = parameter.detach().to_local()
                values.copy_((values + 0.03 * torch.randn_like(values)).bfloat16())


def ranks(count):
    return SimpleNamespace(world_size=count, workers=[Rank.remote() for _ in range(count)])


@pytest.fixture(scope="module", params=RECIPES)
def run(request, theirs, tmp_path_factory):
    torch.manual_seed(0)
    folder = twins.build(request.param, tmp_path_factory.mktemp("twin"))
    run = Run(theirs, configure(folder, RECIPES[request.param]))
    run.name, run.folder = request.param, folder
    yield run
    for actor in (*run.servers.server_handles, run.servers.global_load_balancer):
        ray.kill(actor)


def test_the_trainer_agrees_with_the_rollout_after_each_sync(run):
    run.checkpoints.sleep_replicas()
    with pytest.raises(WrongState, match="asleep"):
        run.generate()
    for step in range(3):
        run.checkpoints.update_weights(step)
        batch = run.generate(rollout_seed=step)
        run.checkpoints.sleep_replicas()
        drift = run.drift(batch)
        run.train()
        stale = run.drift(batch)
        print(f"{run.name}, step {step}: drift {drift:.1e}, and {stale:.1e} before the next sync")
        assert drift < DRIFT and stale > 20 * DRIFT
    run.checkpoints.wake_up_replicas()
    assert torch.equal(run.generate(rollout_seed=2).batch["responses"], batch.batch["responses"])
    frames = (5,) if "wan" in run.name else ()
    assert batch.batch["responses"].shape == (4, *frames, 3, 64, 96)
    assert batch.batch["responses"].dtype == torch.uint8
    ends = batch.batch["all_latents"][:, -1]
    assert not torch.equal(ends[0], ends[1])


def expected_embeddings(run, text):
    """From the code that verl-omni's own rollouts encode token ids with."""
    from verl_omni.pipelines.qwen_image_flow_grpo.common import QwenImageTokenIdPromptMixin
    from verl_omni.pipelines.sd3_flow_grpo.common import SD3TokenIdPromptMixin
    from verl_omni.pipelines.wan22_dance_grpo import Wan22DanceGRPOPipelineWithLogProb

    pipe = pipelines.load(run.folder)
    if run.name == "sd3.5-medium":
        encoder = SD3TokenIdPromptMixin()
        vars(encoder).update(pipe.components, device="cpu", tokenizer_max_length=77)
        encoder.od_config = SimpleNamespace(dtype=torch.float32)
        ids = [tokenizer([text]).input_ids for tokenizer in (pipe.tokenizer, pipe.tokenizer_3)]
        embeds, pooled = encoder.encode_prompt_from_token_ids(*ids, max_sequence_length=48)
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}
    if run.name == "qwen-image":
        ids = pipe.tokenizer(pipe.prompt_template_encode.format(text), return_tensors="pt")
        embeds, mask = QwenImageTokenIdPromptMixin._get_qwen_prompt_embeds(pipe, ids.input_ids)
    else:
        ids = pipe.tokenizer(text, return_tensors="pt").input_ids
        encode = Wan22DanceGRPOPipelineWithLogProb.encode_prompt
        embeds, mask = encode(pipe, ids, max_sequence_length=520)
    return {"prompt_embeds": embeds, "prompt_embeds_mask": mask}


@torch.no_grad()
def test_validation_has_their_embeddings_and_no_log_probs(run):
    run.checkpoints.update_weights(9)
    batch = run.generate(validate=True).batch
    assert "rollout_log_probs" not in batch
    assert torch.equal(batch["responses"][0], batch["responses"][1])
    for row, prefix, text in ((0, "", PROMPTS[0]), (2, "", PROMPTS[1]), (0, "negative_", "ugly")):
        for name, expected in expected_embeddings(run, text).items():
            found, length = batch[prefix + name][row], expected.shape[1]
            torch.testing.assert_close(found[:length], expected[0], atol=1e-4, rtol=1e-4)
            assert not found[length:].any()


def test_a_bad_sync_or_prompt_raises_and_changes_nothing(run):
    run.checkpoints.update_weights(10)
    before = run.generate().batch["all_latents"]
    tensors, config = run.worker.actor.engine.get_per_tensor_param(True, base_sync_done=True)
    # Each filler takes a whole bucket, so the sender still has some to send after the error.
    fillers = [(f"transformer.absent{n}.weight", torch.zeros(1 << 18)) for n in range(3)]
    tensors = [(name, 2 * tensor) for name, tensor in tensors] + fillers
    with pytest.raises(InvalidRequest, match="absent"):
        sync = run.worker.rollout.update_weights(tensors, peft_config=config, base_sync_done=True)
        asyncio.run(sync)
    if run.name == "qwen-image":
        with pytest.raises(InvalidRequest, match="system message"):
            run.generate(system="Be brief.")
    assert torch.equal(run.generate().batch["all_latents"], before)


@pytest.mark.parametrize("strategy", ["random", "progressive"])
def test_mix_grpo_has_their_windows(theirs, strategy):
    from verl_omni.pipelines.qwen_image_mix_grpo import QwenImageMixGRPOPipelineWithLogProb as Mix

    params = {"height": 64, "width": 64, "num_inference_steps": 12, "max_sequence_length": 8}
    params |= {"sde_window_size": 3, "sde_window_range": [1, 11], "sde_window_seed": 5}
    for step in range(10):
        given = params | {"sample_strategy": strategy, "iters_per_group": 2, "global_steps": step}
        window = Sample.of(given, "QwenImagePipeline", "mix_grpo", torch.float32).window()
        Mix._maybe_make_progressive_window(given, {})
        assert [window.start, window.stop] == given["sde_window_range"]


def test_three_ranks_send_an_adapter_as_a_checkpoint_engine_does(theirs, tmp_path, monkeypatch):
    from verl.workers.rollout.replica import get_rollout_replica_class
    from verl_omni.workers.checkpoint_engine import OmniCheckpointEngineManager

    folder = twins.build("qwen-image", tmp_path)
    changes = LORA | {"rollout.tensor_model_parallel_size": 3}
    changes |= {"rollout.engine_kwargs.rollflow": {"weight_update_timeout": 10}}
    config = configure(folder, changes).actor_rollout_ref
    replica = get_rollout_replica_class("rollflow")(1, config.rollout, config.model)
    asyncio.run(replica.init_hybrid(SimpleNamespace(workers=3 * [None] + ranks(3).workers)))
    senders = []
    for rank in (3, 4, 5):
        monkeypatch.setenv("RANK", str(rank))
        senders.append(theirs.get_rollout_class("rollflow")(config.rollout, config.model, None))

    peft_config = {"r": 4, "lora_alpha": 8}
    layer = "transformer.transformer_blocks.0.attn.to_v"
    adapter = {f"{layer}.lora_A.weight": torch.randn(4, 48)}
    adapter |= {f"{layer}.lora_B.weight": torch.randn(48, 4)}
    manager = OmniCheckpointEngineManager(replica.config.checkpoint_engine, None, [replica])
    manager.abort_replicas()
    manager.release_kv_cache_replicas()
    asyncio.run(manager._push_lora_peft_config_to_replicas(peft_config))
    with ThreadPoolExecutor(3) as pool:
        syncs = [sender.update_weights(adapter.items(), global_steps=4) for sender in senders]
        list(pool.map(asyncio.run, syncs))
    manager.resume_kv_cache_replicas()
    manager.resume_generation_replicas()

    pipe, server = pipelines.load(folder), replica.server_handle
    ids = pipe.tokenizer(pipe.prompt_template_encode.format("a cat")).input_ids
    shared = {"height": 64, "width": 64, "max_sequence_length": 8, "seed": 3}
    params = shared | {"num_inference_steps": 3, "noise_level": 0, "output_type": "latent"}
    output = ray.get(server.generate.remote(ids, params, "one"))
    with rollflow.Engine(folder, enable_lora=True, tensors="torch") as engine:
        engine.sync_lora(adapter, peft_config=peft_config)
        latents = engine.rollout("a cat", steps=3, cfg_scale=1, **shared).latents[:, -1]
    expected = pipe._pack_latents(latents, *latents.shape)[0]
    torch.testing.assert_close(output.diffusion_output, expected, atol=1e-4, rtol=1e-4)
    assert output.extra_fields["global_steps"] == 4

    with pytest.raises(InvalidRequest, match="image_data"):
        ray.get(server.generate.remote(ids, params, "two", image_data=[torch.zeros(3, 8, 8)]))
    with pytest.raises(Timeout, match="no weights for 10 s"):
        ray.get(server.collective_rpc.remote("update_weights_from_ipc", kwargs={"use_shm": True}))
    ray.kill(server)


def test_an_abort_ends_only_the_samples_that_are_late(theirs, tmp_path, monkeypatch):
    from rollflow.verl_omni import _server

    folder = twins.build("qwen-image", tmp_path)
    config = configure(folder, {}).actor_rollout_ref
    server = _server.Server(theirs.omega_conf_to_dataclass(config.rollout), config.model, 0, True)
    pipe = pipelines.load(folder)
    ids = pipe.tokenizer(pipe.prompt_template_encode.format("a cat")).input_ids

    async def stop_reason(seconds):
        monkeypatch.setattr(_server, "DRAIN_SECONDS", seconds)
        sample = asyncio.create_task(server.generate(ids, SIZES, "one"))
        await asyncio.sleep(0)
        await server.abort_all_requests()
        return (await sample).stop_reason

    async def main():
        await server.launch()
        with server.engine:
            return [await stop_reason(0), await stop_reason(60)]

    assert asyncio.run(main()) == ["aborted", "completed"]


@pytest.mark.parametrize(("name", "scale"), [("sd3.5-medium", 1), ("qwen-image", 1000)])
def test_timesteps_are_rounded_as_a_bf16_trainer_rounds_them(theirs, tmp_path, name, scale):
    from rollflow.verl_omni._server import Server

    changes = {"rollout.dtype": "bfloat16", "actor.fsdp_config.mixed_precision.param_dtype": "bf16"}
    config = configure(twins.build(name, tmp_path), RECIPES[name] | changes)
    parts = config.actor_rollout_ref
    server = Server(theirs.omega_conf_to_dataclass(parts.rollout), parts.model, 0, True)
    worker = theirs.ActorRolloutRefWorker(parts, "actor")
    worker.init_model()
    seen = []
    sinusoid = worker.actor.engine.module.time_text_embed.time_proj
    sinusoid.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].float() * scale))
    loop = theirs.DiffusionAgentLoopWorker(config, server)
    run = SimpleNamespace(theirs=theirs, config=config, worker=worker, loop=loop)
    asyncio.run(server.launch())
    with server.engine:
        batch = Run.generate(run)
    print(f"{name} in bf16: drift {Run.drift(run, batch):.1e}")
    timesteps = batch.batch["all_timesteps"].T.flatten()
    sample = server.sample(SIZES)
    # Each step has two forward passes, for guidance.
    assert torch.cat(seen[::2]).tolist() == sample.model_timesteps(timesteps) != timesteps.tolist()
    assert batch.batch["prompt_embeds"].dtype == torch.bfloat16
