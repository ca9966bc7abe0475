"""The server that Miles' engine actor starts, without Miles."""

import contextlib
import os
from argparse import Namespace

import httpx
import psutil
import pytest
import torch
from broadcaster import described, training
from diffusers import FlowMatchEulerDiscreteScheduler
from test_miles import ASKED, merge, pair, sample
from test_sglang_front import call, post

from rollflow.errors import InvalidRequest, StartFailed
from rollflow.sglang_server import _miles_server
from rollflow.sglang_server._miles_settings import Settings
from tools.serving import Served, free_port, wait_until

KEY = "the-actors-key"
SGLANG_DEFAULTS = {"sglang_sp_degree": None, "sglang_warmup_steps": 1, "sglang_host": "localhost"}
ARGUMENTS = SGLANG_DEFAULTS | {
    "hf_checkpoint": "owner/model",
    "diffusion_model_family": "sd3",
    "diffusion_flow_shift": None,
    "diffusion_guidance_scale": 4.0,
    "diffusion_guidance_scale_2": None,
    "diffusion_true_cfg_scale": None,
    "rollout_num_gpus_per_engine": 2,
    "num_gpus_per_node": 8,
    "colocate": True,
    "use_lora": False,
    "lora_ipc_weight_sync": False,
    "sglang_server_concurrency": 8,
    "sglang_tensor_parallel_size": 2,
}


def settings(**changes):
    return Settings.from_arguments(Namespace(**ARGUMENTS | changes), Namespace(**SGLANG_DEFAULTS))


def test_only_changed_options_reach_the_engine():
    always = {"model": "owner/model", "num_gpus": 2, "enable_lora": False}
    assert settings() == Settings(always)
    changed = settings(
        sglang_sp_degree=2,
        sglang_dit_precision="fp32",
        rollflow={"max-rows": 9},
        diffusion_flow_shift=3.0,
    )
    assert changed == Settings(always | {"sp_degree": 2, "dtype": "f32", "max_rows": 9}, 3.0)


@pytest.mark.parametrize(
    ("changes", "takes_adapters"),
    [({}, False), ({"lora_ipc_weight_sync": True}, True), ({"colocate": False}, True)],
)
def test_the_engine_takes_what_the_updater_will_send(changes, takes_adapters):
    assert settings(use_lora=True, **changes).options["enable_lora"] is takes_adapters


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"diffusion_model_family": "qwen_image"}, "pass --diffusion-true-cfg-scale 4.0"),
        ({"diffusion_true_cfg_scale": 1.0}, "--diffusion-guidance-scale is 4.0"),
        ({"diffusion_true_cfg_scale": 4.0, "diffusion_guidance_scale_2": 3.0}, "scale-2 is 3.0"),
        ({"num_gpus_per_node": 1}, "one node"),
        ({"rollflow": {"port": 1}}, "`port` cannot"),
        ({"rollflow": "fast"}, "must map"),
    ],
)
def test_settings_that_would_go_wrong_are_refused(changes, cause):
    with pytest.raises(InvalidRequest, match=cause):
        settings(**changes)


def test_an_engine_sees_only_its_own_gpus():
    name = "CUDA_VISIBLE_DEVICES"
    assert settings().environment(2, {}) == {name: "2,3"}
    assert settings().environment(6, {name: "4,5,6,7"}) == {name: "6,7"}
    assert settings().environment(0, {name: "4,5,6,7"}) == {name: "4,5"}
    with pytest.raises(InvalidRequest, match="does not have 2 GPUs"):
        settings().environment(7, {name: "4,5,6,7"})


def test_a_precision_that_the_engine_lacks_is_a_warning():
    with pytest.warns(UserWarning, match="uses bf16, not f16"):
        _miles_server.warn_of_dtype(settings(sglang_dit_precision="fp16"), "bf16")


