"""Adapters against PEFT and diffusers, in the files that those write."""

import base64
import copy
import json

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_sd3_transformer_checkpoint_to_diffusers
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, inject_adapter_in_model
from safetensors.torch import load, save_file

from tools.adapters import random_lora
from tools.records import cases, pipelines
from tools.serving import header, message, post, replay_drift

ATTENTION = [f"attn.{leaf}" for leaf in ("to_q", "to_k", "to_v", "to_out.0", "to_add_out")]
ATTENTION += [f"attn.add_{part}_proj" for part in "qkv"]
REQUEST = {"prompts": cases.PROMPTS[:1], "width": 32, "height": 48, "steps": cases.STEPS}
REQUEST |= {"cfg_scale": 3, "rng": "torch", "seed": 3, "max_sequence_length": 16}
REQUEST |= {"pixel_dtype": "f32"}
PAIR = random_lora({"transformer.proj_out": (64, 36)}, b_std=0.01)
KEYS = {
    "kohya": lambda name: "lora_unet_" + name.replace(".", "_"),
    "comfy": lambda name: f"diffusion_model.{name}",
}
PLAIN = LoraConfig(r=2, lora_alpha=4, target_modules=["proj_out"]).to_dict()


@pytest.fixture
def pipe(twin):
    torch.manual_seed(0)
    return pipelines.load(twin)


@pytest.fixture
def served(start, twin):
    return start(f"--model {twin} --enable-lora")


def roll(served, **fields):
    return served.http.post("/v1/rollouts", json=REQUEST | fields).raise_for_status().content


def put(served, name, tensors, config, **fields):
    body = message(tensors, peft_config=config, **fields)
    return served.http.put(f"/v1/adapters/{name}", content=body)


def inject(pipe, component, name="default", **fields):
    """Returns the adapter's tensors as a trainer sends them, and its configuration."""
    config = LoraConfig(init_lora_weights=False, **fields)
    model = inject_adapter_in_model(config, getattr(pipe, component), name)
    state = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    return {f"{component}.{key}": x for key, x in state.items()}, config.to_dict()


def assert_agrees(served, pipe, **fields):
    got, base = (load(roll(served, **request))["pixels"] for request in (fields, {"lora": []}))
    gap = (got - pipelines.pixels(pipe, REQUEST)).abs().max()
    print(f"largest difference {gap:.1e}")
    assert gap <= 2e-4 and (got - base).abs().max() > 2e-2


def test_rank_32_and_alpha_64_agree_with_peft_and_replay_exactly(served, pipe):
    tensors, config = inject(pipe, "transformer", r=32, lora_alpha=64, target_modules=ATTENTION)
    card = put(served, "policy", tensors, config, weight_version="step-7").json()
    assert (card["layers"], card["weight_version"]) == (31, "step-7")
    assert_agrees(served, pipe)

    trajectory = roll(served, sde={}, samples_per_prompt=3)
    used = {"name": "policy", "scale": 1, "checksum": card["checksum"], "layer_scales": [2]}
    assert header(trajectory)["adapters"] == [used]
    put(served, "ema", {key: 0.9 * x for key, x in tensors.items()}, config, activate=False)
    drifts = [replay_drift(served, trajectory, **q) for q in ({}, {"lora": "ema"}, {"lora": ""})]
    assert 0 == drifts[0] < drifts[1] < drifts[2]
    served.http.delete("/v1/adapters/policy").raise_for_status()
    assert served.http.post("/v1/replays", content=trajectory).status_code == 404
    listed = served.http.get("/v1/adapters").json()
    assert [adapter["name"] for adapter in listed["adapters"]] == ["ema"] and listed["active"] == []


def test_extended_scaling_and_stacks_agree_with_peft(start, twin, pipe):
    served = start(f"--model {twin} --enable-lora --lora-scaling extended")
    fields = {"target_modules": [*ATTENTION, "net.2", "linear", "linear_1", "pos_embed.proj"]}
    fields |= {
        "rank_pattern": {"to_k": 2, r"transformer_blocks.\d.ff.net.2": 7, r"^.*\.1\.ff\..*": 3}
    }
    fields |= {"alpha_pattern": {"transformer_blocks.0.attn.to_v": 9, "to_v": 0.5}}
    first = inject(pipe, "transformer", "a", r=4, lora_alpha=2, use_rslora=True, **fields)
    put(served, "a", *first).raise_for_status()
    assert_agrees(served, pipe)

    put(served, "b", *inject(pipe, "transformer", "b", r=3, target_modules=ATTENTION))
    pipe.transformer.set_adapters(["a", "b"], [0.6, -0.5])
    assert_agrees(served, pipe, lora=[{"name": "a", "scale": 0.6}, {"name": "b", "scale": -0.5}])