def test_a_failed_start_gives_its_cause():
    refused = Settings({"speculative_algorithm": "eagle"})
    with pytest.raises(StartFailed, match="speculative decoding is not supported"):
        _miles_server.start(refused, "127.0.0.1", 0, KEY, os.environ)


@pytest.fixture(scope="module")
def router():
    """The server as Miles' router calls it, with no key. It must end when its starter does."""
    port, chosen = free_port(), Settings({"enable_lora": True, "threads": 1}, flow_shift=5)
    with (
        _miles_server.start(chosen, "127.0.0.1", port, KEY, os.environ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        try:
            (engine,) = psutil.Process(process.pid).children()
            yield Served(process, port, http)
            process.stdin.close()
            process.wait(60)
            with contextlib.suppress(psutil.NoSuchProcess):
                wait_until(lambda: engine.status() == psutil.STATUS_ZOMBIE)
        finally:
            process.kill()


@pytest.fixture
def actor(router):
    headers = {"authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=router.url, headers=headers, timeout=120, trust_env=False) as http:
        yield Served(router.process, router.port, http)


def test_only_rollouts_and_health_need_no_key(router):
    assert router.http.get("/health").is_success and router.http.get("/health_generate").is_success
    for route in ("/release_memory_occupation", "/update_weights_from_tensor", "/v1/rollouts"):
        assert post(router, route).status_code == 401
    refusal = post(router, "/rollout/generate", **ASKED, rollout_sde_type="leap")
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "rollout_sde_type")
    assert router.http.post("/rollout/generate", content=b"[").status_code == 400


def test_the_launchs_shift_is_each_requests_default(router):
    for asked, used in [(None, 5), (2, 2)]:
        scheduler = FlowMatchEulerDiscreteScheduler(shift=used)
        scheduler.set_timesteps(ASKED["num_inference_steps"])
        sigmas = sample(router, flow_shift=asked)["dit_trajectory"]["sigmas"]
        assert torch.allclose(sigmas, scheduler.sigmas, rtol=0, atol=1e-6)


@pytest.mark.parametrize("rule", ["sde", "cps", "ode"])
def test_one_step_of_an_empty_prompt_gives_the_negative_conditions(router, rule):
    """Later versions of Miles ask for them in this way, if they roll out without guidance."""
    fields = {"guidance_scale": 2, "negative_prompt": "blue", "rollout_return_denoising_env": True}
    fields |= {"rollout_sde_type": rule, "rollout_log_prob_no_const": rule != "sde"}
    short = sample(router, **fields, prompt="", rollout_stop_step_index=0)
    blue = sample(router, prompt="blue", num_inference_steps=2, rollout_return_denoising_env=True)
    assert torch.equal(
        short["denoising_env"]["neg_cond_kwargs"]["encoder_hidden_states"],
        blue["denoising_env"]["pos_cond_kwargs"]["encoder_hidden_states"],
    )


def test_a_broadcast_adapter_is_the_same_as_a_sent_one(router, actor):
    """The calls of later versions of Miles without --colocate."""
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in pair(0).items()}
    fields = {"target_modules": ["transformer"], "weight_update_mode": "lora_merge"}
    base = sample(router)["generated_output"]
    with training() as trainer:
        call(actor, "/destroy_weights_update_group", group_name="diffusion")
        call(actor, "/init_weights_update_group", **trainer.host("diffusion"))
        assert trainer.finish() == "done"
        trainer.broadcast("diffusion", tensors.values())
        fields |= described(tensors) | {"group_name": "diffusion", "lora_alpha": 4, "lora_rank": 2}
        call(actor, "/update_weights_from_distributed", **fields)
    broadcast = sample(router)["generated_output"]
    assert merge(actor, pair(0)).is_success
    assert torch.equal(broadcast, sample(router)["generated_output"])
    assert not torch.equal(broadcast, base)

    (lone_half,) = (item for item in pair(0).items() if item[0].endswith("A"))
    assert "--update-weight-buffer-size" in merge(actor, dict([lone_half])).json()["message"]