def test_a_folder_from_peft_keeps_its_scales(served, pipe, tmp_path):
    config = LoraConfig(r=4, lora_alpha=6, target_modules=ATTENTION, init_lora_weights=False)
    config.use_rslora, config.alpha_pattern = True, {"to_q": 1}
    get_peft_model(pipe.transformer, config).save_pretrained(tmp_path)
    for path in (tmp_path, tmp_path / "adapter_model.safetensors"):
        post(served, "/v1/set_lora", lora_nickname="a", lora_path=str(path))
        assert_agrees(served, pipe)
    (tmp_path / "adapter_config.json").unlink()
    refusal = served.http.post("/v1/set_lora", json={"lora_nickname": "a", "lora_path": str(path)})
    assert refusal.status_code == 400 and "holds its alpha" in refusal.text


def test_a_file_from_diffusers_keeps_each_components_scale(start, twin, pipe, tmp_path):
    parts = {}
    for component, alpha in (("transformer", 8), ("text_encoder", 3), ("text_encoder_2", 6)):
        targets = ATTENTION if component == "transformer" else ["q_proj", "v_proj", "fc2"]
        tensors, config = inject(pipe, component, r=4, lora_alpha=alpha, target_modules=targets)
        parts[f"{component}_lora_layers"] = {k.split(".", 1)[1]: x for k, x in tensors.items()}
        parts[f"{component}_lora_adapter_metadata"] = config
    pipe.save_lora_weights(tmp_path, **parts)
    assert_agrees(start(f"--model {twin} --lora {tmp_path}"), pipe)


def original_layers():
    """Outputs and inputs, as multiples of the hidden size, 36, where negative."""
    layers = {"x_embedder.proj": (-1, 64), "context_embedder": (-1, 72)}
    layers |= {"t_embedder.mlp.0": (-1, 256), "y_embedder.mlp.0": (-1, 52)}
    layers |= {"t_embedder.mlp.2": (-1, -1), "y_embedder.mlp.2": (-1, -1)}
    layers |= {"final_layer.linear": (64, -1), "final_layer.adaLN_modulation.1": (-2, -1)}
    whole = {"attn.qkv": (-3, -1), "attn.proj": (-1, -1), "mlp.fc1": (-4, -1), "mlp.fc2": (-1, -4)}
    whole["adaLN_modulation.1"] = (-6, -1)
    dual = {"attn2.qkv": (-3, -1), "attn2.proj": (-1, -1), "adaLN_modulation.1": (-9, -1)}
    last = {"attn.qkv": (-3, -1), "adaLN_modulation.1": (-2, -1)}
    for block in range(4):
        streams = {
            "x": whole | (dual if block < 2 else {}),
            "context": last if block == 3 else whole,
        }
        for stream, leaves in streams.items():
            layers |= {f"joint_blocks.{block}.{stream}_block.{k}": v for k, v in leaves.items()}
    return {name: [-36 * n if n < 0 else n for n in shape] for name, shape in layers.items()}


@pytest.mark.parametrize("key_style", KEYS)
def test_original_names_agree_with_diffusers_conversion(served, pipe, tmp_path, key_style):
    """The reference adds each dense update where diffusers' checkpoint converter puts it."""
    tensors, dense = {}, {"pos_embed": torch.zeros(1)}

    def draw(key, outputs, inputs, is_filter=False):
        rank = 1 + len(tensors) % 5
        down, up = torch.randn(rank, inputs) / inputs**0.5, 0.1 * torch.randn(outputs, rank)
        halves = ("lora_down", "lora_up") if key_style == "kohya" else ("lora_A", "lora_B")
        tensors[f"{key}.{halves[0]}.weight"] = down.view(rank, 16, 2, 2) if is_filter else down
        tensors[f"{key}.{halves[1]}.weight"] = up[..., None, None] if is_filter else up
        if rank == 2:
            return up @ down
        tensors[f"{key}.alpha"] = torch.tensor(3, dtype=torch.int64 if rank == 1 else torch.half)
        return 3 / rank * up @ down

    for name, (outputs, inputs) in original_layers().items():
        key = KEYS[key_style](name)
        dense[f"{name}.weight"] = draw(key, outputs, inputs, name == "x_embedder.proj")
        dense[f"{name}.bias"] = torch.zeros(outputs)
    with torch.no_grad():
        state = pipe.transformer.state_dict()
        for name, update in convert_sd3_transformer_checkpoint_to_diffusers(dense).items():
            state[name] += update.view(state[name].shape) if update.any() else 0
        encoders = {"clip_l": pipe.text_encoder, "clip_g": pipe.text_encoder_2}
        for number, (kind, encoder) in enumerate(
            (encoders | {"t5xxl": pipe.text_encoder_3}).items()
        ):
            for name, layer in encoder.named_modules():
                if isinstance(layer, torch.nn.Linear):
                    kohya = f"lora_te{number + 1}_" + name.replace(".", "_")
                    comfy = f"text_encoders.{kind}.transformer.{name}"
                    key = kohya if key_style == "kohya" else comfy
                    layer.weight += draw(key, *layer.weight.shape)
    save_file(tensors, tmp_path / "style.safetensors")
    post(served, "/v1/set_lora", lora_nickname="style", lora_path=str(tmp_path))
    assert_agrees(served, pipe)


def test_what_is_not_plain_lora_is_refused_by_name_and_changes_nothing(served):
    put(served, "policy", PAIR, PLAIN).raise_for_status()
    before = served.http.get("/v1/adapters").json()
    features = {"use_rslora": True, "use_dora": True, "lora_bias": True, "bias": "all"}
    features |= {"alpha_pattern": {"a": 1}, "rank_pattern": {"a": 1}, "modules_to_save": ["a"]}
    features |= {"init_lora_weights": "pissa", "peft_type": "LOHA", "tomorrows_feature": {"a": 1}}
    features |= {"fan_in_fan_out": True, "target_parameters": ["a"], "lora_alpha": None, "r": 3}
    wrong = [(PAIR, PLAIN | {field: value}, field) for field, value in features.items()]
    down, up = PAIR
    strays = {
        "transformer.proj_out.lora_magnitude_vector": "use_dora",
        "vae.a.lora_A.weight": "vae.a",
    }
    strays |= {"transformer.proj_out.alpha": "alpha_pattern", "transformer.proj_out.weight": "bind"}
    wrong += [(PAIR | {key: torch.ones(1)}, PLAIN, cause) for key, cause in strays.items()]
    wrong += [({down: PAIR[down]}, PLAIN, "no lora_B"), ({}, PLAIN, "no tensors")]
    wrong += [
        (PAIR | {up: PAIR[up].T}, PLAIN, "[64, 2]"),
        (PAIR | {up: PAIR[up] / 0}, PLAIN, "NaN"),
    ]
    for tensors, config, cause in wrong:
        refusal = put(served, "policy", tensors, config)
        assert refusal.status_code == 400 and cause in refusal.json()["error"]["message"], cause
    assert served.http.get("/v1/adapters").json() == before


def test_sglangs_routes_switch_adapters_and_merge_nothing(start, twin, tmp_path):
    served = start(f"--model {twin} --enable-lora --max-loaded-loras 2")
    path = str(tmp_path / "a.safetensors")
    save_file(copy.deepcopy(PAIR), path)

    def image(**fields):
        body = {"prompt": "a", "size": "16x16", "num_inference_steps": 2, "seed": 0} | fields
        return base64.b64decode(
            post(served, "/v1/images/generations", **body)["data"][0]["b64_json"]
        )

    def pixels(**fields):
        return load(roll(served, **fields))["pixels"].numpy().tobytes()

    base = pixels()
    loaded = post(served, "/load_lora_adapter", lora_name="a", lora_path=path)
    assert loaded["loaded_adapters"] == {"a": path}
    doubled = pixels(lora=[{"name": "a", "scale": 2}])
    assert pixels() == base != doubled
    assert json.dumps("a").encode() in image(lora={"name": "a", "scale": 2})
    post(served, "/v1/set_lora", lora_nickname="b", lora_path=path, lora_alpha=4)
    assert pixels() == doubled
    post(served, "/v1/set_lora", lora_nickname=["a", "b"], strength=[2, 0])
    assert pixels() == doubled
    assert "never merged" in post(served, "/v1/unmerge_lora_weights")["message"]
    assert pixels() == base and served.http.get("/v1/list_loras").json()["active"] == {}
    assert "never merged" in post(served, "/v1/merge_lora_weights")["message"]
    assert pixels() == doubled

    for route, body, status in [
        ("/v1/set_lora", {"lora_nickname": "a", "merge_mode": "merge"}, 400),
        ("/v1/set_lora", {"lora_nickname": "c"}, 404),
        ("/v1/set_lora", {"lora_nickname": "c", "lora_path": path}, 409),
        ("/v1/set_lora", {"lora_nickname": ["a", "b"], "lora_path": [path, "/missing"]}, 404),
        ("/v1/images/generations", {"prompt": "a", "lora": {"name": "a", "path": path}}, 400),
        ("/unload_lora_adapter", {"lora_name": "c"}, 400),
        ("/load_lora_adapter_from_tensors", {"serialized_tensors": "gAQu"}, 400),
        ("/update_weights_from_disk", {"model_path": str(twin)}, 409),
    ]:
        assert served.http.post(route, json=body).status_code == status, body
    assert pixels() == doubled
